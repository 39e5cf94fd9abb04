"""A worker on another machine has buffers of its own. These parts go with each message."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from briskrl.envs.contract import Buffers, Ending
from briskrl.spaces.parts import Fields


class Inputs(NamedTuple):
    actions: np.ndarray
    seeds: np.ndarray
    tasks: np.ndarray

    @classmethod
    def of(cls, buffers: Buffers) -> "Inputs":
        return cls(buffers.actions, buffers.seeds, buffers.tasks)

    def write(self, buffers: Buffers) -> None:
        buffers.actions[:], buffers.seeds[:], buffers.tasks[:] = self


class Outputs(NamedTuple):
    """Only a step gives more than the observations."""

    observations: Fields
    rewards: np.ndarray | None
    extras: Fields
    finals: dict[int, Fields]  # by row

    @classmethod
    def of(cls, buffers: Buffers, indices: range, endings: Sequence[Ending] | None) -> "Outputs":
        if endings is None:
            return cls(buffers.observations, None, {}, {})
        rows = [ending.env - indices.start for ending in endings]
        finals = {row: buffers.copy_final(row) for row in rows}
        return cls(buffers.observations, buffers.rewards, buffers.extras, finals)

    def write(self, buffers: Buffers) -> None:
        for name, field in self.observations.items():
            buffers.observations[name][:] = field
        if self.rewards is not None:
            buffers.rewards[:] = self.rewards
        for key, numbers in self.extras.items():
            buffers.extras[key][:] = numbers
        for row, final in self.finals.items():
            for name, field in final.items():
                buffers.final[name][row] = field
