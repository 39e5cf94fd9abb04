"""Hindsight experience replay (Andrychowicz et al. 2017, arXiv:1707.01495), with future goals."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from briskrl.errors import UserError, warn
from briskrl.replay.ring import Ring
from briskrl.replay.selection import Arrays
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import Part

# As a goal environment's `compute_reward`: from batches of achieved and desired goals, and infos.
GoalFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], object]


def goal_parts(layout: Layout) -> tuple[Part, Part]:
    """Return the achieved goal and the desired one."""
    parts = {part.path: part for part in layout.observations.parts if part.field == "vector"}
    achieved, desired = parts.get(("achieved_goal",)), parts.get(("desired_goal",))
    if not (achieved and desired and achieved.space.shape == desired.space.shape):
        raise UserError(
            "replay_buffer.hindsight needs a Dict observation with an achieved_goal and a"
            " desired_goal, each a Box or MultiBinary of one shape, and this is"
            f" {layout.observation_space}."
        )
    return achieved, desired


class Hindsight:
    """Gives drawn steps a goal that was achieved then or later in their episode.

    Args:
        goals: how many steps are relabelled for each one that is not.
        compute_terminated: without it, a step terminates if it did for its own goal.
    """

    def __init__(
        self,
        ring: Ring,
        goals: int,
        compute_reward: GoalFunction,
        compute_terminated: GoalFunction | None = None,
    ) -> None:
        self._ring, self._share = ring, goals / (goals + 1)
        self.achieved, self.desired = goal_parts(ring.shape.layout)
        self._compute_reward, self._compute_terminated = compute_reward, compute_terminated
        self._has_compared = False
        # By row, the position of its episode's last observation, for positions before `_closed`.
        self._lasts = np.zeros(ring.shape.capacity, np.int64)
        self._closed, self._seen = ring.heads.copy(), ring.heads.copy()

    @cached_property
    def _width(self) -> int:
        return self.desired.columns.stop - self.desired.columns.start

    def example(self, count: int) -> Arrays:
        return {
            "goals": np.zeros((count, self._width), np.float32),
            "rewards": np.zeros(count, np.float32),
            "ends": np.zeros(count, bool),
        }

    def try_functions(self) -> None:
        """Raise now, and not at the first update, if they do not take batches."""
        goals = np.zeros((self._width + 1, self._width), np.float32)
        self._ask(self._compute_reward, "compute_reward", goals, goals)

    def _find_episodes_ends(self) -> None:
        ring = self._ring
        oldest = ring.oldest
        positions, envs = ring.between(np.maximum(self._seen, oldest), ring.heads)
        is_last = ~ring.get("is_step", ring.rows(positions, envs))
        for last, env in zip(positions[is_last].tolist(), envs[is_last].tolist(), strict=True):
            episode = np.arange(max(self._closed[env], oldest[env]), last)
            self._lasts[ring.rows(episode, np.array(env))] = self._closed[env] = last
        self._seen[:] = ring.heads

    def relabel(self, rows: np.ndarray, generator: np.random.Generator) -> Arrays:
        """Return every row's goal, reward and termination: its own, or in hindsight."""
        ring = self._ring
        self._find_episodes_ends()
        positions, envs = ring.positions(rows)
        lasts = np.where(positions < self._closed[envs], self._lasts[rows], ring.heads[envs])
        choices, distances = generator.random((2, len(rows)))
        later = positions + 1 + (distances * (lasts - positions)).astype(np.int64)
        next_rows = ring.rows(positions + 1, envs)

        achieved = ring.get("vector", next_rows)[:, self.achieved.columns]
        goals = ring.get("vector", rows)[:, self.desired.columns]
        rewards, ends = ring.get("rewards", rows), ring.get("is_terminal", next_rows)
        if not self._has_compared:
            self._compare_rewards(achieved, goals, rewards)
        chosen = np.flatnonzero(choices < self._share)
        if len(chosen):
            if self._compute_terminated and len(ended := chosen[ends[chosen]]):
                # A termination that the step's own goal does not explain, such as a crash, stays
                # one under any goal.
                own = achieved[ended], goals[ended]
                ends[ended] = self._ask(self._compute_terminated, "compute_terminated", *own) == 0
            future = ring.get("vector", ring.rows(later[chosen], envs[chosen]))
            goals[chosen] = future[:, self.achieved.columns]
            pair = achieved[chosen], goals[chosen]
            rewards[chosen] = self._ask(self._compute_reward, "compute_reward", *pair)
            if self._compute_terminated:
                ends[chosen] |= (
                    self._ask(self._compute_terminated, "compute_terminated", *pair) != 0
                )
        return {"goals": goals, "rewards": rewards, "ends": ends}

    def _ask(
        self, function: GoalFunction, name: str, achieved: np.ndarray, goals: np.ndarray
    ) -> np.ndarray:
        space, count = self.desired.space, len(goals)
        shape = (-1, *(space.shape or ()))
        achieved, goals = (each.astype(space.dtype).reshape(shape) for each in (achieved, goals))
        results = np.asarray(function(achieved, goals, np.array([{} for _ in range(count)])))
        if name == "compute_terminated" and results.size == 1 and not results.any():
            return np.zeros(count, bool)  # Gymnasium-Robotics returns one False for a batch
        if results.size != count:
            raise UserError(
                f"For hindsight, the environment's {name} must take a batch of goals, and return a"
                f" number for each. For {count} it returned the shape {results.shape}."
            )
        return results.reshape(count)

    def _compare_rewards(self, achieved: np.ndarray, goals: np.ndarray, paid: np.ndarray) -> None:
        self._has_compared = True
        computed = self._ask(self._compute_reward, "compute_reward", achieved, goals)
        # A goal on the very edge may round either way.
        if (~np.isclose(computed, paid, 1e-3, 1e-4)).mean() > 0.1:
            warn(
                "compute_reward does not give the rewards that were paid, so relabelled steps are"
                " on another scale. A wrapper or callback changes them, or it needs the info."
            )

    def as_goals(self, vectors: np.ndarray) -> np.ndarray:
        """Return the observations with their achieved goals as the desired ones."""
        relabelled = vectors.copy()
        relabelled[:, self.desired.columns] = vectors[:, self.achieved.columns]
        return relabelled
