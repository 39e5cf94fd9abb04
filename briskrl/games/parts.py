"""The policies of a game of several agents: how they play, are evaluated and are saved."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch

from briskrl.backends.engine import IN_PYTORCH
from briskrl.envs.contract import Envs
from briskrl.envs.pool import Pool
from briskrl.episodes import Episode, SuccessCriterion
from briskrl.errors import Mismatch, UserError
from briskrl.games.base_sampler import require_finite
from briskrl.games.evaluation import GameEvaluation, game_metrics
from briskrl.games.league import League
from briskrl.games.lineup import Lineup
from briskrl.games.opponents import Opponents
from briskrl.games.players import Player
from briskrl.games.sampler import GameSampler
from briskrl.games.settings import MultiAgentSettings, SelfPlaySettings
from briskrl.games.views import PolicyEnvs
from briskrl.interfaces import Sampler
from briskrl.migrations import former_defaults
from briskrl.policies import Evaluation, Parts, Policies, saved_policies
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.evaluation import EvaluationSampler
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.sampling.warm_up import FRAMES, random_steps
from briskrl.seeding import derive_seed, separate_randomness
from briskrl.settings.options import options_of, read_section
from briskrl.settings.stored_form import plain
from briskrl.spaces.layout import Encoding
from briskrl.state import State
from briskrl.storage.weights import describe_agent

_MOST_WARM_UP_MOVES = 16_384


def find_policies(
    envs: Envs, config: Mapping[str, Any], encoding: Encoding, searches: bool, opponents: Opponents
) -> Policies:
    """Examine the environments if they are a game. If not, refuse the settings that need one."""
    if not envs.identity.is_game:
        wanted = [f"algorithm={config['algorithm']}"] if searches else []
        for each in (
            *options_of(MultiAgentSettings).values(),
            *options_of(SelfPlaySettings).values(),
        ):
            value = plain(config[each.key])
            if value not in (each.default, former_defaults(1).get(each.key, each.default)):
                wanted.append(f"{each.name}={value}")
        if wanted:
            raise UserError(
                f"{wanted[0]} needs a game of several agents, and {envs.identity.name} has one."
                " Give env=pettingzoo:..., env=openspiel:..., or a factory of such a game."
            )
        return Policies(envs)
    if not isinstance(envs, Pool):
        raise UserError("A game is stepped by briskrl's own pool. Leave vec_env out.")
    with separate_randomness(0):
        (traits,) = envs.env_method("traits", indices=0)
        lineup = Lineup.of(traits, config["multi_agent_policies"], encoding)
        if searches:
            _check_searchable(lineup)
            envs.env_method("check_cloning", indices=0)
    return GamePolicies(envs, lineup, read_section(SelfPlaySettings, config), searches, opponents)


def _check_searchable(lineup: Lineup) -> None:
    if obstacle := lineup.traits.search_obstacle:
        raise UserError(f"{obstacle} Train it with algorithm=ppo.")
    if lineup.record.state.stop > lineup.record.state.start:
        raise UserError("A search cannot start from a run with a central critic.")
    if len(lineup.policies) > 1:
        raise UserError("A search needs one policy for both players, with equal spaces.")


class GamePolicies(Policies):
    """With a search, a column of the rollout is a game's moves. Otherwise it is one agent's."""

    episode_columns = ("agent", "opponent", "outcome")
    envs: Pool

    def __init__(
        self,
        envs: Pool,
        lineup: Lineup,
        self_play: SelfPlaySettings,
        searches: bool,
        opponents: Opponents,
    ) -> None:
        super().__init__(envs)
        self.lineup, self._self_play, self._searches = lineup, self_play, searches
        self._opponents, self.helpers = opponents, opponents.functions
        self.take_turns = lineup.record.is_turn_based
        self.league: League | None = None
        self._met_in_evaluation: list[Player] | None = None

    def views(self) -> dict[str, Envs]:
        return {
            name: cast(Envs, PolicyEnvs(self.envs, name, seats, by_seat=not self._searches))
            for name, seats in self.lineup.policies.items()
        }

    def add_rollouts(self, name: str, rollouts: RolloutStorage) -> None:
        self.rollouts[name], rollouts.num_games = rollouts, self.envs.num_envs

    def warm_up(self, scheduler: EpisodeScheduler) -> None:
        normalizers = {name: agent.obs_normalizer for name, agent in self.agents.items()}
        waiting = {name: x for name, x in normalizers.items() if x and not x.count.any()}
        if not waiting:
            return
        record, frames = self.lineup.record, FRAMES
        if not record.is_turn_based:
            frames = min(FRAMES, _MOST_WARM_UP_MOVES // len(record.agents))
        rows = random_steps(
            self.envs, scheduler, True, lambda x: require_finite(record, x["vector"]), frames
        )["vector"]
        for name, normalizer in waiting.items():
            seats = self.lineup.policies[name]
            vectors = seats.read_some(rows, *np.nonzero(rows[:, record.acting][:, seats.members]))
            normalizer.merge(torch.from_numpy(vectors["vector"]).to(normalizer.mean.device))

    def sampler(
        self, parts: Parts, scheduler: EpisodeScheduler, config: Mapping[str, Any]
    ) -> Sampler:
        own, lineup, count, fixed = self._self_play, self.lineup, self.envs.num_envs, None
        if own.opponent is not None:
            fixed = self._opponents.player(own.opponent, lineup.record, count, parts.options)
        if (own.pool_size or fixed) and len(lineup.sides) < 2:
            raise UserError("self_play needs a game of at least two agents.")
        seed = derive_seed(scheduler.run_seed, scheduler.rank, "league")
        self.league = League(lineup, self.agents, own, fixed, count, seed, parts.options)
        criterion = SuccessCriterion(config["success_return"])
        common = self.agents, self.rollouts, scheduler, criterion, self.league
        return GameSampler(self.envs, lineup, *common, ranks=parts.group.size)

    # Evaluation

    def prepare_evaluation(self, envs: Envs) -> None:
        own, lineup, listed = self._self_play, self.lineup, self._self_play.eval_opponents
        if isinstance(listed, str):
            is_contest = lineup.traits.is_competitive or own.pool_size or self._searches
            listed = ["random"] if is_contest else []
            if own.opponent is not None:
                listed = [own.opponent]
        if listed and len(lineup.sides) < 2:
            raise UserError("self_play.eval_opponents needs a game of at least two agents.")
        players = [
            self._opponents.player(x, lineup.record, envs.num_envs, IN_PYTORCH) for x in listed
        ]
        names = [player.name for player in players]
        for number, player in enumerate(players):
            if names.count(player.name) > 1:
                player.name += f"_{number}"
        self._met_in_evaluation = players

    def evaluation(self, sampler: EvaluationSampler) -> Evaluation:
        how = sampler.criterion, sampler.max_steps, sampler.deterministic, sampler.copies
        opponents = self._met_in_evaluation or []
        return GameEvaluation(self.lineup, self.agents, opponents, sampler.envs, *how)

    def metrics(self, played: Mapping[str, list[Episode]]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for prefix, episodes in played.items():
            metrics |= game_metrics(episodes, prefix)
        of_league = self.league.metrics() if self.league else {}
        return metrics | {f"eval/{name}": each for name, each in of_league.items()}

    def are_ranked_by(self, metric: str) -> bool:
        """With a reference policy, play nears an equilibrium, which returns against random hide."""
        own = self._self_play
        is_own_measure = own.eval_opponents != "auto" or own.opponent or metric != "eval/return"
        return bool(is_own_measure or not own.kl_coef)

    def describe(self) -> Iterator[str]:
        lineup, opponents = self.lineup, self._met_in_evaluation
        listed = "; ".join(
            f"{name} plays {_listed(x.agents)}" for name, x in lineup.policies.items()
        )
        yield f"{'policies' if len(lineup.policies) > 1 else 'the policy'} {listed}."
        if opponents:
            yield f"evaluation plays {', '.join(each.name for each in opponents)}, from each side."
        elif opponents is not None and len(lineup.sides) > 1:
            yield "evaluation is self-play. To meet others, set self_play.eval_opponents=[random]."

    # Checkpoints

    def state_dict(self) -> State:
        """The first policy is saved as a single agent is, and the others under "policies"."""
        others = {name: describe_agent(agent) for name, agent in list(self.agents.items())[1:]}
        own = {"game": self.lineup.state_dict(), "opponents": self._opponents.saved}
        return super().state_dict() | own | {"policies": others}

    def states_in(self, checkpoint: State) -> dict[str, State]:
        """Each gets the policy that played the first of its agents, or the only one."""
        saved = saved_policies(checkpoint)
        if len(saved) == 1:
            return dict.fromkeys(self.agents, checkpoint)
        played = checkpoint["game"]["policies"]
        by_agent = {agent: saved[name] for name in played for agent in played[name]}
        firsts = {name: seats.agents[0] for name, seats in self.lineup.policies.items()}
        if lacking := [agent for agent in firsts.values() if agent not in by_agent]:
            raise Mismatch(f"The checkpoint has no policy for {lacking[0]}: {played}.")
        return {name: by_agent[agent] for name, agent in firsts.items()}


def _listed(agents: list[str]) -> str:
    return ", ".join(agents) if len(agents) < 6 else f"{agents[0]} and {len(agents) - 1} more"
