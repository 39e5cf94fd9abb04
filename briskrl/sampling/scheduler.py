"""Pick each environment's next seed and task before its episode ends, so that no reset waits."""

import copy
import random
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

from briskrl.envs.contract import Buffers
from briskrl.episodes import EpisodeSpec
from briskrl.seeding import derive_seed, training_seed
from briskrl.state import State

Mixture = list[tuple[int, float]]  # tasks' numbers, with their weights


class ReplaySource(Protocol):
    """What the scheduler needs of a failure buffer."""

    @property
    def probability(self) -> float:
        """The probability that the next episode is a replay."""

    def draw(self, generator: random.Random) -> tuple[int, int]:
        """Return a seed and a task's number."""


class Assignment(NamedTuple):
    """One environment's entries in a scheduler, as they cross between processes."""

    playing: EpisodeSpec
    upcoming: EpisodeSpec
    drawn: int


class Replays(NamedTuple):
    """A failure buffer's draws as they stand, small enough to send. It is a `ReplaySource`."""

    probability: float
    choices: Sequence[tuple[int, int]]
    cumulative: Sequence[float] | None = None  # weights

    def draw(self, generator: random.Random) -> tuple[int, int]:
        if self.cumulative is None:
            return generator.choice(self.choices)
        return generator.choices(self.choices, cum_weights=self.cumulative)[0]


class EpisodeScheduler:
    """Draws the episodes' specs. A seed follows from the run's, the environment and a count.

    The methods that take the buffers also write there what the environment's next reset reads.

    Args:
        seeded: whether every episode gets a seed, or only an environment's first.

    Attributes:
        playing, upcoming: each environment's episode in progress, and the one after it.
    """

    def __init__(
        self,
        run_seed: int,
        rank: int,
        num_envs: int,
        seeded: bool,
        replays: ReplaySource | None = None,
    ) -> None:
        self.run_seed, self.rank, self.seeded, self.replays = run_seed, rank, seeded, replays
        self.playing = [EpisodeSpec(None)] * num_envs
        self.upcoming = [EpisodeSpec(None)] * num_envs
        self.drawn = [0] * num_envs  # fresh episodes so far
        # "dealer" is the scheduler's name in the first release. Seeds and checkpoints depend on it.
        self._generator = random.Random(derive_seed(run_seed, rank, "dealer"))
        self.set_mixture([(0, 1.0)])

    def set_mixture(self, mixture: Mixture) -> None:
        self.mixture, self._tasks = mixture, [task for task, _ in mixture]
        self._cumulative = list(accumulate(weight for _, weight in mixture))

    @property
    def is_independent(self) -> bool:
        """Whether an environment's specs are the same in whichever order the episodes end."""
        return self.replays is None and sum(weight > 0 for _, weight in self.mixture) == 1

    def draw_task(self) -> int:
        if len(self._tasks) == 1:
            return self._tasks[0]
        return self._generator.choices(self._tasks, cum_weights=self._cumulative)[0]

    def draw(self) -> EpisodeSpec:
        """Return the next replay, or a fresh episode's task. It is the same whoever plays it."""
        if self.replays is not None and self._generator.random() < self.replays.probability:
            seed, task = self.replays.draw(self._generator)
            return EpisodeSpec(seed, task, replayed=True)
        return EpisodeSpec(None, self.draw_task())

    def assign(self, env: int, spec: EpisodeSpec, buffers: Buffers, is_first: bool = False) -> None:
        """Make a draw the environment's upcoming episode."""
        if not spec.replayed:
            self.drawn[env] += 1
            if self.seeded or is_first:
                seed = training_seed(self.run_seed, self.rank, env, self.drawn[env])
                spec = EpisodeSpec(seed, spec.task)
        self.upcoming[env] = spec
        buffers.set_next(env, spec.seed, spec.task)

    def plan(self, env: int, buffers: Buffers, is_first: bool = False) -> None:
        self.assign(env, self.draw(), buffers, is_first)

    def advance(self, env: int, buffers: Buffers) -> None:
        """Note that the environment has begun its upcoming episode, and plan the next."""
        self.playing[env] = self.upcoming[env]
        self.plan(env, buffers)

    def redraw_tasks(self, envs: Iterable[int], buffers: Buffers) -> None:
        """Draw the upcoming episodes' tasks again, so that a change holds from the next reset."""
        for env in envs:
            if not self.upcoming[env].replayed:
                spec = self.upcoming[env] = self.upcoming[env]._replace(task=self.draw_task())
                buffers.set_next(env, spec.seed, spec.task)

    def branch(self, name: int) -> "EpisodeScheduler":
        """Return a scheduler for a worker, with its own generator and without the replays."""
        twin = self._copy()
        twin.replays = None
        twin._generator = random.Random(derive_seed(self.run_seed, name, *self.drawn))
        return twin

    def forecast(self) -> "EpisodeScheduler | None":
        """Return a copy that draws what this will, or None if the buffer cannot be copied."""
        twin = self._copy()
        if self.replays is not None:
            freeze = getattr(self.replays, "freeze", None)
            twin.replays = freeze() if freeze else None
            if twin.replays is None:
                return None
        twin._generator = copy.copy(self._generator)
        return twin

    def _copy(self) -> "EpisodeScheduler":
        """Return a copy with its own lists. It still shares the generator and the replays."""
        twin = copy.copy(self)
        twin.playing, twin.upcoming = list(self.playing), list(self.upcoming)
        twin.drawn = list(self.drawn)
        return twin

    def assignments(self, envs: Iterable[int]) -> dict[int, Assignment]:
        return {
            env: Assignment(self.playing[env], self.upcoming[env], self.drawn[env]) for env in envs
        }

    def adopt(self, assignments: dict[int, Assignment]) -> None:
        for env, assignment in assignments.items():
            self.playing[env], self.upcoming[env], self.drawn[env] = assignment

    def state_dict(self) -> State:
        return {
            "dealer": {"dealt": self.drawn, "generator": self._generator.getstate()},
            "playing": [spec._asdict() for spec in self.playing],
            "next": [spec._asdict() for spec in self.upcoming],
        }

    def load_state_dict(self, state: State) -> None:
        self.drawn = list(state["dealer"]["dealt"])
        self._generator.setstate(state["dealer"]["generator"])
        self.playing = [EpisodeSpec(**spec) for spec in state["playing"]]
        self.upcoming = [EpisodeSpec(**spec) for spec in state["next"]]
