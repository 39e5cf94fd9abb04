"""What is kept of an episode's infos: each key's last value, as plain data."""

from collections.abc import Callable, Mapping
from numbers import Real

import numpy as np

from briskrl.episodes import SUCCESS_KEYS, SUM, Info, is_success
from briskrl.errors import warn
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.parts import Fields
from briskrl.spaces.values import as_array, as_number, is_tensor

_LARGE_BYTES = 2**14
_DEEPEST = 16


def plain_info(info: Mapping[str, object], keeps_large: bool = True, depth: int = 0) -> Info:
    """Copy it as data that can cross processes. Other objects become None."""
    return {str(key): _plain(value, keeps_large, depth + 1) for key, value in info.items()}


def _plain(value: object, keeps_large: bool, depth: int) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (float, bool, int, str):
        return value
    if isinstance(value, Real):
        return float(value)
    if depth > _DEEPEST:  # an info may contain itself
        return None
    if isinstance(value, Mapping):
        return plain_info(value, keeps_large, depth)
    if isinstance(value, list | tuple):
        is_dropped = not keeps_large and 8 * len(value) > _LARGE_BYTES
        return None if is_dropped else [_plain(item, keeps_large, depth + 1) for item in value]
    if not (is_tensor(value) or hasattr(value, "__array__")):
        return None
    array = as_array(value)
    if array.dtype.kind not in "biuf" or (array.nbytes > _LARGE_BYTES and not keeps_large):
        return None
    return array.item() if array.ndim == 0 else array.copy()


def warn_of_late_mask(layout: Layout, info: Info) -> None:
    is_wanted = layout.encoding.use_action_masks and layout.actions.logits
    if MASK_KEY in info and is_wanted and not layout.masked:
        warn(f"a step's info has an {MASK_KEY}, but reset's has none, so it is ignored. Give both.")


def merger(success_rule: str) -> Callable[[Info, Info], None]:
    """Return a function of (episode's info, step's info) that adds the second to the first."""
    return _merge_keeping_success if success_rule == "any" else dict.update


def note_step_infos(extras: Fields, row: int, seen: Info, info: Info) -> None:
    """Write a step's numbers into a row of `extras`, and add them to the episode's info."""
    for key, values in extras.items():
        if info.get(key) is None:
            values[row] = 0
        else:
            values[row] = number = as_number(info[key], f"info[{key!r}]")
            seen[SUM + key] = seen.get(SUM + key, 0) + number


def _merge_keeping_success(seen: Info, info: Info) -> None:
    reached = {key: True for key in SUCCESS_KEYS if seen.get(key) is True}
    seen.update(info)
    for key in SUCCESS_KEYS:
        if seen.get(key) is not None and is_success(as_array(seen[key])):
            seen[key] = True
    seen.update(reached)
