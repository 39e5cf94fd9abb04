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
        """That the next episode is a replay."""

    def draw(self, generator: random.Random) -> tuple[int, int]:
        """Return a seed and a task's number."""


class Assignment(NamedTuple):
    """One environment's entries in a scheduler, as they cross between processes."""

    playing: EpisodeSpec
    upcoming: EpisodeSpec
    drawn: int
    planned: int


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
    """Draws the episodes' specs. Each follows from the run's seed, the environment and a count.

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
        self.planned = [0] * num_envs  # all episodes so far
        # A run from the first release goes on drawing tasks and replays from one generator.
        self._shared_generator: random.Random | None = None
        self.set_mixture([(0, 1.0)])

    def set_mixture(self, mixture: Mixture) -> None:
        self.mixture, self._tasks = mixture, [task for task, _ in mixture]
        self._cumulative = list(accumulate(weight for _, weight in mixture))

    @property
    def is_independent(self) -> bool:
        """Whether a branch, given `frozen_replays`, draws the specs that this would."""
        if self._shared_generator:
            return self.replays is None and len(self._tasks) == 1
        return self.replays is None or self.frozen_replays() is not None

    def frozen_replays(self) -> Replays | None:
        """Return the buffer's draws, unless it has a `draw` of its own, which may change it."""
        freeze = getattr(self.replays, "freeze", None)
        return freeze() if freeze else None

    def _generator_for(self, env: int, purpose: str) -> random.Random:
        if self._shared_generator:
            return self._shared_generator
        return random.Random(derive_seed(self.run_seed, self.rank, purpose, env, self.planned[env]))

    def draw_task(self, env: int) -> int:
        if len(self._tasks) == 1:
            return self._tasks[0]
        return self._generator_for(env, "task").choices(self._tasks, cum_weights=self._cumulative)[
            0
        ]

    def _draw(self, env: int, needs_seed: bool) -> EpisodeSpec:
        self.planned[env] += 1
        if self.replays is not None:
            generator = self._generator_for(env, "replay")
            if generator.random() < self.replays.probability:
                seed, task = self.replays.draw(generator)
                return EpisodeSpec(seed, task, replayed=True)
        self.drawn[env] += 1
        if not needs_seed:
            return EpisodeSpec(None, self.draw_task(env))
        seed = training_seed(self.run_seed, self.rank, env, self.drawn[env])
        return EpisodeSpec(seed, self.draw_task(env))

    def plan(self, env: int, buffers: Buffers, is_first: bool = False) -> None:
        """Draw the environment's upcoming episode."""
        spec = self.upcoming[env] = self._draw(env, needs_seed=self.seeded or is_first)
        buffers.set_next(env, spec.seed, spec.task)

    def advance(self, env: int, buffers: Buffers) -> None:
        """Note that the environment has begun its upcoming episode, and plan the next."""
        self.playing[env] = self.upcoming[env]
        self.plan(env, buffers)

    def redraw_tasks(self, envs: Iterable[int], buffers: Buffers) -> None:
        """Draw the upcoming episodes' tasks again, so that a change holds from the next reset."""
        for env in envs:
            if not self.upcoming[env].replayed:
                spec = self.upcoming[env] = self.upcoming[env]._replace(task=self.draw_task(env))
                buffers.set_next(env, spec.seed, spec.task)

    def branch(self, name: int) -> "EpisodeScheduler":
        """Return a scheduler for a worker, without the replays."""
        twin = copy.copy(self)
        twin.playing, twin.upcoming = list(self.playing), list(self.upcoming)
        twin.drawn, twin.planned, twin.replays = list(self.drawn), list(self.planned), None
        if self._shared_generator:
            twin._shared_generator = random.Random(derive_seed(self.run_seed, name, *self.drawn))
        return twin

    def assignments(self, envs: Iterable[int]) -> dict[int, Assignment]:
        return {
            env: Assignment(
                self.playing[env], self.upcoming[env], self.drawn[env], self.planned[env]
            )
            for env in envs
        }

    def adopt(self, assignments: dict[int, Assignment]) -> None:
        for env, assignment in assignments.items():
            self.playing[env], self.upcoming[env], self.drawn[env], self.planned[env] = assignment

    def state_dict(self) -> State:
        dealer: State = {"dealt": self.drawn, "planned": self.planned}
        if self._shared_generator:
            dealer["generator"] = self._shared_generator.getstate()
        return {
            "dealer": dealer,
            "playing": [spec._asdict() for spec in self.playing],
            "next": [spec._asdict() for spec in self.upcoming],
        }

    def load_state_dict(self, state: State) -> None:
        self.drawn = list(state["dealer"]["dealt"])
        self.planned = list(state["dealer"].get("planned", self.drawn))
        if "generator" in state["dealer"]:
            self._shared_generator = random.Random()
            self._shared_generator.setstate(state["dealer"]["generator"])
        self.playing = [EpisodeSpec(**spec) for spec in state["playing"]]
        self.upcoming = [EpisodeSpec(**spec) for spec in state["next"]]
