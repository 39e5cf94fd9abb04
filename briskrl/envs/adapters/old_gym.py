"""Adapt environments written for `gym`, of any age, to Gymnasium."""

import inspect
from typing import Any

import gymnasium
from gymnasium import spaces

from briskrl.episodes import Info
from briskrl.errors import UserError
from briskrl.spaces.tree import Space

GymEnv = gymnasium.Env[Any, Any]


def convert_space(space: Any) -> Space:
    """Return the Gymnasium twin of a `gym` space, without importing `gym`."""
    if isinstance(space, spaces.Space):
        return space
    kinds = {base.__name__ for base in type(space).__mro__}
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, dtype=space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, dtype=space.dtype)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Tuple" in kinds:
        return spaces.Tuple([convert_space(child) for child in space.spaces])
    if "Dict" in kinds:
        return spaces.Dict([(key, convert_space(child)) for key, child in space.spaces.items()])
    return spaces.Space()


class LegacyEnv(GymEnv):
    """Wraps `gym` 0.26's interface, or the older one with `seed()` and a four-value `step`."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = convert_space(env.observation_space)
        self.action_space = convert_space(env.action_space)
        self.render_mode = getattr(env, "render_mode", None)
        self.metadata = dict(getattr(env, "metadata", {}))
        # Wrappers pass on any arguments, so the innermost environment tells which interface it is.
        innermost = getattr(env, "unwrapped", env)
        parameters = inspect.signature(innermost.reset).parameters
        self._reset_takes_seed = "seed" in parameters or (
            not hasattr(innermost, "seed")
            and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        )

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Any, Info]:
        keywords = {} if options is None else {"options": options}
        if self._reset_takes_seed:
            keywords["seed"] = seed
        elif seed is not None and hasattr(self.env, "seed"):
            self.env.seed(seed)
        result = self.env.reset(**keywords)
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        space = self.observation_space
        if is_pair and isinstance(space, spaces.Tuple) and isinstance(space[-1], spaces.Dict):
            is_pair = len(space) != 2 or set(result[1]) != set(space[-1].spaces)
        return result if is_pair else (result, {})

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        result = self.env.step(action)
        if len(result) == 5:
            return result
        observation, reward, done, info = result
        truncated = bool(done and info.get("TimeLimit.truncated", False))
        return observation, reward, done and not truncated, truncated, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def as_gymnasium(env: object) -> GymEnv:
    if isinstance(env, gymnasium.Env):
        return env
    lacking = [
        n for n in ("reset", "step", "observation_space", "action_space") if not hasattr(env, n)
    ]
    if lacking:
        raise UserError(f"{env!r} is not an environment: it has no {', '.join(lacking)}.")
    return LegacyEnv(env)


def layers(env: object) -> list[Any]:
    """Return the wrappers from the outside in, then the environment itself."""
    found: list[Any] = [env]
    while any(base.__name__ in ("Wrapper", "LegacyEnv") for base in type(found[-1]).__mro__):
        found.append(found[-1].env)
    return found


def owner_of(env: object, name: str) -> Any:
    """Return the outermost layer that has the attribute itself, not by forwarding; or None."""
    for layer in layers(env):
        if name in getattr(layer, "__dict__", ()) or hasattr(type(layer), name):
            return layer
    return layer if hasattr(layer, name) else None
