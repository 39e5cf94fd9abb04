"""What a collector records: some steps of neighbouring environments, on the host."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from briskrl.episodes import EpisodeSpec, Info, Score
from briskrl.interfaces import acting_arrays
from briskrl.spaces.layout import Layout
from briskrl.spaces.noise import Noise
from briskrl.spaces.parts import Fields

ARRAYS = ("starts", "actions", "log_probs", "rewards", "terminated", "truncated", "void")


class EpisodeEnd(NamedTuple):
    step: int
    env: int
    spec: EpisodeSpec
    info: Info
    final: Fields  # the true last observation
    is_truncated: bool = False
    is_void: bool = False  # it was no real episode
    is_cut: bool = False  # we ended it, to stagger the episodes. Its return is partial
    score: Score | None = None  # see `Ending`
    game_goes_on: bool = False


@dataclass
class Unroll:
    """Arrays are (steps, envs, ...), as in `RolloutStorage`. Rewards are float64."""

    envs: range
    observations: Fields
    starts: np.ndarray
    actions: np.ndarray
    log_probs: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    void: np.ndarray
    extras: Fields
    endings: list[EpisodeEnd] = field(default_factory=list)  # in order of time

    @classmethod
    def allocate(cls, layout: Layout, steps: int, envs: range) -> "Unroll":
        shape = steps, len(envs)
        return cls(
            envs,
            observations=layout.observations.allocate(steps + 1, len(envs)),
            starts=np.zeros((steps + 1, len(envs)), bool),
            actions=np.zeros((*shape, layout.actions.width), np.float32),
            log_probs=np.zeros(shape, np.float32),
            rewards=np.zeros(shape),
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
            void=np.zeros(shape, bool),
            extras={key: np.zeros(shape, np.float32) for key in layout.encoding.step_infos},
        )

    @property
    def steps(self) -> int:
        return len(self.rewards)

    def acting_arrays(self, state_size: int, noise: Noise) -> dict[str, np.ndarray]:
        """Return its arrays for a portable actor, with new ones for noise, values and states."""
        return acting_arrays(
            self.observations,
            starts=self.starts,
            actions=self.actions,
            log_probs=self.log_probs,
            noise=np.zeros((*self.rewards.shape, noise.width), np.float32),
            values=np.zeros_like(self.log_probs),
            states=np.zeros((*self.starts.shape, state_size), np.float32),
        )

    def columns(self, envs: range) -> slice:
        return slice(envs.start - self.envs.start, envs.stop - self.envs.start)

    def select(self, envs: range) -> "Unroll":
        """Return views of some environments' columns, with a list of their endings."""
        columns = self.columns(envs)
        return Unroll(
            envs,
            observations={name: array[:, columns] for name, array in self.observations.items()},
            extras={key: array[:, columns] for key, array in self.extras.items()},
            endings=[ending for ending in self.endings if ending.env in envs],
            **{name: getattr(self, name)[:, columns] for name in ARRAYS},
        )

    def insert(self, other: "Unroll") -> None:
        """Copy in the arrays of some of these environments."""
        columns = self.columns(other.envs)
        for name, array in other.observations.items():
            self.observations[name][:, columns] = array
        for key, array in other.extras.items():
            self.extras[key][:, columns] = array
        for name in ARRAYS:
            getattr(self, name)[:, columns] = getattr(other, name)
