"""Evaluate on games: in self-play, or from each side against fixed opponents.

A game that is stopped at `eval_steps` is judged by the rewards so far.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import numpy as np

from briskrl.agents import Agent
from briskrl.envs.contract import IDLE, EnvFailure, Envs
from briskrl.episodes import Episode, Info, SuccessCriterion
from briskrl.games.base_sampler import require_finite, rows_after_step
from briskrl.games.lineup import Lineup
from briskrl.games.players import NetworkPlayer, Player
from briskrl.games.results import episodes_of
from briskrl.games.table import OURS, Table
from briskrl.reporting.aggregators import EpisodeAggregator, mean_interval
from briskrl.sampling.evaluation import PassProgress, action_generators
from briskrl.seeding import derive_seed, separate_randomness
from briskrl.spaces.noise import Noise

_THEIRS = 0


@dataclass(frozen=True)
class GameEvaluation:
    """As `EvaluationSampler`. It returns an episode for each of our agents in each game."""

    lineup: Lineup
    agents: Mapping[str, Agent]
    opponents: Sequence[Player]
    envs: Envs
    criterion: SuccessCriterion
    max_steps: int
    deterministic: bool
    copies: int | None = None

    def play(self, seeds: Sequence[int], task: int = 0) -> list[Episode]:
        envs, episodes, copies = self.envs, list[Episode](), self.copies or self.envs.num_envs
        ours = NetworkPlayer(
            "", self.lineup.policies, self.agents, envs.num_envs, deterministic=self.deterministic
        )
        ours.refresh()
        with separate_randomness(derive_seed("evaluation", *seeds)):
            envs.buffers.tasks[:] = task
            opponents: Sequence[Player | None] = self.opponents or [None]
            games_each = len(self.lineup.sides) if self.opponents else 1
            progress = PassProgress(len(seeds) * games_each * len(opponents))
            for opponent in opponents:
                players: dict[int, Player] = {OURS: ours, _THEIRS: opponent or ours}
                sides = self.lineup.sides if opponent else [None]
                games = [(side, seed) for side in sides for seed in seeds]
                for first in range(0, len(games), copies):
                    some = games[first : first + copies]
                    try:
                        episodes += chain(*self._play_together(players, some, progress))
                    except EnvFailure as failure:
                        _, seed = some[min(failure.envs[0], len(some) - 1)]
                        failure.where = f" (evaluation, seed {seed})"
                        raise
        return episodes

    def _play_together(
        self,
        players: Mapping[int, Player],
        games: Sequence[tuple[np.ndarray | None, int]],
        progress: PassProgress,
    ) -> list[list[Episode]]:
        """Return each game's episodes."""
        envs, record, buffers = self.envs, self.lineup.record, self.envs.buffers
        table = Table(envs, len(record.agents), max(each.memory_size for each in players.values()))
        buffers.seeds[:] = IDLE
        for game, (side, seed) in enumerate(games):
            table.seat(game, side, OURS if side is None else _THEIRS)
            buffers.seeds[game] = seed
        envs.reset()
        buffers.seeds[:] = IDLE
        generators = action_generators([seed for _, seed in games])

        def draw(noise: Noise, chosen: np.ndarray) -> np.ndarray:
            return np.stack([noise.draw(generators[game]) for game in chosen.tolist()])

        is_going = np.arange(envs.num_envs) < len(games)
        taken: list[np.ndarray] = []
        lost: list[int] = []  # they have been restarted
        ended: dict[int, tuple[Info, int]] = {}  # the results, and the number of steps
        while is_going.any() and len(taken) < self.max_steps:
            progress.show(len(ended), len(taken))
            rows = buffers.observations["vector"]
            require_finite(record, rows)
            taken.append(np.zeros_like(buffers.actions))
            table.play(players, (rows[:, record.acting] != 0) & is_going[:, None], draw, taken[-1])
            endings = envs.step(taken[-1])
            lost += [ending.env for ending in endings if ending.void]
            rows = rows_after_step(envs, [ending.env for ending in endings])
            require_finite(record, rows)
            table.forget(rows[:, record.terminated] + rows[:, record.truncated] != 0)
            for ending in endings:
                ended[ending.env], is_going[ending.env] = (ending.info, len(taken)), False

        episodes = {}
        for game, (side, seed) in enumerate(games):
            if game in lost:
                continue
            results, steps = ended.get(game) or (envs.env_method("results", indices=game)[0], None)
            actions = np.array([each[game] for each in taken[:steps]])
            whole = Episode(
                seed=seed,
                return_=0,
                length=len(actions),
                success=None,
                info=results,
                finished=game in ended,
                actions=actions,
            )
            is_ours = (table.seating[game] == OURS).tolist()
            opponent = None if side is None else players[_THEIRS].name
            episodes[game] = list(
                episodes_of(whole, self.lineup, self.criterion, is_ours, opponent)
            )
        progress.add(len(episodes))
        if lost:
            again = self._play_together(players, [games[game] for game in lost], progress)
            episodes |= zip(lost, again, strict=True)
        return [episodes[game] for game in range(len(games))]


def game_metrics(episodes: Sequence[Episode], prefix: str) -> dict[str, float]:
    """Return the results by side and by opponent, and the interval of the return over games."""
    groups: dict[str, list[Episode]] = {}
    games: dict[tuple[object, ...], list[float]] = {}
    has_several = len({episode.opponent for episode in episodes}) > 1
    for episode in episodes:
        side = (episode.policy or episode.agent) if episode.opponent else None
        games.setdefault((episode.seed, episode.opponent, side), []).append(episode.return_)
        for name in (side, f"vs_{episode.opponent}" if has_several else None):
            if name is not None:
                groups.setdefault(name, []).append(episode)
    metrics: dict[str, float] = {}
    for name, group in groups.items():
        means = EpisodeAggregator()
        means.update(group)
        metrics |= {f"{prefix}{name}/{k}": x for k, x in means.pop().items() if "/" not in k}
    if len(games) > 1:  # the agents of one game are not independent samples
        interval = mean_interval([fmean(returns) for returns in games.values()])
        metrics[f"{prefix}return_low"], metrics[f"{prefix}return_high"] = interval
    return metrics
