"""Find values that are not finite, before they reach the weights."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from briskrl.envs.contract import EnvFailure
from briskrl.spaces.observations import ObservationLayout
from briskrl.spaces.parts import name_of

_FEW_NUMBERS = 256


class Fault(NamedTuple):
    step: int
    column: int
    cause: str


def first_non_finite(
    layout: ObservationLayout, arrays: Mapping[str, torch.Tensor | np.ndarray]
) -> Fault | None:
    """Search "reward" and an observation's fields, each (steps, envs, ...), for the earliest."""
    faults = []
    for name, array in arrays.items():
        if isinstance(array, np.ndarray) and (array.dtype.kind != "f" or np.isfinite(array).all()):
            continue
        values = torch.as_tensor(array)
        if not values.is_floating_point() or math.isfinite(values.sum()):  # one read from a GPU
            continue
        if found := (~values.isfinite()).nonzero()[:1].tolist():  # else only the sum overflows
            step, column, *entry = found[0]
            what = "the reward" if name == "reward" else _entry_name(layout, name, entry)
            cause = f"{what} is {values[tuple(found[0])].item()}, which is not finite."
            faults.append(Fault(step, column, cause))
    return min(faults, key=lambda fault: fault.step, default=None)


def few_numbers_in(arrays: Sequence[torch.Tensor | np.ndarray]) -> list[memoryview]:
    """Return flat views of the float arrays, if so small that Python's `sum` beats NumPy's."""
    on_host = [each for each in arrays if isinstance(each, np.ndarray)]
    floats = [each for each in on_host if each.dtype.kind == "f"]
    if len(on_host) < len(arrays) or sum(each.size for each in floats) > _FEW_NUMBERS:
        return []
    return [each.data.cast("B").cast(each.dtype.char) for each in floats]  # type: ignore[arg-type, misc]


def require_finite(layout: ObservationLayout, arrays: Mapping[str, np.ndarray]) -> None:
    """Raise if a value in one step's arrays, each (envs, ...), is not finite."""
    if fault := first_non_finite(layout, {name: array[None] for name, array in arrays.items()}):
        raise EnvFailure([fault.column], fault.cause)


def _entry_name(layout: ObservationLayout, field: str, entry: list[int]) -> str:
    for part in layout.parts:
        if part.field == field and (field != "vector" or entry[0] < part.columns.stop):
            position = entry[0] - part.columns.start if field == "vector" else entry
            return f"entry {position} of the {part.name}"
    for each in layout.sets:
        if field == each.vector:
            return f"entry {entry[1]} of element {entry[0]} of the {name_of(each.path)}"
    return "the observation"
