"""Read and write YAML config files."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf._utils import get_omega_conf_dumper, get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from briskrl.errors import UserError
from briskrl.settings.limits import check_yaml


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


def dump_yaml(settings: dict[str, Any]) -> str:
    """Write settings that `stored` has returned, so that they read back the same."""
    # This is OmegaConf.to_yaml, without the config that it spends most of its time building.
    dumper = get_omega_conf_dumper()
    return yaml.dump(settings, Dumper=dumper, allow_unicode=True, sort_keys=False)
