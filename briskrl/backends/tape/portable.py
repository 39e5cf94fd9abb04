"""An actor's tape, away from its agent. Workers import this, so it must not import torch."""

from collections.abc import Mapping

import numpy as np

from briskrl.backends.tape.program import Changes, Play, Player, Program, aligned
from briskrl.interfaces import Act


class PortableTape:
    """See `PortableActor`. In the learner's process its weights are the agent's own memory."""

    def __init__(self, program: Program) -> None:
        nothing = np.zeros(0, np.uint8)
        regions = [each._replace(memory=nothing) if each.port else each for each in program.regions]
        self._program = program._replace(regions=regions)
        self._weights = [each.memory for each in regions if each.changes == Changes.WITH_WEIGHTS]

    def weights(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.uint8), *self._weights])

    def shaken_weights(self) -> np.ndarray:
        """Each array is shaken by itself, since their order depends on the batch's size."""
        return np.concatenate([np.zeros(0, np.uint8), *map(_shaken, self._weights)])

    def load(self, weights: np.ndarray) -> None:
        start = 0
        for array in self._weights:
            array[:] = weights[start : start + len(array)]
            start += len(array)
        self._player.refresh(0)

    def acting_on(self, arrays: Mapping[str, np.ndarray]) -> Act:
        play, actions = self.playing_on(arrays), list(arrays["actions"])
        return lambda step: None if play(step) else actions[step]

    def playing_on(self, arrays: Mapping[str, np.ndarray]) -> Play:
        regions, self._weights = [], []
        for region in self._program.regions:
            if region.port:
                assert arrays[region.port].flags.c_contiguous
                region = region._replace(memory=arrays[region.port])
            elif region.changes != Changes.NEVER:
                region = region._replace(memory=aligned(region.memory.shape, region.memory.dtype))
                if region.changes == Changes.WITH_WEIGHTS:
                    self._weights.append(region.memory)
            regions.append(region)
        self._player = Player(self._program._replace(regions=regions))
        return self._player.play


def _shaken(weights: np.ndarray) -> np.ndarray:
    """Give small values to the words that are 0, if all of them are floats."""
    if len(weights) % 4:
        return weights
    floats, generator = weights.view(np.float32), np.random.default_rng(0)
    small = generator.random(len(floats), np.float32) / 8
    return np.where(floats == 0, small, floats).view(np.uint8)
