"""Find the infos that a goal environment's functions read, and keep those with each step."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from briskrl.envs.adapters.old_gym import convert_space, five_values
from briskrl.envs.wrapping import GymEnv, owner_of
from briskrl.episodes import SUCCESS_KEYS, Info
from briskrl.errors import UserError
from briskrl.spaces.layout import KeptInfo
from briskrl.spaces.values import as_array

GOAL_FUNCTIONS = ("compute_reward", "compute_terminated")
_STEPS, _MOST_NUMBERS = 200, 4096


class _Watched(dict[str, Any]):
    """An info that notes which keys are asked for."""

    def __init__(self, info: Info, asked: dict[str, None]) -> None:
        super().__init__(info)
        self._asked = asked

    def __contains__(self, key: Any) -> bool:
        self._asked[key] = None
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self._asked[key] = None
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._asked[key] = None
        return super().get(key, default)

    def __bool__(self) -> bool:
        return True


def find_goal_infos(env: GymEnv, reset: Callable[[int], object], seed: int) -> tuple[KeptInfo, ...]:
    if not _keys_read(env, [{}]):
        return ()
    infos = list(_random_infos(env, reset, seed))
    return _describe_infos(_keys_read(env, [{}, *infos]), infos)


def _keys_read(env: GymEnv, infos: Sequence[Info]) -> list[str]:
    """Ask each function about goals that are met, and others that are not."""
    asked: dict[str, None] = {}
    space = getattr(convert_space(env.observation_space), "spaces", {})
    if not isinstance(space, dict) or (goal := space.get("desired_goal")) is None:
        return []
    zeros = np.zeros((2, *goal.shape), goal.dtype)
    for name in GOAL_FUNCTIONS:
        for info, desired in ((x, y) for x in infos for y in (zeros, np.ones_like(zeros))):
            with suppress(Exception):  # hindsight calls it again, and says what is wrong
                batch = np.array([_Watched(info, asked), _Watched(info, asked)])
                getattr(owner_of(env, name), name)(zeros, desired, batch)
    return list(asked)


def _random_infos(env: GymEnv, reset: Callable[[int], object], seed: int) -> Iterator[Info]:
    """Play some steps at random, over as many episodes as they take."""
    space = copy.deepcopy(convert_space(env.action_space))
    space.seed(seed)
    reset(seed)
    with suppress(Exception):  # an action may be illegal
        for step in range(1, _STEPS + 1):
            *_, terminated, truncated, info = five_values(env.step(space.sample()))
            yield copy.deepcopy(dict(info))
            if terminated or truncated:
                reset(seed + step)


def _describe_infos(keys: Sequence[str], infos: Sequence[Info]) -> tuple[KeptInfo, ...]:
    """A key that none of these infos has is taken to be one number."""
    kept = []
    for key in keys:
        if key in SUCCESS_KEYS:
            raise UserError(
                f"For hindsight, compute_reward must judge by its two goals. It reads"
                f" info[{key!r}], which holds only for the step's own goal."
            )
        values = [as_array(each[key]) for each in infos if each.get(key) is not None]
        dtype = np.result_type(*values) if values else np.dtype(float)
        if dtype.kind not in "biuf" or any(each.size > _MOST_NUMBERS for each in values):
            raise UserError(
                f"For hindsight, the infos that compute_reward reads are kept with each step."
                f" info[{key!r}] must be a number, or an array of at most {_MOST_NUMBERS:,}."
            )
        kept.append(KeptInfo(key, values[0].shape if values else (), dtype.kind == "b"))
    return tuple(kept)


def write_info(kept: Sequence[KeptInfo], info: Info, row: np.ndarray) -> None:
    """Each key takes a 1 if it is there, and then its numbers."""
    row[:], start = 0, 0
    for each in kept:
        end = start + 1 + math.prod(each.shape)
        if (value := info.get(each.key)) is not None:
            if (numbers := as_array(value)).size != end - start - 1:
                raise UserError(f"info[{each.key!r}] must always have the shape {each.shape}.")
            row[start], row[start + 1 : end] = 1, np.nan_to_num(numbers.ravel().astype(np.float32))
        start = end


def read_infos(kept: Sequence[KeptInfo], rows: np.ndarray) -> np.ndarray:
    """Invert `write_info`, into an array of dictionaries as SB3 gives it."""
    infos: list[Info] = [{} for _ in rows]
    start = 0
    for key, shape, is_flag in kept:
        end = start + 1 + math.prod(shape)
        values = rows[:, start + 1 : end].reshape(-1, *shape).astype(bool if is_flag else float)
        for row in np.flatnonzero(rows[:, start]).tolist():
            infos[row][key] = values[row]
        start = end
    return np.array(infos)
