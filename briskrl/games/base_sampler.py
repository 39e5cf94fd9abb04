"""What the samplers of games share. A collector steps the games, and a subclass chooses moves."""

from abc import abstractmethod

import numpy as np

from briskrl.envs.contract import EnvFailure, Envs
from briskrl.envs.games.record import GameRecord
from briskrl.episodes import Episode, SuccessCriterion
from briskrl.games.lineup import Lineup
from briskrl.games.results import episodes_of
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.base import BaseSampler
from briskrl.sampling.collector import Collector, StepEnvs
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.sampling.unroll import EpisodeEnd, Unroll
from briskrl.spaces.parts import Fields


def require_finite(record: GameRecord, rows: np.ndarray) -> None:
    if not np.isfinite(rows).all():
        game, entry = np.argwhere(~np.isfinite(rows))[0].tolist()
        cause = f"{record.name_of(entry)} is {rows[game, entry]}, which is not finite."
        raise EnvFailure([game], cause)


def rows_after_step(envs: Envs, ended: list[int]) -> np.ndarray:
    """Return the records that the last step led to, also of the games that it ended."""
    rows = envs.buffers.observations["vector"]
    if ended:
        rows = rows.copy()
        rows[ended] = envs.buffers.final["vector"][ended]
    return rows


class BaseGameSampler(BaseSampler):
    """Steps the games, and splits each finished one into its agents' episodes.

    Args:
        step_envs: what to call in place of `envs.step`.
    """

    def __init__(
        self,
        envs: Envs,
        rollouts: RolloutStorage,
        scheduler: EpisodeScheduler,
        criterion: SuccessCriterion,
        lineup: Lineup,
        step_envs: StepEnvs | None = None,
    ) -> None:
        super().__init__(envs, rollouts, scheduler, criterion)
        self._lineup, self._record, self._criterion = lineup, lineup.record, criterion
        self._unroll = Unroll.allocate(envs.layout, rollouts.steps, range(envs.num_envs))
        self._unroll.observations = {}  # only the policies' own views are kept
        self._collector = Collector(
            envs, envs.buffers, scheduler, self._unroll, self._observe, step_envs
        )
        self._endings_seen = 0
        # By a game's last step and its index: which seats were ours, and against whom.
        self._matches: dict[tuple[int, int], tuple[list[bool], str | None]] = {}
        self._games: dict[Episode, Episode] = {}  # by an agent's episode, the whole game's

    @property
    def _rows(self) -> np.ndarray:
        return self.envs.buffers.observations["vector"]

    def _observed(self) -> Fields:
        """Without the extras, since `step_infos` may change on a resume."""
        return self.envs.buffers.observations | {
            "vector": self._rows[:, self._record.without_extras]
        }

    @abstractmethod
    def _choose(self, step: int, actions: np.ndarray) -> None:
        """Fill in every game's joint action."""

    @abstractmethod
    def _after_step(self, step: int, rows: np.ndarray, endings: list[EpisodeEnd]) -> None:
        """Take the records that a step has led to, and the games that it has ended."""

    def _act(self, step: int) -> np.ndarray:
        actions: np.ndarray = self._unroll.actions[step]
        actions.fill(0)
        self._choose(step, actions)
        return actions

    def _observe(self, steps_done: int) -> None:
        require_finite(self._record, self._rows)
        if steps_done:
            endings = self._unroll.endings[self._endings_seen :]
            self._endings_seen = len(self._unroll.endings)
            rows = rows_after_step(self.envs, [ending.env for ending in endings])
            if endings:
                require_finite(self._record, rows)
            self._after_step(steps_done - 1, rows, endings)

    def _play(self) -> list[Episode]:
        """Play a rollout, and return our agents' episodes of the games that have ended."""
        self._endings_seen, self._matches, self._games = 0, {}, {}
        try:
            for _ in self._collector.play(self._act, cuts={}):
                pass
        except EnvFailure as failure:
            raise self._locate(failure, self._collector.step) from failure.__cause__
        self.env_seconds = self._collector.env_seconds
        self._tracker.forget_finished()
        self.ended_at = self._tracker.record(self._unroll)
        everyone = [True] * len(self._record.agents), None
        for place, game in self.ended_at.items():
            match = self._matches.get(place, everyone)
            self._games |= dict.fromkeys(
                episodes_of(game, self._lineup, self._criterion, *match), game
            )
        return list(self._games)

    def actions_of(self, episode: Episode) -> np.ndarray | None:
        return super().actions_of(self._games.get(episode, episode))
