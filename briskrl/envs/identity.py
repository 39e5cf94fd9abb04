"""Name an environment that has been built."""

from typing import Any

import gymnasium

from briskrl.envs.contract import Identity
from briskrl.envs.wrapping import kinds_of, layers, owner_of
from briskrl.spaces.values import is_tensor

# Wrappers that change neither observations nor actions.
_NEUTRAL = {"PassiveEnvChecker", "OrderEnforcing", "TimeLimit", "RecordEpisodeStatistics"}
_NEUTRAL |= {"Monitor", "VecMonitor", "LegacyEnv", "Borrowed", "Scorekeeper", "RawRewards"}
_NEUTRAL |= {"WeightedRewards", "AgentsInSpaces"}
_NEUTRAL |= {"GameAsEnv", "OrderEnforcingWrapper", "AssertOutOfBoundsWrapper"}
_NEUTRAL |= {"TerminateIllegalWrapper", "ClipOutOfBoundsWrapper", "aec_to_parallel_wrapper"}
_STOCK = ("gymnasium.", "ale_py.", "minigrid.", "stable_baselines3.", "briskrl.")
_STOCK_GAMES = ("pettingzoo.classic.", "pettingzoo.utils.", "mpe2.")
_FACADES = {"SimulatorFacade", "RslRlFacade"}
_STATISTICS = {"obs_rms", "ret_rms", "return_rms"}


def is_rsl_rl(env: object) -> bool:
    return all(hasattr(env, name) for name in ("get_observations", "num_actions", "num_envs"))


def is_from_envpool(env: object) -> bool:
    return hasattr(env, "all_env_ids")


def is_from(env: object, *packages: str) -> bool:
    """Whether its class or its innermost environment's is, or derives from, one of these."""
    kinds = (*type(env).__mro__, *type(getattr(env, "unwrapped", env)).__mro__)
    return any(kind.__module__.startswith(packages) for kind in kinds)


def is_simulator(env: object) -> bool:
    """Whether it is a batched simulator that needs a `SimulatorFacade`.

    Such a one sits inside wrappers meant for a single environment, or may not reset by itself.
    """
    if any(owner_of(env, name) is None for name in ("num_envs", "single_action_space")):
        return False
    if counts_steps(env) and not hasattr(env, "get_wrapper_attr"):
        return True
    if len(found := layers(env)) == 1:
        return isinstance(env, gymnasium.Env)
    single = owner_of(env, "single_observation_space").single_observation_space
    is_unbatched = any(layer.observation_space == single for layer in found[:-1])
    return owner_of(env, "num_envs").num_envs > 1 or not is_unbatched


def counts_steps(env: object) -> bool:
    """Whether it has ManiSkill's counter, by which a reset can be seen."""
    return is_tensor(getattr(getattr(env, "unwrapped", env), "elapsed_steps", None))


def identify(env: Any) -> Identity:
    """Describe a single environment, or a vector environment of Gymnasium's or SB3's."""
    found = vector_layers(env)
    found = found[:-1] + layers(found[-1])
    if singles := single_envs(env):
        found += layers(singles[0])
    spec = getattr(found[-1], "spec", None)
    name = getattr(spec, "id", None) or type(found[-1]).__name__
    games = [layer for layer in found if "GameAsEnv" in kinds_of(layer)]
    name = games[0].game.name if games else name
    kinds = [type(layer).__name__ for layer in reversed(found[:-1])]
    is_vector = ("VecEnv", "VectorEnv")
    wrappers = [kind for kind in kinds if kind not in _NEUTRAL and not kind.endswith(is_vector)]
    normalizers = [each for each in found if _STATISTICS & getattr(each, "__dict__", {}).keys()]
    stated = [getattr(each, "__dict__", {}).get("_max_episode_steps") for each in found]
    limits = [each for each in stated if isinstance(each, int) and each > 0]
    return Identity(
        str(name),
        tuple(wrappers),
        normalizers=tuple(type(layer).__name__ for layer in normalizers),
        is_stock=all(type(layer).__module__.startswith(_STOCK + _STOCK_GAMES) for layer in found),
        is_game=bool(games),
        time_limit=min(limits, default=None),
    )


def vector_layers(env: object) -> list[Any]:
    """Return a vector environment's wrappers from the outside in, and then itself."""
    found: list[Any] = [vars(env)["env"] if kinds_of(env) & _FACADES else env]
    while kinds_of(found[-1]) & {"VecEnvWrapper", "VectorWrapper"}:
        own = vars(found[-1])
        if (inner := own.get("venv", own.get("env"))) is None:
            break
        found.append(inner)
    return found


def single_envs(env: object) -> list[Any]:
    """Return the single environments inside a vector one, if they are in this process."""
    inner = vector_layers(env)[-1]
    return list(inner.envs) if kinds_of(inner) & {"DummyVecEnv", "SyncVectorEnv"} else []


def about_normalizers(identity: Identity) -> list[str]:
    """Name each wrapper whose running statistics the policy depends on, with the remedy."""
    return [
        f"the statistics of {name} are neither saved with the policy nor shared with evaluation, so"
        " the saved policy is wrong on raw observations. Leave it out: normalize_obs and"
        " normalize_reward do its work."
        for name in dict.fromkeys(identity.normalizers)
        if name != "NormalizeReward"
    ]
