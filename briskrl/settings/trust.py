"""Stored settings are data. What would run code needs the user's word, before any import.

A user's word is `trust_code`, or having given the same value before. Those values are recorded as
digests in the user's own state folder, where no run folder can put one.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import gymnasium
import torch
from platformdirs import user_state_path

from briskrl.errors import UserError
from briskrl.imports import locate
from briskrl.settings.options import Option
from briskrl.settings.resolvers import interpolations
from briskrl.settings.stored_form import holds_placeholder

_SAFE_PACKAGES = ("briskrl.", "torch.nn.", "torch.optim.")
_SAFE_CLASSES = (torch.nn.Module, torch.optim.Optimizer, gymnasium.Env)
_REGISTERED = re.compile(r"(pettingzoo|openspiel|envpool):[\w/-]+(\(.*\))?|gym:[\w/-]+-v\d+")
_DEVICE_OR_DRIVE = re.compile(r"(cpu|cuda|mps|xpu):\d+|[A-Za-z]:[\\/].*")
# `module:name`, `host:port` and `scheme://...`, an IPv4 address, and a Windows share.
_IMPORT_OR_ADDRESS = re.compile(r"\A\S+:\S+\Z|://|\b\d{1,3}(\.\d{1,3}){3}\b|\A\\\\")
_ADDRESS_KEY = re.compile(r"(^|_)(host|hostname|addr|address|url|uri|server|endpoint|entity)s?$")
# These decide which server is believed, and in whose name it is reached.
_TLS_KEYS = ("tls_ca_file", "tls_cert_file", "tls_key_file")


class Risk(NamedTuple):
    """A part of a setting that would import or call code, or reach another machine."""

    path: tuple[object, ...]
    value: object

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def record(self) -> Path:
        """The file whose existence says that the user has given it."""
        names = [each for each in self.path if isinstance(each, str)]  # a list may be reordered
        digest = hashlib.sha256(json.dumps([names, repr(self.value)]).encode()).hexdigest()
        return user_state_path("briskrl") / "trusted" / digest


def risks_in(key: str, value: object, option: Option | None = None) -> Iterator[Risk]:
    """Yield those in a setting that is in its stored form. `option` is the key's, if it has one."""
    is_label = key != "wandb_entity" and option is not None and _is_label(option)
    return _risks((key,), value, bool(option and option.names_code), is_label)


def _is_label(option: Option) -> bool:
    """Whether its type allows only text, numbers or paths, which briskrl never imports."""
    return not re.search("Callable|object|Any", str(option.annotation))


def _risks(
    path: tuple[object, ...], value: object, names_code: bool, is_label: bool
) -> Iterator[Risk]:
    if isinstance(value, Mapping) and "_target_" in value:
        arguments = {key: item for key, item in value.items() if key != "_target_"}
        if not _is_safe_class(value["_target_"]) or any(_risks(path, arguments, True, False)):
            yield Risk(path, value)  # with its arguments, which decide what the call does
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _risks((*path, key), item, names_code, is_label)
    elif isinstance(value, str) and _is_risky_text(path, value, names_code, is_label):
        yield Risk(path, value)


def _is_risky_text(path: tuple[object, ...], text: str, names_code: bool, is_label: bool) -> bool:
    if any(interpolations(text)):
        return True
    if path[-1] in _TLS_KEYS:
        return True
    if is_label or holds_placeholder(text) or _is_safe_class(text):
        return False
    name = next(each for each in reversed(path) if isinstance(each, str))
    if name == "env":
        return ":" in text and not _REGISTERED.fullmatch(text)
    if names_code:
        return "." in text or ":" in text
    if text and _ADDRESS_KEY.search(name.lower()):
        return True
    if "opponent" in str(path[0]):  # a function, unless it is a folder
        return ":" in text and not Path(text).exists()
    return bool(_IMPORT_OR_ADDRESS.search(text)) and not _DEVICE_OR_DRIVE.fullmatch(text)


def _is_safe_class(path: object) -> bool:
    """The path's beginning alone would not do: a module's attributes lead to any other module."""
    if not (isinstance(path, str) and re.sub(":", ".", path).startswith(_SAFE_PACKAGES)):
        return False
    try:
        found = locate(path)
    except (UserError, ImportError):
        return False
    is_class = isinstance(found, type) and issubclass(found, _SAFE_CLASSES)
    return is_class and found.__module__.startswith(_SAFE_PACKAGES)


def remember(risks: Iterable[Risk]) -> None:
    """Record that the user has given these. If that fails, they will have to be given again."""
    for risk in risks:
        with suppress(OSError):
            risk.record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            risk.record.touch()


def require_trust(risks: list[Risk], source: object) -> None:
    """Raise unless the user has given each of these before."""
    if unknown := [risk for risk in risks if not risk.record.exists()]:
        lines = [f"  {risk.name}: {risk.value!r}" for risk in unknown]
        raise UserError(
            "\n".join(
                [
                    f"{source} would run code, or reach an address, that you have not given:",
                    *lines,
                    "None of it has run. Give these settings yourself; or if you trust the run's"
                    " author, add trust_code=true.",
                ]
            )
        )
