"""Episodes in memory, laid out as a rollout's fields are."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from briskrl.spaces.layout import Layout
from briskrl.spaces.parts import Fields

_MOST_HELD_OUT = 5000  # steps, since their loss is computed in every round


@dataclass(frozen=True)
class Dataset:
    """A row holds an observation, and any action and reward that followed it.

    Episode n has the rows from `firsts[n]` to `finals[n]`, whose observation is its last. An
    example outcome is an episode of no steps.

    Attributes:
        actions, rewards: None if the file has none.
        terminated: for each episode.
        has_finals: false if each last observation only repeats the one before it.
    """

    name: str
    layout: Layout
    observations: Fields
    actions: np.ndarray | None
    rewards: np.ndarray | None
    lengths: np.ndarray
    terminated: np.ndarray
    has_finals: bool = True

    @cached_property
    def finals(self) -> np.ndarray:
        return np.cumsum(self.lengths + 1) - 1

    @cached_property
    def firsts(self) -> np.ndarray:
        return np.asarray(self.finals - self.lengths)

    @cached_property
    def steps(self) -> np.ndarray:
        """The rows from which a step was taken. What it led to is in the next row."""
        return np.delete(np.arange(self.finals[-1] + 1), self.finals)

    def split(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the training steps and of the held-out ones, the same for every seed.

        Neighbouring steps are nearly alike, so whole episodes are held out. If there is only one
        episode, its end is.
        """
        steps, lengths = self.steps, self.lengths
        if np.count_nonzero(lengths) == 1:
            cut = len(steps) - min(int(share * len(steps)), _MOST_HELD_OUT)
            return steps[:cut], steps[cut:]
        order = np.random.default_rng(0).permutation(np.flatnonzero(lengths))
        wanted = max(round(share * len(order)), 1) if share > 0 else 0
        count = min(wanted, len(order) - 1)  # one episode is left to train on
        steps_before = np.cumsum(lengths[order]) - lengths[order]
        chosen = order[:count][steps_before[:count] < _MOST_HELD_OUT]
        is_held = np.isin(np.repeat(np.arange(len(lengths)), lengths), chosen)
        return steps[~is_held], steps[is_held]

    def digest(self) -> str:
        digest = hashlib.blake2b(digest_size=8)
        of_episodes = self.lengths, self.terminated
        for array in (*self.observations.values(), self.actions, self.rewards, *of_episodes):
            if array is not None:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()
