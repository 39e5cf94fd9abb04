"""Adapt environments written for `gym`, of any age, to Gymnasium."""

import inspect
from collections.abc import Mapping
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium import spaces

from briskrl.envs.wrapping import GymEnv, kinds_of, layers
from briskrl.episodes import Info
from briskrl.errors import UserError
from briskrl.spaces.tree import Space
from briskrl.spaces.values import as_flag


def convert_space(space: Any) -> Space:
    """Return the Gymnasium twin of a `gym` space, without importing `gym`."""
    if isinstance(space, spaces.Space):
        return space
    if isinstance(space, list | tuple):  # older games give a space for each agent
        return spaces.Tuple(map(convert_space, space))
    kinds = kinds_of(space)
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
    if "Sequence" in kinds:
        return spaces.Sequence(convert_space(space.feature_space))
    if "Graph" in kinds:
        edges: Any = None if space.edge_space is None else convert_space(space.edge_space)
        return spaces.Graph(cast(Any, convert_space(space.node_space)), edges)
    return spaces.Space()


class LegacyEnv(GymEnv):
    """Wraps `gym` 0.26's interface, or the older one with `seed()` and a four-value `step`."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = convert_space(env.observation_space)
        self.action_space = convert_space(env.action_space)
        self.render_mode = getattr(env, "render_mode", None)
        self.metadata = dict(getattr(env, "metadata", {}))
        if isinstance(env, gymnasium.Env):
            self.spec = env.spec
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
        elif isinstance(self.env, gymnasium.Env):
            gymnasium.Env.reset(self.env, seed=seed)  # it seeds `np_random`
        return with_info(self.env.reset(**keywords), self.observation_space)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        return five_values(self.env.step(action))

    @property
    def unwrapped(self) -> GymEnv:
        return self.env.unwrapped if isinstance(self.env, gymnasium.Env) else self

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def with_info(result: Any, space: Space) -> tuple[Any, Info]:
    """Read what `reset` returns, with an info or without."""
    is_pair = isinstance(result, tuple) and len(result) == 2
    if is_pair and result[1] is None:
        return result[0], {}
    is_pair = is_pair and hasattr(result[1], "keys")  # a dict, or a pandas row
    if is_pair and isinstance(space, spaces.Tuple) and isinstance(space[-1], spaces.Dict):
        is_pair = len(space) != 2 or set(result[1]) != set(space[-1].spaces)
    if not is_pair:
        return result, {}
    return result[0], result[1] if isinstance(result[1], dict) else dict(result[1])


def five_values(result: Any) -> tuple[Any, Any, bool, bool, Info]:
    """Read what `step` returns, with one flag or with two."""
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        has_cost = isinstance(result, tuple | list) and len(result) == 6  # as Safety-Gymnasium's
        hint = ' Give a cost as info["cost"], and limit it with constraints.' if has_cost else ""
        raise UserError(
            f"step must return (observation, reward, terminated, truncated, info).{hint}"
        )
    if len(result) == 5:
        return result  # type: ignore[return-value]
    observation, reward, done, info = result
    if type(done) is not bool and (isinstance(done, Mapping) or np.size(done) > 1):
        return observation, reward, done, False, info  # a flag for each agent
    done, info = as_flag(done, "done"), {} if info is None else info
    truncated = done and as_flag(info.get("TimeLimit.truncated"), "TimeLimit.truncated")
    return observation, reward, done and not truncated, truncated, info


def _has_old_reset(env: object) -> bool:
    if not isinstance(env, gymnasium.Env):
        return False
    parameters = inspect.signature(env.reset).parameters
    return "seed" not in parameters and all(
        p.kind is not p.VAR_KEYWORD for p in parameters.values()
    )


def as_gymnasium(env: object) -> GymEnv:
    if isinstance(env, gymnasium.Env):
        *wrappers, innermost = layers(env)
        if not _has_old_reset(innermost) or (wrappers and isinstance(wrappers[-1], LegacyEnv)):
            return env
        if not wrappers:
            return LegacyEnv(env)
        wrappers[-1].env = LegacyEnv(innermost)
        return env
    if callable(getattr(env, "action_space", None)):
        raise UserError(
            "A game of several agents takes neither Gymnasium's wrappers nor its pools."
        )
    lacking = [
        n for n in ("reset", "step", "observation_space", "action_space") if not hasattr(env, n)
    ]
    if lacking:
        raise UserError(f"{env!r} is not an environment: it has no {', '.join(lacking)}.")
    return LegacyEnv(env)
