"""Read and write YAML config files."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from omegaconf import OmegaConf
from omegaconf._utils import get_omega_conf_dumper, get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from briskrl.credentials import NOT_STORED, Secret, escape, hide, in_environment, looks_secret
from briskrl.errors import UserError
from briskrl.settings.limits import check_yaml

_PLACEHOLDER = r"<[\w.<>]+ object>|<partial .*>|[\w.]+:[\w.]*<(lambda|locals)>[\w.<>]*"


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        check_yaml(text, str(path))
        # Through OmegaConf, to which 3e-4 is a number, and a key given twice is an error.
        settings = OmegaConf.to_container(OmegaConf.create(text))
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, AssertionError) as error:
        problem = (
            str(error).replace('in "<unicode string>", ', "at ").replace('in "<file>", ', "at ")
        )
        raise UserError(
            f"{path} is not a YAML file of `key: value` lines.\n{problem}".strip()
        ) from None
    if not isinstance(settings, dict) or any(re.search(r"[=:\s]", str(key)) for key in settings):
        raise UserError(f"{path} must hold lines of `key: value`, with a space after the colon.")
    return {str(key): value for key, value in settings.items()}


class _FastLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    yaml_implicit_resolvers = get_yaml_loader().yaml_implicit_resolvers


def read_written(path: Path) -> dict[str, Any]:
    """Read a file that a program has written. It takes a twentieth of the time of `read_yaml`."""
    text = read_text(path)
    with suppress(yaml.YAMLError, ValueError):
        check_yaml(text, str(path))
        if isinstance(settings := yaml.load(text, _FastLoader), dict):
            return {str(key): value for key, value in settings.items()}
    return read_yaml(path)  # which says what is wrong


class _TextLoader(yaml.SafeLoader):
    """Builds mappings and lists, and leaves each number and truth value as text."""


for _kind in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)
_TextLoader.add_multi_constructor("tag:yaml.org,2002:python/", lambda *_: None)  # a pathlib.Path


def read_as_text(path: Path) -> dict[str, Any]:
    """Read a sound file again, with `1.10` and `no` as they were typed."""
    return yaml.load(read_text(path), _TextLoader) or {}


def read_text(path: Path) -> str:
    """Read a file as editors save it: UTF-8, UTF-16 or Windows-1252, with or without a BOM."""
    try:
        return _decode(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not a text file.") from None


def _decode(content: bytes) -> str:
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        text = content.decode("utf-16")
    elif b"\0" in content[:2]:
        text = content.decode("utf-16-be" if content[0] == 0 else "utf-16-le")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252")
    return text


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


def dump_yaml(settings: dict[str, Any]) -> str:
    """Write settings that `stored` has returned, so that they read back the same."""
    # This is OmegaConf.to_yaml, without the config that it spends most of its time building.
    dumper = get_omega_conf_dumper()
    return yaml.dump(settings, Dumper=dumper, allow_unicode=True, sort_keys=False)
