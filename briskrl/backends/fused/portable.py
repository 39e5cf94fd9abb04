"""The fused actor, away from its agent. Workers import this, so it must not import torch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from briskrl.backends.fused import dense, steps
from briskrl.backends.fused.pointers import bind
from briskrl.spaces.observations import Fields


class PortableActor:
    """An actor without memory, for a fixed number of environments. It pickles.

    In the learner's process its weights are the agent's own memory.
    """

    def __init__(
        self, heads: steps.Heads, encoding: dense.Encoding, network: dense.Network
    ) -> None:
        self._parts = heads, encoding, network
        self._changing = [network.weights, heads.log_std, encoding.shift, encoding.scale]
        self._changing.append(encoding.clip)

    def weights(self) -> np.ndarray:
        """Return a copy of all that training or a callback may change."""
        return np.concatenate(self._changing)

    def load(self, weights: np.ndarray) -> None:
        start = 0
        for array in self._changing:
            array[:] = weights[start : start + len(array)]
            start += len(array)
        dense.refresh(self._parts[-1])

    def acting_on(self, arrays: Fields, noise: np.ndarray) -> Callable[[int], Any]:
        """Return what fills a step's "actions" and "log_probs", and tells if they are finite.

        Args:
            arrays: those two and the observation's fields, each (steps, envs, ...).
        """
        length, count, width = noise.shape
        rows = {name: array.reshape(-1, *array.shape[2:]) for name, array in arrays.items()}
        unused = np.zeros(0, np.float32)
        frames = steps.Frames(
            *steps.flat_fields(rows),
            noise=noise.reshape(-1, width),
            actions=rows["actions"],
            log_probs=rows["log_probs"],
            values=unused,
            advantages=unused,
            returns=unused,
            rows=np.arange(length * count).reshape(length, count),
        )
        return bind(steps.act, (frames, *self._parts), 0)
