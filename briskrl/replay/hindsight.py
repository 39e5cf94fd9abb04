"""Hindsight experience replay (Andrychowicz et al. 2017, arXiv:1707.01495), with future goals."""

import numpy as np

from briskrl.envs.goal_infos import read_infos
from briskrl.errors import Mismatch, UserError
from briskrl.replay.goal_rules import GoalRules, Goals
from briskrl.replay.ring import Ring
from briskrl.replay.selection import Arrays
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import INFO
from briskrl.spaces.parts import Part
from briskrl.state import State

_STEPS_PER_CHECK, _MOST_AT_ONCE = 256, 16_384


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
    """

    def __init__(self, ring: Ring, goals: int, rules: GoalRules) -> None:
        self._ring, self._share, self._rules = ring, goals / (goals + 1), rules
        self.achieved, self.desired = goal_parts(ring.shape.layout)
        self._width = self.desired.columns.stop - self.desired.columns.start
        self._kept_infos = ring.shape.layout.encoding.kept_infos
        # By row, the position of its episode's last observation, for positions before `_closed`.
        self._lasts = np.zeros(ring.shape.capacity, np.int64)
        self._closed, self._seen = ring.heads.copy(), ring.heads.copy()
        self._checked = ring.heads.copy()

    def example(self, count: int) -> Arrays:
        return {
            "goals": np.zeros((count, self._width), np.float32),
            "rewards": np.zeros(count, np.float32),
            "ends": np.zeros(count, bool),
        }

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
        if self._rules.checks:
            self._check_new_steps()
        positions, envs = ring.positions(rows)
        lasts = np.where(positions < self._closed[envs], self._lasts[rows], ring.heads[envs])
        choices, distances = generator.random((2, len(rows)))
        later = positions + 1 + (distances * (lasts - positions)).astype(np.int64)
        next_rows = ring.rows(positions + 1, envs)

        goals = ring.get("vector", rows)[:, self.desired.columns]
        rewards, ends = ring.get("rewards", rows), ring.get("is_terminal", next_rows)
        chosen = np.flatnonzero(choices < self._share)
        if len(chosen):
            own = self._goals(next_rows[chosen], goals[chosen])
            if len(ended := np.flatnonzero(ends[chosen])):
                # A termination that the step's own goal does not explain, such as a crash, stays
                # one under any goal.
                ends[chosen[ended]] = ~self._rules.ends(own.take(ended))
            future = ring.get("vector", ring.rows(later[chosen], envs[chosen]))
            goals[chosen] = future[:, self.achieved.columns]
            others = own._replace(desired=goals[chosen])
            rewards[chosen] = paid = self._rules.rewards(others)
            ends[chosen] |= self._rules.ends(others, paid)
        return {"goals": goals, "rewards": rewards, "ends": ends}

    def _goals(self, next_rows: np.ndarray, desired: np.ndarray) -> Goals:
        """Return the steps that led to these rows."""
        ring, kept = self._ring, self._kept_infos
        infos = read_infos(kept, ring.get(INFO, next_rows) if kept else next_rows)
        return Goals(ring.get("vector", next_rows)[:, self.achieved.columns], desired, infos)

    def _check_new_steps(self) -> None:
        ring = self._ring
        if self._checked.any() and (ring.heads - self._checked).sum() < _STEPS_PER_CHECK:
            return
        positions, envs = ring.between(np.maximum(self._checked, ring.oldest), ring.heads)
        steps = np.flatnonzero(ring.get("is_step", ring.rows(positions, envs)))
        for first in range(0, len(steps), _MOST_AT_ONCE):
            some = steps[first : first + _MOST_AT_ONCE]
            rows, next_rows = (ring.rows(positions[some] + n, envs[some]) for n in (0, 1))
            before, after = (
                ring.get("vector", x)[:, self.desired.columns] for x in (rows, next_rows)
            )
            goals = self._goals(next_rows, before)
            played = ring.get("rewards", rows), ring.get("is_terminal", next_rows)
            self._rules.check(goals, goals._replace(desired=after), *played)
        self._checked[:] = ring.heads

    def _described_infos(self) -> list[str]:
        return [f"{each.key}{list(each.shape)}" for each in self._kept_infos]

    def state_dict(self) -> State:
        rules = self._rules.state_dict()
        return {"checked": self._checked, "rules": rules, "infos": self._described_infos()}

    def load_state_dict(self, state: State) -> None:
        if state["infos"] != self._described_infos():
            raise Mismatch(
                f"The replay buffer holds the infos {state['infos']}, and compute_reward now reads"
                f" {self._described_infos()}. To start from the weights, give the run as load_path."
            )
        self._checked[:] = state["checked"]
        self._rules.load_state_dict(state["rules"])

    def as_goals(self, vectors: np.ndarray) -> np.ndarray:
        """Return the observations with their achieved goals as the desired ones."""
        relabelled = vectors.copy()
        relabelled[:, self.desired.columns] = vectors[:, self.achieved.columns]
        return relabelled
