"""The fused actor, away from its agent. Workers import this, so it must not import torch."""

import numpy as np

from briskrl.backends.fused import dense, steps
from briskrl.backends.fused.pointers import bind
from briskrl.interfaces import Act
from briskrl.spaces.observations import Fields


class PortableFusedActor:
    """See `PortableActor`. It has no memory.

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

    def acting_on(
        self, observations: Fields, noise: np.ndarray, actions: np.ndarray, log_probs: np.ndarray
    ) -> Act:
        def rows_of(array: np.ndarray) -> np.ndarray:
            return array.reshape(-1, *array.shape[2:])

        unused = np.zeros(0, np.float32)
        frames = steps.Frames(
            *steps.flat_fields({name: rows_of(field) for name, field in observations.items()}),
            noise=rows_of(noise),
            actions=rows_of(actions),
            log_probs=rows_of(log_probs),
            values=unused,
            advantages=unused,
            returns=unused,
            rows=np.arange(log_probs.size).reshape(log_probs.shape),
        )
        act, by_step = bind(steps.act, (frames, *self._parts), 0), list(actions)
        return lambda step: by_step[step] if act(step) else None
