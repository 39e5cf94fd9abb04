"""Carry what the environments give, on the host, into storage on the training device."""

import numpy as np
import torch

from briskrl.backends.contract import Storage
from briskrl.spaces.observations import Fields

_PER_ROLLOUT = ("rewards", "terminated", "truncated")


class Staging:
    """Host arrays for one rollout. For storage on the CPU they are its own memory."""

    def __init__(self, rollouts: Storage, observations: Fields) -> None:
        self._rollouts = rollouts
        self.starts = rollouts.starts.numpy()
        self.rewards, self.terminated, self.truncated = (
            getattr(rollouts, name).numpy() for name in _PER_ROLLOUT
        )
        self._pairs = [
            (rollouts.observations[name].numpy(), observations[name]) for name in observations
        ]

    def observe(self, step: int) -> None:
        """Store the environments' observations, and this step's row of `starts`."""
        for stored, current in self._pairs:
            stored[step] = current

    def finish(self) -> None:
        """Store the rest, at the end of a rollout."""


class DeviceStaging(Staging):
    """Packs each step into one pinned buffer, which crosses to the device in one copy."""

    def __init__(self, rollouts: Storage, observations: Fields) -> None:
        self._rollouts = rollouts
        self.starts = np.zeros(rollouts.starts.shape, bool)
        self.rewards = np.zeros(rollouts.rewards.shape, np.float32)
        self.terminated, self.truncated = np.zeros((2, *rollouts.rewards.shape), bool)
        self._sources = list(observations.values())
        self._targets = [*(rollouts.observations[name] for name in observations), rollouts.starts]
        sizes = [-(-target[0].nbytes // 16) * 16 for target in self._targets]
        self._host = torch.zeros(
            sum(sizes), dtype=torch.uint8, pin_memory=rollouts.device.type == "cuda"
        )
        self._device = torch.zeros_like(self._host, device=rollouts.device)

        def unpack(packed: torch.Tensor) -> list[torch.Tensor]:
            pieces = zip(packed.split(sizes), self._targets, strict=True)
            return [piece[: to[0].nbytes].view(to.dtype).view(to[0].shape) for piece, to in pieces]

        self._host_views = [view.numpy() for view in unpack(self._host)]
        self._device_views = unpack(self._device)

    def observe(self, step: int) -> None:
        # The buffer is free: since the last copy, fetching the actions has waited for the device.
        for view, source in zip(self._host_views, [*self._sources, self.starts[step]], strict=True):
            view[...] = source
        self._device.copy_(self._host, non_blocking=True)
        for target, arrived in zip(self._targets, self._device_views, strict=True):
            target[step] = arrived

    def finish(self) -> None:
        for name in _PER_ROLLOUT:
            getattr(self._rollouts, name).copy_(torch.from_numpy(getattr(self, name)))


def staging_for(rollouts: Storage, observations: Fields) -> Staging:
    return (Staging if rollouts.device.type == "cpu" else DeviceStaging)(rollouts, observations)
