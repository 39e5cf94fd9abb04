"""Look inside a wrapped environment, whichever library made its wrappers."""

from typing import Any

import gymnasium

GymEnv = gymnasium.Env[Any, Any]
# The kinds of wrapper, and where each holds what it wraps. The last four are PettingZoo's.
_INNER = dict.fromkeys(("Wrapper", "LegacyEnv", "GameAsEnv", "AgentsInSpaces"), "env")
_INNER |= dict.fromkeys(("BaseWrapper", "BaseParallelWrapper", "parallel_to_aec_wrapper"), "env")
_INNER |= {"aec_to_parallel_wrapper": "aec_env"}


def kinds_of(value: object) -> set[str]:
    """Return the names of its class and all bases: `isinstance` without importing a library."""
    return {base.__name__ for base in type(value).__mro__}


def layers(env: object) -> list[Any]:
    """Return the wrappers from the outside in, then the environment itself."""
    found: list[Any] = [env]
    while names := [_INNER[kind] for kind in kinds_of(found[-1]) & _INNER.keys()]:
        if (inner := getattr(found[-1], names[0], None)) is None:
            break
        found.append(inner)
    return found


def owner_of(env: object, name: str) -> Any:
    """Return the outermost layer that has the attribute itself, not by forwarding; or None."""
    for layer in layers(env):
        if name in getattr(layer, "__dict__", ()) or hasattr(type(layer), name):
            return layer
    return layer if hasattr(layer, name) else None
