"""Name an environment that has been built."""

from typing import Any

from briskrl.envs.adapters.old_gym import layers
from briskrl.envs.contract import Identity

# These change neither observations nor actions.
_NEUTRAL = {"PassiveEnvChecker", "OrderEnforcing", "TimeLimit", "RecordEpisodeStatistics"}
_NEUTRAL |= {"Monitor", "VecMonitor", "LegacyEnv", "Borrowed"}


def identify(env: Any) -> Identity:
    """It takes a single environment, or a vector environment of Gymnasium's or SB3's."""
    found = layers(env)
    while (inner := _inside_vector(found[-1])) is not None:
        found += layers(inner)
    spec = getattr(found[-1], "spec", None)
    name = getattr(spec, "id", None) or type(found[-1]).__name__
    kinds = [type(layer).__name__ for layer in reversed(found[:-1])]
    is_vector = ("VecEnv", "VectorEnv")
    wrappers = [kind for kind in kinds if kind not in _NEUTRAL and not kind.endswith(is_vector)]
    return Identity(str(name), tuple(wrappers))


def _inside_vector(env: Any) -> object:
    own, kinds = getattr(env, "__dict__", {}), {base.__name__ for base in type(env).__mro__}
    if kinds & {"VecEnvWrapper", "VectorWrapper"}:
        return own.get("venv", own.get("env"))
    return own["envs"][0] if kinds & {"DummyVecEnv", "SyncVectorEnv"} else None
