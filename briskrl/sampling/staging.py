"""Carry what the environments give, on the host, into storage on the training device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from briskrl.backends.contract import Storage, numpy_if_cpu
from briskrl.spaces.observations import Fields

Observer = Callable[[int], None]
_PER_ROLLOUT = ("rewards", "terminated", "truncated")


class Staging:
    """Host arrays for one rollout. For storage on the CPU they are its own memory."""

    def __init__(self, rollouts: Storage, observations: Fields) -> None:
        self._rollouts, self._observations = rollouts, observations
        self.stored: dict[str, Any] = {
            name: numpy_if_cpu(field) for name, field in rollouts.observations.items()
        }
        self.starts = self._host(rollouts.starts)
        self.rewards, self.terminated, self.truncated = (
            self._host(getattr(rollouts, name)) for name in _PER_ROLLOUT
        )

    def _host(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.numpy()

    def observer(self, envs: slice) -> Observer:
        """Return what stores these environments' observations at a step, and their `starts`."""
        pairs = [
            (self.stored[name][:, envs], current[envs])
            for name, current in self._observations.items()
        ]

        def observe(step: int) -> None:
            for stored, current in pairs:
                stored[step] = current

        return observe

    def finish(self) -> None:
        """Store the rest, at the end of a rollout."""


class DeviceStaging(Staging):
    """Packs each step into one pinned buffer, which crosses to the device in one copy."""

    def _host(self, tensor: torch.Tensor) -> np.ndarray:
        return torch.zeros_like(tensor, device="cpu").numpy()

    def observer(self, envs: slice) -> Observer:
        rollouts = self._rollouts
        sources = [current[envs] for current in self._observations.values()]
        stored = [*(rollouts.observations[name] for name in self._observations), rollouts.starts]
        targets = [tensor[:, envs] for tensor in stored]
        sizes = [-(-target[0].nbytes // 16) * 16 for target in targets]
        host = torch.zeros(sum(sizes), dtype=torch.uint8, pin_memory=rollouts.device.type == "cuda")
        device = torch.zeros_like(host, device=rollouts.device)

        def unpack(packed: torch.Tensor) -> list[torch.Tensor]:
            pieces = zip(packed.split(sizes), targets, strict=True)
            return [piece[: to[0].nbytes].view(to.dtype).view(to[0].shape) for piece, to in pieces]

        departures, arrivals = [view.numpy() for view in unpack(host)], unpack(device)

        def observe(step: int) -> None:
            # The buffer is free: since the last copy, fetching actions has waited for the device.
            for view, source in zip(departures, [*sources, self.starts[step, envs]], strict=True):
                view[...] = source
            device.copy_(host, non_blocking=True)
            for target, arrived in zip(targets, arrivals, strict=True):
                target[step] = arrived

        return observe

    def finish(self) -> None:
        for name in _PER_ROLLOUT:
            getattr(self._rollouts, name).copy_(torch.from_numpy(getattr(self, name)))


def staging_for(rollouts: Storage, observations: Fields) -> Staging:
    return (Staging if rollouts.device.type == "cpu" else DeviceStaging)(rollouts, observations)
