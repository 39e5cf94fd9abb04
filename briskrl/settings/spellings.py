"""Other ways to give a setting. Each is turned into the schema's own, within its layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from briskrl.envs.given import GivenEnv, is_env_object
from briskrl.errors import UserError

Flat = dict[str, Any]
RENAMED = {"num_processes": "num_envs", "train_steps": "rollout_steps"}
SWITCHES = {"cuda": "device", "synchronous": "num_workers"}


def respell(layer: Flat) -> Flat:
    layer = dict(layer)
    for other, key in (RENAMED | SWITCHES).items():
        if (value := layer.pop(other, None)) is None:
            continue
        if other in SWITCHES and not isinstance(value, bool):
            raise UserError(f"{other}={value!r} must be true or false.")
        if other == "cuda":
            value = "cuda" if value and torch.cuda.is_available() else "cpu"
        elif other == "synchronous":
            value = 0 if value else layer.get(key, "auto")
        if layer.setdefault(key, value) != value:
            raise UserError(f"{other} is another spelling of {key}, and they disagree. Give one.")
    for key in ("learning_rate", "clip_param", "entropy_coef"):
        if callable(layer.get(key)):
            layer |= _as_schedule(key, layer)
    if is_env_object(layer.get("env")):
        env = layer["env"] = GivenEnv(layer["env"])
        layer.setdefault("num_envs", env.num_envs)
        if layer.get("num_workers", "auto") == "auto":
            layer["num_workers"] = 0
    return layer


def _as_schedule(key: str, layer: Flat) -> Flat:
    """Split a function of the share of the run that is left into its peak, and a factor on it."""
    function = layer[key]
    if layer.get(f"schedule_{key}", "constant") not in ("constant", "auto"):
        raise UserError(f"{key} is a function, which is its schedule. Leave schedule.{key} out.")
    try:
        peak = max(float(function(left / 100)) for left in range(1, 101))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{key} must turn the share of the run that is left into a number: {error}"
        ) from error
    return {key: peak, f"schedule_{key}": partial(_share, function, peak or 1)}


def _share(function: Callable[[float], float], peak: float, left: float) -> float:
    return function(left) / peak
