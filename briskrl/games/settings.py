"""The sections `multi_agent` and `self_play`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from briskrl.config import Auto, Factory
from briskrl.settings.options import ENV, SCORE, option


# fmt: off
@dataclass
class MultiAgentSettings:
    """Games of several agents."""

    section = "multi_agent"
    needs = staticmethod(lambda run: run.envs.identity.is_game)
    policies: Literal["auto", "separate"] | dict[str, object] = option("auto", "Which agents share a policy: auto shares among agents with equal spaces; separate gives each agent its own; or give a mapping from policy names to agents, with * as a wildcard.", shapes=ENV)
    from_spaces: bool = option(False, "Read a Gymnasium environment whose observations and actions are tuples or dicts, with an entry for each agent, as a game.", shapes=ENV)
    one_hot_seats: int | None = option(64, "A policy that plays up to this many agents is told which one it is by a one-hot input, and beyond that by a binary number. null always uses the one-hot input.", least=1, shapes=ENV)
    central_critic: bool = option(False, "Give the critic the game's global state() too, as in MAPPO.", shapes=ENV)


@dataclass
class SelfPlaySettings:
    """Self-play and opponents."""

    section = "self_play"
    needs = staticmethod(lambda run: run.envs.identity.is_game)
    pool_size: int = option(0, "How many past versions of the policy to keep as opponents. 0 turns the pool off.", least=0, most=1000)
    interval: int = option(20_000, "Frames between the versions that join the pool. The first is the untrained policy.", least=1, needs=lambda run: run.self_play_pool_size)
    sampling: Literal["uniform", "prioritized"] = option("uniform", "How to pick each game's opponent: uniform, or prioritized by how often it has recently beaten the policy.", needs=lambda run: run.self_play_pool_size)
    opponent: Factory | Path | None = option(None, "A fixed opponent to train against, in addition to any pool: random, a saved run, or a function as module:name.")
    share: float | None = option(None, "The fraction of games played against an opponent. In the rest, the policy controls every agent. null means 0.5 with a pool, and 1 without.", above=0, most=1, needs=lambda run: run.self_play_pool_size or run.self_play_opponent)
    eval_opponents: list[object] | Auto = option("auto", "Opponents for evaluation, in the forms of self_play.opponent. Each is played from every side. An empty list means self-play. auto uses self_play.opponent, or random in a competitive game.", free=True, shapes=SCORE)
    kl_coef: float = option(0.0, "The weight of a KL penalty towards a reference policy. Imperfect-information games need it to converge.", least=0)
    kl_interval: int = option(100_000, "The reference policy's weights are a moving average of the policy's, over about this many frames.", least=1, needs=lambda run: run.self_play_kl_coef)
# fmt: on
