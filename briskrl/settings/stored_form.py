"""A setting as files hold it: plain data, with no secret and no Python object."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from briskrl.credentials import NOT_STORED, Secret, escape, hide, in_environment, looks_secret
from briskrl.errors import UserError

_PLACEHOLDER = r"<[\w.<>]+ object>|<partial .*>|[\w.]+:[\w.]*<(lambda|locals)>[\w.<>]*"


def plain(value: Any) -> Any:
    """Return a setting as YAML can hold it. A class or function becomes its import path."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Secret):
        return value.source
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "func") and hasattr(value, "keywords"):  # a functools.partial
        return f"<partial {plain(value.func)} {plain(value.args)} {plain(value.keywords)}>"
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    return f"<{type(value).__module__}.{type(value).__qualname__} object>"


def holds_placeholder(value: object) -> bool:
    """Whether it has the text that `plain` leaves of an object with no import path."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(holds_placeholder, value))
    return isinstance(value, str) and bool(re.fullmatch(_PLACEHOLDER, value))


def refuse_placeholders(key: str, value: object, inner: str = "") -> None:
    if isinstance(value, Mapping):
        for name, item in value.items():
            refuse_placeholders(key, item, f"{inner}.{name}")
    elif isinstance(value, list | tuple):
        for item in value:
            refuse_placeholders(key, item, inner)
    elif isinstance(value, str) and value == NOT_STORED:
        raise UserError(f"{key}{inner} held a secret, which is never stored. Give it again.")
    elif isinstance(value, str) and holds_placeholder(value):
        if "spellings:_share" in value:  # the user gave the function as the key itself
            key, value = key.removeprefix("schedule_"), "a function"
        without = " To go on without them, give callbacks=[]." if key == "callbacks" else ""
        raise UserError(
            f"{key} holds {value}, which stands for a Python object that a file cannot hold. Pass"
            f" {key} again from Python, or name something that can be imported.{without}"
        )


def stored(value: object) -> Any:
    """Return a setting as files hold it, in OmegaConf's syntax. `interpolate` reads it back.

    A secret becomes the interpolation that gives it, or without one a placeholder.
    """
    secrets = in_environment()

    def convert(item: object, key: object = None) -> object:
        if isinstance(item, Secret):
            return item.source
        if isinstance(item, Mapping):
            return {plain(name): convert(inner, name) for name, inner in item.items()}
        if isinstance(item, list | tuple):
            return [convert(inner) for inner in item]
        item = escape(plain(item))
        if not isinstance(item, str):
            return item
        hidden = hide(item, secrets)
        if hidden == item and looks_secret(key, item):
            return Secret.of(item, NOT_STORED).source
        return hidden

    return convert(value)
