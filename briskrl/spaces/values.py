"""Read the values that environments give, whichever library made them, and lose nothing."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from briskrl.errors import UserError, notify_once

ONE_REWARD = (
    "If its parts are objectives, give their reward_weights, as in reward_weights=[0.5,0.5]. If"
    " each is one agent's, set multi_agent.from_spaces=true."
)
ONE_REWARD_EACH = f"{ONE_REWARD} Both need single environments; otherwise sum it in a wrapper."


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach") and hasattr(value, "cpu")


def as_array(value: Any) -> np.ndarray:
    """Take an array of any library, a tensor on any device, a pandas row, or nested lists."""
    if is_tensor(value):
        value = value.detach().cpu()
        return np.asarray(value.float() if "bfloat16" in str(value.dtype) else value)
    if isinstance(value, list | tuple) and not all(type(item) in (int, float) for item in value):
        value = [as_array(item) for item in value]
    array = np.asarray(value)
    if array.dtype == object and all(isinstance(each, Real | np.bool_) for each in array.flat):
        return array.astype(np.float64)
    return array


def as_number(value: object, what: str) -> float:
    if isinstance(value, (float, int)):
        return float(value)
    try:
        array = as_array(value)
    except ValueError:  # ragged
        array = np.zeros(0)
    if array.size != 1 or array.dtype.kind not in "biuf":
        has_parts = array.size > 1 or isinstance(value, Mapping)
        remedy = f" {ONE_REWARD}" if what == "the reward" and has_parts else ""
        raise UserError(f"{what} is {value!r}, not one number.{remedy}")
    return float(array.item())


def as_flag(value: object, what: str) -> bool:
    if value is None or type(value) is bool:
        return bool(value)
    try:
        number = as_number(value, what)
    except UserError:
        number = math.nan
    if math.isnan(number):
        raise UserError(f"{what} is {value!r}, not true or false.")
    return number != 0


def check_whole(values: np.ndarray, what: str) -> None:
    if values.dtype.kind == "f" and (values != np.rint(values)).any():
        raise UserError(f"{what} is {values.squeeze()}, but its space holds only whole numbers.")


def check_bytes(values: np.ndarray, what: str) -> None:
    """Check an image of another type, whose space says uint8."""
    low, high = values.min(), values.max()
    has_fractions = values.dtype.kind == "f" and (values != np.rint(values)).any()
    if not 0 <= low <= high <= 255 or (has_fractions and high <= 1):
        raise UserError(
            f"{what} holds {values.dtype} from {low:g} to {high:g}, but its space says uint8."
            " Scale it to 0 to 255, or declare its real type."
        )
    if has_fractions:
        notify_once(f"{what} loses its fractions, since its space says uint8.")
