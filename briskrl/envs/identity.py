"""Name an environment that has been built."""

from typing import Any

from briskrl.envs.adapters.old_gym import kinds_of, layers
from briskrl.envs.contract import Identity

# These change neither observations nor actions.
_NEUTRAL = {"PassiveEnvChecker", "OrderEnforcing", "TimeLimit", "RecordEpisodeStatistics"}
_NEUTRAL |= {"Monitor", "VecMonitor", "LegacyEnv", "Borrowed", "Scorekeeper", "RawRewards"}
_NEUTRAL |= {"GameAsEnv", "OrderEnforcingWrapper", "AssertOutOfBoundsWrapper"}
_NEUTRAL |= {"TerminateIllegalWrapper", "ClipOutOfBoundsWrapper", "aec_to_parallel_wrapper"}
_STOCK = ("gymnasium.", "ale_py.", "minigrid.", "stable_baselines3.", "briskrl.")
_STOCK_GAMES = ("pettingzoo.classic.", "pettingzoo.utils.", "mpe2.")
_STATISTICS = {"obs_rms", "ret_rms", "return_rms"}


def identify(env: Any) -> Identity:
    """It takes a single environment, or a vector environment of Gymnasium's or SB3's."""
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
    return Identity(
        str(name),
        tuple(wrappers),
        normalizers=tuple(type(layer).__name__ for layer in normalizers),
        is_stock=all(type(layer).__module__.startswith(_STOCK + _STOCK_GAMES) for layer in found),
        is_game=bool(games),
    )


def vector_layers(env: object) -> list[Any]:
    """Return a vector environment's wrappers from the outside in, and then itself."""
    found: list[Any] = [env]
    while kinds_of(found[-1]) & {"VecEnvWrapper", "VectorWrapper"}:
        own = vars(found[-1])
        if (inner := own.get("venv", own.get("env"))) is None:
            break
        found.append(inner)
    return found


def single_envs(env: object) -> list[Any]:
    """Return those inside a vector environment, if they are in this process."""
    inner = vector_layers(env)[-1]
    return list(inner.envs) if kinds_of(inner) & {"DummyVecEnv", "SyncVectorEnv"} else []


def about_normalizers(identity: Identity) -> list[str]:
    """Name each wrapper whose running statistics are neither shared nor saved, with the remedy."""
    lines = []
    for name in dict.fromkeys(identity.normalizers):
        if name == "NormalizeReward":
            lines.append(
                f"the statistics of {name} are not saved, so a resume is not exact. Leave it out:"
                " normalize_reward does its work."
            )
        else:
            lines.append(
                f"the statistics of {name} are neither saved with the policy nor shared with"
                " evaluation, so the saved policy is wrong on raw observations. Leave it out:"
                " normalize_obs and normalize_reward do its work."
            )
    return lines
