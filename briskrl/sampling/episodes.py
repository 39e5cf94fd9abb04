"""An episode is its seed, its task and its actions. That record is enough to play it again."""

import copy
import random
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from briskrl.seeding import derive_seed, training_seed

SUCCESS_KEYS = ("success", "is_success")
NOT_FINITE = "The policy's output is not finite. Try a lower learning_rate."


class EpisodeSpec(NamedTuple):
    """What an environment needs in order to start an episode."""

    seed: int | None
    task: int = 0  # its number
    replayed: bool = False


@dataclass(eq=False)
class Episode:
    """A finished episode. `info` holds each key's last value in it.

    For users: `task`, `seed`, `return_`, `length`, `success`, `replayed` and `info`.
    """

    seed: int | None
    return_: float
    length: int
    success: bool | None
    info: dict[str, Any]
    task_number: int = 0
    replayed: bool = False
    task: Any = None  # as the curriculum gave it
    finished: bool = True  # false if evaluation stopped it at `eval_steps`
    score: float = 0.0  # its mean absolute advantage, if a buffer ranks by that
    actions: np.ndarray | None = field(default=None, repr=False)  # if it may be shown

    def __getitem__(self, name: str) -> Any:
        """Allow `episode["return"]`, which cannot be written as an attribute."""
        return getattr(self, "return_" if name == "return" else name)


class Ended(NamedTuple):
    """Where in a rollout an episode ended."""

    step: int
    env: int  # its column
    ticket: EpisodeSpec
    episode: Episode | None  # None if it is not reported


class SuccessCriterion:
    """Says whether an episode succeeded: by its return if a figure is set, else by its info."""

    def __init__(self, success_return: float | None) -> None:
        self._least = success_return
        self.has_seen_key = False  # some environments give the key only when it is true

    def __call__(self, info: dict[str, Any], total: float) -> bool | None:
        if self._least is not None:
            return total >= self._least
        for key in SUCCESS_KEYS:
            if info.get(key) is not None:
                self.has_seen_key = True
                return bool(np.all(info[key]))
        return False if self.has_seen_key else None


class EpisodeScheduler:
    """Deals each environment the ticket for its next episode.

    Args:
        seeded: whether every episode gets a seed, or only an environment's first.

    Attributes:
        buffer: a `LevelBuffer`, from which some tickets come.
    """

    def __init__(self, run_seed: int, rank: int, num_envs: int, seeded: bool) -> None:
        self.run_seed, self.rank, self.seeded = run_seed, rank, seeded
        self.buffer: Any = None
        self.dealt = [0] * num_envs
        self._generator = random.Random(derive_seed(run_seed, rank, "dealer"))
        self.set_mixture([(0, 1.0)])

    def set_mixture(self, shares: list[tuple[int, float]]) -> None:
        """Set the tasks to draw from, as pairs of a number and a weight."""
        self.shares, self._tasks = shares, [task for task, _ in shares]
        self._cumulative = list(accumulate(weight for _, weight in shares))

    def branch(self, name: int) -> "EpisodeScheduler":
        """Return a dealer for a worker, which goes on from the same counts."""
        twin = copy.copy(self)
        twin.buffer, twin._generator = (
            None,
            random.Random(derive_seed(self.run_seed, name, *self.dealt)),
        )
        return twin

    def draw_task(self) -> int:
        if len(self._tasks) == 1:
            return self._tasks[0]
        return self._generator.choices(self._tasks, cum_weights=self._cumulative)[0]

    def deal(self, env: int, first: bool = False) -> EpisodeSpec:
        if self.buffer and self._generator.random() < self.buffer.probability:
            seed, task = self.buffer.draw(self._generator)
            return EpisodeSpec(seed, task, replayed=True)
        self.dealt[env] += 1
        if not (self.seeded or first):
            return EpisodeSpec(None, self.draw_task())
        return EpisodeSpec(
            training_seed(self.run_seed, self.rank, env, self.dealt[env]), self.draw_task()
        )

    def state_dict(self) -> dict[str, Any]:
        return {"dealt": self.dealt, "generator": self._generator.getstate()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dealt = state["dealt"]
        self._generator.setstate(state["generator"])


class ActionHistory:
    """The latest rollouts' actions, as far back as the episodes in progress reach."""

    LONGEST = 100_000  # steps of one episode that a resume will repeat

    def __init__(self) -> None:
        self._rollouts: deque[np.ndarray] = deque()
        self._steps = 0

    def add(self, actions: np.ndarray, lengths: np.ndarray) -> None:
        """Append (steps, envs, width), given each episode's length before those steps."""
        needed = lengths[lengths <= self.LONGEST].max(initial=0)
        while self._rollouts and self._steps - len(self._rollouts[0]) >= needed:
            self._steps -= len(self._rollouts.popleft())
        self._rollouts.append(actions.copy())
        self._steps += len(actions)

    def last(self, steps: int) -> np.ndarray | None:
        """Return the last (steps, envs, width), or None if they are not all kept."""
        if not 0 < steps <= self._steps:
            return None
        return np.concatenate(self._rollouts)[-steps:]
