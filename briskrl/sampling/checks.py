"""Find values that are not finite, before they reach the weights."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from briskrl.envs.contract import EnvFailure
from briskrl.spaces.observations import ObservationLayout
from briskrl.spaces.tree import dotted


def first_non_finite(
    layout: ObservationLayout, arrays: Mapping[str, torch.Tensor | np.ndarray]
) -> tuple[int, EnvFailure] | None:
    """Search "reward" and fields of (steps, envs, ...). Return the earliest fault and its step."""
    faults = []
    for name, array in arrays.items():
        if isinstance(array, np.ndarray) and (array.dtype.kind != "f" or np.isfinite(array).all()):
            continue
        values = torch.as_tensor(array)
        if not values.is_floating_point() or math.isfinite(values.sum()):  # one read from a GPU
            continue
        for step, env, *entry in (~values.isfinite()).nonzero()[:1].tolist():
            what = "the reward" if name == "reward" else _entry_name(layout, name, entry)
            cause = f"{what} is {values[(step, env, *entry)].item()}, which is not finite."
            faults.append((step, EnvFailure([env], cause)))
    return min(faults, key=lambda fault: fault[0], default=None)


def _entry_name(layout: ObservationLayout, field: str, entry: list[int]) -> str:
    for part in layout.parts:
        if part.field == field and (field != "vector" or entry[0] < part.columns.stop):
            position = entry[0] - part.columns.start if field == "vector" else entry
            key = f"[{dotted(part.path)}]" if part.path else ""
            return f"entry {position} of the observation{key}"
    return "the observation"
