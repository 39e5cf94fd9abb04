"""Stack an environment's latest observations."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from briskrl.envs.wrapping import GymEnv
from briskrl.errors import UserError
from briskrl.spaces.sets import is_set
from briskrl.spaces.tree import Path, Space, assemble, dotted, leaves

Padding = str | Sequence[float] | Mapping[str, Any]  # the config's `frame_padding`
_LARGEST_STACK = 2**24


def numbers_by_key(padding: Padding) -> Mapping[str, Any]:
    if isinstance(padding, str):
        return {}
    return padding if isinstance(padding, Mapping) else {"": padding}


def stack_frames(env: GymEnv, count: int, padding: Padding) -> GymEnv:
    if any(is_set(leaf) for _, leaf in leaves(env.observation_space)):
        raise UserError("frame_stack cannot stack a Sequence or a Graph. Give recurrent=true.")
    size = sum(math.prod(leaf.shape or ()) for _, leaf in leaves(env.observation_space))
    if size * count > _LARGEST_STACK:
        raise UserError(
            f"frame_stack={count} frames of {size:,} numbers are over the limit of"
            f" {_LARGEST_STACK:,} numbers."
        )
    if padding == "first":
        return gymnasium.wrappers.FrameStackObservation(env, count)
    given = numbers_by_key(padding)
    space = _with_floats(env.observation_space, given)
    env = gymnasium.wrappers.TransformObservation(env, lambda x: x, space) if given else env
    stack = gymnasium.wrappers.FrameStackObservation(env, count, padding_type="zero")
    # Gymnasium's own zeros are clipped to the bounds.
    values = (_frame(leaf, given.get(dotted(path)), path) for path, leaf in leaves(space))
    stack.padding_value = assemble(space, values)
    return stack


def _with_floats(space: Space, given: Mapping[str, Any], path: Path = ()) -> Space:
    """A Box of integers could not hold the given numbers."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(k, _with_floats(x, given, (*path, k))) for k, x in space.items()])
    if dotted(path) in given and isinstance(space, spaces.Box) and space.low.dtype.kind != "f":
        return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
    return space


def _frame(leaf: Space, numbers: Sequence[float] | None, path: Path) -> np.ndarray:
    if numbers is None:
        return np.zeros(leaf.shape or (), leaf.dtype) + getattr(leaf, "start", 0)
    if np.size(numbers) != math.prod(leaf.shape or ()):
        name = f"frame_padding.{dotted(path)}".rstrip(".")
        raise UserError(f"{name} has {np.size(numbers)} numbers, for frames of {leaf}.")
    return np.asarray(numbers, leaf.dtype).reshape(leaf.shape or ())
