"""The opponents of training: a pool of the policy's past snapshots, and perhaps a fixed one."""

import random
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from briskrl.agents import Agent
from briskrl.backends.engine import BackendOptions
from briskrl.games.lineup import Lineup
from briskrl.games.players import NetworkPlayer, Player
from briskrl.games.settings import SelfPlaySettings
from briskrl.games.table import Table
from briskrl.state import State
from briskrl.storage.weights import copy_agent

FIXED = 0  # the key of the fixed opponent. Snapshots count from 1
_SCORES = {"win": 1.0, "draw": 0.5, "loss": 0.0}
_ELO_STEP = 2.0  # the most that one game moves the rating
_MEMORY = 0.98  # the weight that an opponent's earlier games keep, at each new one
_LEAST_WEIGHT = 0.02  # so that a beaten opponent is still met


@dataclass
class Standing:
    """An opponent's strength. A snapshot keeps the policy's Elo rating from when it was taken."""

    rating: float
    score: float = 0.5  # its recent results against the policy: 1 for a win, and 0 for a loss


class League:
    """Draws each new game's opponent, takes the snapshots, and rates the policy against them.

    A snapshot that has left the pool plays its games in progress to their end.

    Attributes:
        players: by key.
        rating: the policy's Elo rating, from its games against the snapshots. The first has 0.
    """

    def __init__(
        self,
        lineup: Lineup,
        agents: Mapping[str, Agent],
        settings: SelfPlaySettings,
        fixed: Player | None,
        num_games: int,
        seed: int,
        options: BackendOptions,
    ) -> None:
        self._lineup, self._agents, self._settings = lineup, agents, settings
        self._num_games, self._options, self._sides = num_games, options, lineup.sides
        self._share = settings.share or (0.5 if settings.pool_size else 1.0)
        self._generator = random.Random(seed)
        self.players: dict[int, Player] = {FIXED: fixed} if fixed else {}
        self._standings = {FIXED: Standing(0.0)} if fixed else {}  # of the opponents in the pool
        self._snapshots: dict[int, NetworkPlayer] = {}
        self._spare: list[NetworkPlayer] = []  # retired snapshots, reused to avoid tracing again
        self.rating, self._taken, self._due_at = 0.0, 0, 0

    @property
    def memory_size(self) -> int:
        own = NetworkPlayer("", self._lineup.policies, self._agents, 1).memory_size
        return max([own, *(player.memory_size for player in self.players.values())])

    def metrics(self) -> dict[str, float]:
        return {"rating": self.rating} if self._settings.pool_size else {}

    def seat(self, table: Table, game: int) -> None:
        """Draw who plays a new game."""
        if not self._standings or self._generator.random() >= self._share:
            table.seat(game)
            return
        weights = None
        if self._settings.sampling == "prioritized":
            weights = [max(each.score, _LEAST_WEIGHT) for each in self._standings.values()]
        (key,) = self._generator.choices(list(self._standings), weights)
        table.seat(game, self._generator.choice(self._sides), key)

    def record(self, key: int, outcome: str) -> None:
        """Take the policy's result against an opponent."""
        if (standing := self._standings.get(key)) is None:
            return
        score = _SCORES[outcome]
        standing.score = _MEMORY * standing.score + (1 - _MEMORY) * (1 - score)
        if key != FIXED:
            expected = 1 / (1 + 10 ** ((standing.rating - self.rating) / 400))
            self.rating += _ELO_STEP * (score - expected)

    def take_snapshot_if_due(self, frames: int, seating: np.ndarray) -> None:
        settings = self._settings
        if not settings.pool_size or frames < self._due_at:
            return
        self._due_at = (frames // settings.interval + 1) * settings.interval
        self._taken += 1
        self._standings[self._taken] = Standing(self.rating)
        if self._taken > settings.pool_size:  # the oldest snapshot leaves the pool
            self._standings.pop(self._taken - settings.pool_size, None)
        in_use = self._standings.keys() | set(seating.flat)
        for key in sorted(self._snapshots.keys() - in_use):
            self._spare.append(self._snapshots.pop(key))
            del self.players[key]
        self._add(self._taken, {name: agent.state_dict() for name, agent in self._agents.items()})

    def _add(self, key: int, weights: Mapping[str, State]) -> None:
        if self._spare:
            player = self._spare.pop()
        else:
            copies = {k: copy_agent(x).requires_grad_(False) for k, x in self._agents.items()}
            player = NetworkPlayer(
                "pool", self._lineup.policies, copies, self._num_games, options=self._options
            )
        for name, agent in player.agents.items():
            agent.load_state_dict(weights[name])
        player.refresh()
        self.players[key] = self._snapshots[key] = player

    def state_dict(self) -> State:
        return {
            "generator": self._generator.getstate(),
            "standings": {key: vars(standing) for key, standing in self._standings.items()},
            "snapshots": {
                key: {name: agent.state_dict() for name, agent in player.agents.items()}
                for key, player in self._snapshots.items()
            },
            "rating": self.rating,
            "taken": self._taken,
            "due_at": self._due_at,
        }

    def load_state_dict(self, state: State) -> None:
        self._generator.setstate(state["generator"])
        self._standings = {key: Standing(**each) for key, each in state["standings"].items()}
        for key, weights in state["snapshots"].items():
            self._add(key, weights)
        self.rating, self._taken, self._due_at = state["rating"], state["taken"], state["due_at"]
