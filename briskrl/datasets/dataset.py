"""Episodes in memory, laid out as a rollout's fields are."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import Fields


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

    def digest(self) -> str:
        digest = hashlib.blake2b(digest_size=8)
        of_episodes = self.lengths, self.terminated
        for array in (*self.observations.values(), self.actions, self.rewards, *of_episodes):
            if array is not None:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()
