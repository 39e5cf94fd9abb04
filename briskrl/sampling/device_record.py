"""What the host must know of a rollout on a device: gathered there, and fetched in one copy."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from briskrl.devices import widest_float
from briskrl.episodes import SUCCESS_KEYS, Info

Path = tuple[str, ...]
Columns = dict[Path, Any]  # an info's entries by their keys: one value each, or one for all


class StepInfos:
    """Keeps each step's infos. A simulator may reuse their tensors, so they are copied at once."""

    def __init__(self, num_envs: int, device: torch.device) -> None:
        self._num_envs, self._device = num_envs, device
        self._steps: list[tuple[Columns, dict[Path, tuple[int, torch.dtype]]]] = []
        # It is empty, and only makes `torch.cat` promote everything to the widest float.
        self._widening = torch.zeros(0, dtype=widest_float(device), device=device)
        self.tensors: list[Tensor] = []  # one for each step

    def add(self, info: Info) -> None:
        entries = dict(self._entries(info, ()))
        if isinstance(info.get("final_info"), Mapping):  # only the episodes that end are read
            monitors = {path: each for path, each in entries.items() if path[0] == "episode"}
            entries = monitors | dict(self._entries(info["final_info"], ()))
        on_device = {k: x for k, x in entries.items() if getattr(x, "device", None) == self._device}
        on_host = {k: _copy_on_host(x) for k, x in entries.items() if k not in on_device}
        self._steps.append((on_host, {path: (x.numel(), x.dtype) for path, x in on_device.items()}))
        pieces = (each.detach().reshape(-1) for each in on_device.values())
        self.tensors.append(torch.cat([self._widening, *pieces]))

    def _entries(self, info: Mapping[Any, object], path: Path) -> Iterator[tuple[Path, Any]]:
        for key, value in info.items():
            if not isinstance(key, str) or key.startswith(("_", "final_")):
                continue
            if isinstance(value, Mapping):
                yield from self._entries(value, (*path, key))
            elif isinstance(value, Tensor | np.ndarray):
                shapes = (), (1,), (self._num_envs,), (self._num_envs, 1)
                is_numeric = isinstance(value, Tensor) or value.dtype.kind in "biuf"
                if is_numeric and tuple(value.shape) in shapes:
                    yield (*path, key), value
            elif isinstance(value, int | float | np.number | np.bool_):
                yield (*path, key), value

    def on_host(self, fetched: list[np.ndarray]) -> Iterator[Columns]:
        """Yield each step's entries, given what `tensors` held."""
        for (on_host, sizes), flat in zip(self._steps, fetched, strict=True):
            columns, start = dict(on_host), 0
            for path, (size, dtype) in sizes.items():
                columns[path] = flat[start : start + size].astype(_python_type(dtype))
                start += size
            yield columns


def _python_type(dtype: torch.dtype) -> type:
    if dtype == torch.bool:
        return bool
    return float if dtype.is_floating_point else int


def _copy_on_host(value: Any) -> np.ndarray:
    return np.array(value.detach().cpu() if isinstance(value, Tensor) else value).reshape(-1)


def fetch(tensors: list[Tensor]) -> list[np.ndarray]:
    """Wait for the device once, and return them as arrays of the widest type among them."""
    flat = torch.cat([each.reshape(-1) for each in tensors]).cpu().numpy()
    pieces = np.split(flat, np.cumsum([each.numel() for each in tensors])[:-1])
    return [piece.reshape(each.shape) for piece, each in zip(pieces, tensors, strict=True)]


def infos_of(columns: Columns, envs: np.ndarray) -> list[Info]:
    """Return these environments' infos, nested as they were given."""
    infos: list[Info] = [{} for _ in envs]
    for (*outer, key), values in columns.items():
        chosen = values[envs].tolist() if len(values) > 1 else values.tolist() * len(envs)
        for info, value in zip(infos, chosen, strict=True):
            for name in outer:
                info = info.setdefault(name, {})
            info[key] = value
    return infos


class SuccessSoFar:
    """For success_rule=any: keeps an episode's success true from the first step at which it is."""

    def __init__(self, num_envs: int) -> None:
        self._num_envs = num_envs
        self._seen: dict[Path, np.ndarray] = {}

    def apply(self, columns: Columns, ended: np.ndarray) -> None:
        for path in ((key,) for key in SUCCESS_KEYS):
            if path in columns or path in self._seen:
                seen = self._seen.setdefault(path, np.zeros(self._num_envs, bool))
                columns[path] = seen | (np.nan_to_num(columns.get(path, 0)) != 0)
                seen[:] = columns[path] & ~ended
