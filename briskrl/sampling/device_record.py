"""What the host must know of a rollout on a device: gathered there, and fetched in one copy."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from briskrl.devices import to_device, widest_float
from briskrl.episodes import Info
from briskrl.rollouts import Array, numpy_if_cpu

Path = tuple[str, ...]
Columns = dict[Path, np.ndarray]  # an info's entries by their keys: one value each, or one for all


class Facts(NamedTuple):
    """What the host knows of a step without waiting.

    Attributes:
        extras: the keys of `step_infos` that its info had.
        on_host: those of the info's entries that are not on the device.
        sizes: the lengths and types of the others.
    """

    gave_final: bool
    extras: list[str]
    on_host: Columns
    sizes: dict[Path, tuple[int, torch.dtype]]

    def columns(self, flat: np.ndarray) -> Columns:
        """Return the info's entries, given the values of those on the device."""
        columns, start = dict(self.on_host), 0
        for path, (size, dtype) in self.sizes.items():
            columns[path] = flat[start : start + size].astype(_python_type(dtype))
            start += size
        return columns


def split_info(info: Info, num_envs: int, device: object) -> tuple[Columns, dict[Path, Tensor]]:
    """Return its numbers that are on the host, as copies, and those that are on the device."""
    entries = dict(_entries(info, (), num_envs))
    if isinstance(info.get("final_info"), Mapping):  # only the episodes that end are read
        monitors = {path: each for path, each in entries.items() if path[0] == "episode"}
        entries = monitors | dict(_entries(info["final_info"], (), num_envs))
    on_device = {k: x for k, x in entries.items() if isinstance(x, Tensor) and x.device == device}
    return {k: _copy_on_host(x) for k, x in entries.items() if k not in on_device}, on_device


def _entries(info: Mapping[Any, object], path: Path, num_envs: int) -> Iterator[tuple[Path, Any]]:
    for key, value in info.items():
        if not isinstance(key, str) or key.startswith(("_", "final_")):
            continue
        if isinstance(value, Mapping):
            yield from _entries(value, (*path, key), num_envs)
        elif isinstance(value, Tensor | np.ndarray):
            is_numeric = isinstance(value, Tensor) or value.dtype.kind in "biuf"
            if is_numeric and tuple(value.shape) in ((), (1,), (num_envs,), (num_envs, 1)):
                yield (*path, key), value
        elif isinstance(value, int | float | np.number | np.bool_):
            # It may be a tape's stand-in for a number.
            yield (*path, key), cast(Any, value.__class__)(value)


def _python_type(dtype: torch.dtype) -> type:
    if dtype == torch.bool:
        return bool
    return float if dtype.is_floating_point else int


def _copy_on_host(value: Any) -> np.ndarray:
    return np.array(value.detach().cpu() if isinstance(value, Tensor) else value).reshape(-1)


class StepRecords:
    """Each step's facts and info. A simulator may reuse its tensors, so they are copied at once.

    Attributes:
        spans: the steps that have the same facts, as where each span ends.
        tensors: what is yet to be fetched.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.spans: list[tuple[int, Facts]] = []
        self.tensors: list[Tensor] = []
        self._rows: list[np.ndarray | None] = []

    @cached_property
    def _widening(self) -> Tensor:
        """It is empty, and only makes `torch.cat` promote everything to the widest float."""
        return torch.zeros(0, dtype=widest_float(self._device), device=self._device)

    def add(self, step: int, facts: Facts, infos: list[Tensor]) -> None:
        self.spans.append((step + 1, facts))
        self.tensors.append(torch.cat([self._widening, *infos]))
        self._rows.append(None)

    def add_many(self, start: int, end: int, facts: Facts, infos: np.ndarray) -> None:
        """Take steps whose infos are on the host, in these rows of an array."""
        if start < end:
            self.spans.append((end, facts))
            self._rows.append(infos[start:end].copy())

    def gave_final(self) -> np.ndarray:
        flags = np.empty(self.spans[-1][0], bool)
        for end, facts in reversed(self.spans):
            flags[:end] = facts.gave_final
        return flags

    def columns(self, steps: list[int], fetched: list[np.ndarray]) -> Iterator[Columns]:
        """Yield the infos of these steps, which are in order, given what `tensors` held."""
        flats = iter(fetched)
        rows = [next(flats)[None] if each is None else each for each in self._rows]
        span = 0
        for step in steps:
            while step >= self.spans[span][0]:
                span += 1
            end, facts = self.spans[span]
            yield facts.columns(rows[span][step - end])


def fetch(values: list[Array], device: torch.device) -> list[np.ndarray]:
    """Wait for the device once, and return them as arrays."""
    if not any(isinstance(each, Tensor) and not each.is_cpu for each in values):
        return list(map(numpy_if_cpu, values))
    tensors = [to_device(each, device) for each in values]
    flat = torch.cat([each.reshape(-1) for each in tensors]).cpu().numpy()
    pieces = np.split(flat, np.cumsum([each.numel() for each in tensors])[:-1])
    return [piece.reshape(each.shape) for piece, each in zip(pieces, tensors, strict=True)]
