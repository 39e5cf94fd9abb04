"""Play games, and fill a rollout for each policy with its own agents' moves."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from briskrl.agents import Agent, noise_layout_of
from briskrl.envs.contract import Envs
from briskrl.envs.games.seats import Seats
from briskrl.episodes import Episode, SuccessCriterion
from briskrl.games.base_sampler import BaseGameSampler
from briskrl.games.league import League
from briskrl.games.learners import PolicyActors
from briskrl.games.lineup import Lineup
from briskrl.games.results import outcome_of
from briskrl.games.streams import MoveStreams
from briskrl.games.table import OURS, Table
from briskrl.interfaces import Actor
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.sampling.unroll import EpisodeEnd
from briskrl.spaces.noise import Noise, NoiseProcess
from briskrl.state import State


class _Policy(NamedTuple):
    """Its column for a game's seat is game * len(seats.members) + the seat's place."""

    seats: Seats
    streams: MoveStreams
    noise: NoiseProcess

    def columns(self, by_seat: np.ndarray) -> np.ndarray:
        """Take its own entries of a (games, seats) array, as one for each column."""
        return by_seat.take(self.seats.members, axis=1).ravel()


class GameSampler(BaseGameSampler):
    """The policies choose their own agents' moves, and the league's opponents the rest.

    Args:
        agents, rollouts: by the policy's name.
        ranks: how many processes play as many frames.
    """

    def __init__(
        self,
        envs: Envs,
        lineup: Lineup,
        agents: Mapping[str, Agent],
        rollouts: Mapping[str, RolloutStorage],
        scheduler: EpisodeScheduler,
        criterion: SuccessCriterion,
        league: League,
        ranks: int = 1,
    ) -> None:
        super().__init__(envs, next(iter(rollouts.values())), scheduler, criterion, lineup)
        self.league, self._ranks = league, ranks
        self._table = Table(envs, len(lineup.record.agents), league.memory_size)
        self._policies = {
            name: _Policy(
                seats,
                MoveStreams(rollouts[name]),
                NoiseProcess(
                    noise_layout_of(agents[name]), self._generator, rollouts[name].num_envs
                ),
            )
            for name, seats in lineup.policies.items()
        }
        self._actors: Mapping[str, Actor] = {}

    def _take_snapshot_if_due(self) -> None:
        frames = int(self._tracker.clocks.sum()) * self._ranks
        self.league.take_snapshot_if_due(frames, self._table.seating)

    def start(self) -> None:
        if self._saved is None:
            self._take_snapshot_if_due()
        super().start()

    def _begin(self, indices: Sequence[int]) -> None:
        super()._begin(indices)
        for game in indices:
            self._drop(game)

    def _drop(self, game: int) -> None:
        for policy in self._policies.values():
            count = len(policy.seats.members)
            policy.streams.abandon(game * count + np.arange(count))
        self.league.seat(self._table, game)

    def collect(self, actor: Actor) -> list[Episode]:
        if isinstance(actor, PolicyActors):
            self._actors = actor.actors
        else:
            self._actors = dict.fromkeys(self._policies, actor)
        self._take_snapshot_if_due()
        for name, policy in self._policies.items():
            self._actors[name].begin(policy.noise.draw(self.rollouts.steps))
        episodes = self._play()
        is_ours = self._is_acting() & (self._table.seating == OURS)
        for policy in self._policies.values():
            policy.streams.finish(policy.seats.read(self._rows), policy.columns(is_ours))
        return episodes

    def _is_acting(self) -> np.ndarray:
        return np.asarray(self._rows[:, self._record.acting] != 0)

    def _choose(self, step: int, actions: np.ndarray) -> None:
        is_acting = is_ours = self._is_acting()
        if self.league.players:
            is_ours = is_acting & (self._table.seating == OURS)
            self._table.play(self.league.players, is_acting & ~is_ours, self._draw, actions)
        for name, policy in self._policies.items():
            seats, (columns,) = policy.seats, policy.columns(is_ours).nonzero()
            if len(columns):
                chosen = policy.streams.act(
                    self._actors[name], step, seats.read(self._rows), columns
                )
                games, places = np.divmod(columns, len(seats.members))
                actions[games[:, None], seats.action_columns[places]] = chosen

    def _draw(self, noise: Noise, games: np.ndarray) -> np.ndarray:
        return noise.draw(self._generator, len(games))

    def _after_step(self, step: int, rows: np.ndarray, endings: list[EpisodeEnd]) -> None:
        record, table = self._record, self._table
        for ending in endings:
            if ending.is_void:  # its worker has been replaced
                rows[ending.env, record.status] = 0
                self._drop(ending.env)
        for policy in self._policies.values():
            policy.streams.add(policy.columns(rows[:, record.rewards]))
            for key, entries in record.extras.items():
                policy.streams.add(policy.columns(rows[:, entries]), key)
        if not (endings or rows[:, record.terminated.start : record.truncated.stop].any()):
            return

        is_over = np.zeros(table.seating.shape, bool)
        is_over[[ending.env for ending in endings]] = True
        truncated = rows[:, record.truncated] != 0
        has_ended = is_over | truncated | (rows[:, record.terminated] != 0)
        table.forget(has_ended)
        for policy in self._policies.values():
            seats, streams, _ = policy
            columns = streams.in_episodes(policy.columns(has_ended))
            games, places = np.divmod(columns, len(seats.members))
            lasts = seats.read_some(rows, games, places)
            streams.end(columns, ~truncated[games, seats.members[places]], lasts)
            streams.close(policy.columns(is_over))
        for ending in endings:
            if self.league.players and not ending.is_void:
                self._conclude(ending)

    def _conclude(self, ending: EpisodeEnd) -> None:
        """Note the result of a game against an opponent, and seat the next game."""
        seating = self._table.seating[ending.env].tolist()
        if (key := max(seating)) != OURS:
            is_ours = [each == OURS for each in seating]
            self._matches[ending.step, ending.env] = is_ours, self.league.players[key].name
            if outcome := outcome_of(ending.info, is_ours):
                self.league.record(key, outcome)
        self.league.seat(self._table, ending.env)

    def state_dict(self) -> State:
        policies = {
            name: {"streams": each.streams.state_dict(), "noise": each.noise.state_dict()}
            for name, each in self._policies.items()
        }
        own = {"table": self._table.state_dict(), "league": self.league.state_dict()}
        return super().state_dict() | own | {"policies": policies}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._table.load_state_dict(state["table"])
        self.league.load_state_dict(state["league"])
        for name, policy in self._policies.items():
            policy.streams.load_state_dict(state["policies"][name]["streams"])
            policy.noise.load_state_dict(state["policies"][name]["noise"])
