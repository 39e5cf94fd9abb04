"""AlphaZero's self-play: every move is chosen by a search, and both seats have the one policy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from briskrl.envs.contract import Ending, Envs
from briskrl.episodes import Episode, SuccessCriterion
from briskrl.errors import UserError
from briskrl.games.base_sampler import BaseGameSampler
from briskrl.games.lineup import Lineup
from briskrl.games.resignation import PLAYED_OUT, Resignation
from briskrl.games.search_rollouts import SearchRollouts
from briskrl.games.searchers import Searchers
from briskrl.games.streams import put
from briskrl.interfaces import Actor
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.sampling.unroll import EpisodeEnd
from briskrl.state import State


@dataclass(frozen=True)
class PlaySettings:
    """The keys of the config's section `search` that decide how self-play chooses moves."""

    noise_alpha: float
    temperature: float
    temperature_moves: int
    resign: bool


def draw_moves(visits: np.ndarray, temperatures: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Draw in proportion to visits ^ (1 / temperature); at 0, among the most visited."""
    shares = visits / visits.max(axis=1, keepdims=True)
    cumulative = (shares ** (1 / np.maximum(temperatures, 1e-9))[:, None]).cumsum(axis=1)
    return np.asarray((cumulative > uniforms[:, None] * cumulative[:, -1:]).argmax(axis=1))


class SearchSampler(BaseGameSampler):
    """It searches with the agent itself, and so needs no actor."""

    rollouts: SearchRollouts

    def __init__(
        self,
        envs: Envs,
        lineup: Lineup,
        rollouts: SearchRollouts,
        scheduler: EpisodeScheduler,
        criterion: SuccessCriterion,
        searchers: Searchers,
        settings: PlaySettings,
    ) -> None:
        super().__init__(envs, rollouts, scheduler, criterion, lineup, self._step_and_resign)
        (self._seats,) = lineup.policies.values()
        self._searchers, self._settings = searchers, settings
        self._win, self.resignation = lineup.traits.largest_return, Resignation()
        count = envs.num_envs
        self._games_in_play = {
            "moves": np.zeros(count, np.int64),
            "leads": np.zeros(count),
            "lowest": np.zeros((count, 2)),  # each player's value, in wins
            "is_played_out": np.zeros(count, bool),
        }
        self._resigning: dict[int, int] = {}  # by game, the seat that does so after this move
        self._rewards = np.zeros((rollouts.steps, count), np.float32)
        self._tallies: dict[str, list[bool]] = {}

    def _begin(self, indices: Sequence[int]) -> None:
        super()._begin(indices)
        for game in indices:
            self._clear(game)

    def _clear(self, game: int) -> None:
        state = self._games_in_play
        state["moves"][game], state["leads"][game], state["lowest"][game] = 0, 0, math.inf
        state["is_played_out"][game] = self._generator.random() < PLAYED_OUT

    def collect(self, actor: Actor) -> list[Episode]:
        rollouts, unroll = self.rollouts, self._unroll
        self._searchers.refresh()
        self._tallies, unroll.starts[-1] = {}, self._games_in_play["moves"] == 0
        episodes = self._play()
        self._store_view(rollouts.steps)
        for name in ("starts", "actions", "terminated", "truncated"):
            put(getattr(rollouts, name), slice(None), getattr(unroll, name))
        put(rollouts.rewards, slice(None), self._rewards)
        rollouts.void[:] = unroll.void
        self.resignation.adapt()
        self.metrics = {f"search/{name}": fmean(each) for name, each in self._tallies.items()}
        if self._settings.resign:
            self.metrics["search/resign_threshold"] = self.resignation.threshold * self._win
        return episodes

    def _store_view(self, step: int) -> np.ndarray:
        """Store what each game's mover sees, and return the movers."""
        movers = self._rows[:, self._record.acting].argmax(axis=1)
        fields = self._seats.read_some(self._rows, np.arange(len(movers)), movers)
        for name, field in fields.items():
            put(self.rollouts.observations[name], step, field)
        return np.asarray(movers)

    def _choose(self, step: int, actions: np.ndarray) -> None:
        rollouts, settings, state = self.rollouts, self._settings, self._games_in_play
        movers, generator = self._store_view(step), self._generator
        noise = generator.gamma(settings.noise_alpha, size=rollouts.visits.shape[1:])
        visits, values = self._searchers.search(noise)
        if not np.isfinite(values).all():
            raise UserError("The network's output is not finite. Try a lower learning_rate.")
        rollouts.visits[step] = visits / visits.sum(axis=1, keepdims=True)
        rollouts.signs[step], rollouts.search_values[step] = 1 - 2 * movers, values
        temperatures = np.where(
            state["moves"] < settings.temperature_moves, settings.temperature, 0.0
        )
        actions[:, 0] = draw_moves(visits, temperatures, generator.random(len(visits)))

        # A value counts what is still to come, and the result also what has been paid.
        prospects = (values + rollouts.signs[step] * state["leads"]) / self._win
        np.minimum.at(state["lowest"], (np.arange(len(movers)), movers), prospects)
        is_hopeless = (prospects < self.resignation.threshold) & ~state["is_played_out"]
        games = np.flatnonzero(is_hopeless).tolist() if settings.resign else []
        self._resigning = {game: int(movers[game]) for game in games}

    def _step_and_resign(self, actions: np.ndarray) -> list[Ending]:
        """Step the games. End those whose movers have given up, as if they had lost by the most."""
        envs, record = self.envs, self._record
        endings = envs.step(actions)
        for ending in endings:
            self._resigning.pop(ending.env, None)
        for game, seat in self._resigning.items():
            (results,) = envs.env_method("results", indices=game)
            returns = [self._win, self._win]
            returns[seat] = -self._win
            final = {key: own | {"return": returns[int(key)]} for key, own in results.items()}
            envs.buffers.keep_as_final(game)
            owed = returns[0] - self._games_in_play["leads"][game]
            envs.buffers.final["vector"][game, record.rewards] = owed, -owed
            endings.append(Ending(game, terminated=True, info=final))
        if self._resigning:
            envs.reset(list(self._resigning))
        return sorted(endings, key=lambda ending: ending.env)

    def _after_step(self, step: int, rows: np.ndarray, endings: list[EpisodeEnd]) -> None:
        state, (first, second) = self._games_in_play, rows[:, self._record.rewards].T
        self._rewards[step] = (first - second) / 2
        state["leads"] += self._rewards[step]
        state["moves"] += 1
        for ending in endings:
            game = ending.env
            if self._settings.resign and not (ending.is_void or ending.is_truncated):
                self._tallies.setdefault("resigned", []).append(game in self._resigning)
                if state["is_played_out"][game]:
                    is_wrong = self.resignation.record(state["lowest"][game], state["leads"][game])
                    if is_wrong is not None:
                        self._tallies.setdefault("wrong_resignations", []).append(is_wrong)
            self._clear(game)

    def state_dict(self) -> State:
        own = {"games": self._games_in_play, "resignation": self.resignation.state_dict()}
        return super().state_dict() | own

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.resignation.load_state_dict(state["resignation"])
        for name, array in self._games_in_play.items():
            array[:] = state["games"][name]
