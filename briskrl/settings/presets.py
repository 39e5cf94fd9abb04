"""The files of `conf/`, each by itself. Hydra's public interface gives only their merger."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from briskrl.checkout import HOME
from briskrl.errors import UserError, did_you_mean
from briskrl.settings.layers import merge, nest
from briskrl.settings.limits import DEEPEST, check_yaml
from briskrl.settings.schema_node import SCHEMA
from briskrl.settings.yaml_files import read_as_text, read_text, read_yaml

CONF = HOME / "conf"
PRIMARY = "config"


@dataclass(frozen=True)
class Layer:
    """Nested settings, and what they choose from each group.

    Attributes:
        texts: if it is a file, its settings with each value as it was typed.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    choices: Mapping[str, str | None] = field(default_factory=dict)
    texts: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def split(cls, settings: Mapping[str, Any], texts: Mapping[str, Any] = {}) -> "Layer":
        """Take the choices out of the settings."""
        choices = {
            key: choice
            for key, value in settings.items()
            if isinstance(value, str) and (choice := spell_choice(key, value)) in choices_of(key)
        }
        rest = {key: value for key, value in settings.items() if key not in choices}
        return cls(rest, choices, {key: texts[key] for key in rest.keys() & texts.keys()})

    def unwrapped(self) -> "Layer":
        """Hydra nests a preset under its group if `# @package` is missing, or behind a BOM."""
        for group in ("experiment", "algorithm"):
            if isinstance(inner := self.settings.get(group), dict):
                rest = {key: value for key, value in self.settings.items() if key != group}
                texts = {key: value for key, value in self.texts.items() if key != group}
                return Layer(inner, texts=self.texts.get(group, {})) | Layer(
                    rest, self.choices, texts
                )
        return self

    def __or__(self, upper: "Layer") -> "Layer":
        choices = {**self.choices, **upper.choices}
        return Layer(merge(self.settings, upper.settings), choices, merge(self.texts, upper.texts))


def choices_of(group: str) -> list[str]:
    if not group.isidentifier():
        return []
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def spell_choice(group: str, typed: str) -> str:
    """Return the choice that is `typed` in any case, or `typed` if there is none."""
    alike = [choice for choice in choices_of(group) if choice.lower() == typed.lower()]
    return alike[0] if alike and typed not in alike else typed


def is_import_path(algorithm: str) -> bool:
    return ":" in algorithm or "." in algorithm


def check_choices(settings: Mapping[str, object]) -> None:
    for group, value in settings.items():
        if not isinstance(value, str) or not (choices := choices_of(group)) or "${" in value:
            continue
        if group == "sweep":
            raise UserError("sweep= belongs on the command line, where Hydra launches the jobs.")
        own = ", or a class as module:Class" if group == "algorithm" else ""
        if spell_choice(group, value) not in choices and not (own and is_import_path(value)):
            hint = did_you_mean(value, choices)
            raise UserError(f"{group}={value} must be one of {', '.join(choices)}{own}.{hint}")


def read_preset(name: str, folders: Iterable[Path] = (), depth: int = 0) -> Layer:
    """Read a file, such as `experiment/cartpole`, over those that its `defaults:` list extends.

    Args:
        folders: where it is looked for after `conf/`.
    """
    places = [each / f"{name.removesuffix('.yaml')}.yaml" for each in (CONF, *folders)]
    path = next(filter(Path.is_file, places), places[0])
    if depth > DEEPEST:
        raise UserError(f"{path} extends itself.")
    settings, texts, group = read_yaml(path), read_as_text(path), name.rpartition("/")[0]
    entries = settings.pop("defaults", None) or []
    settings.pop("hydra", None)
    header = re.match(rb"(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)", path.read_bytes())
    package = header[1].decode() if header else group.replace("/", ".")
    if package := package.removeprefix("_global_").lstrip("."):
        settings, texts = nest({package: settings}), nest({package: texts})

    whole = Layer()
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        if entry == "_self_":
            whole |= Layer(settings, texts=texts)
        elif isinstance(entry, dict):
            ((other, choice),) = entry.items()
            if not (other := other.split()[-1].lstrip("/")).startswith("hydra/"):
                whole |= Layer(choices={other: choice})
        elif entry != SCHEMA:
            parent = entry if entry.startswith("/") else f"{group}/{entry}"
            whole |= read_preset(parent.lstrip("/").partition("@")[0], folders, depth + 1)
    return whole


def check_folder(folder: Path, overrides: Iterable[str]) -> None:
    """Before Hydra reads the primary file and those that the overrides choose, apply the limits."""
    choices = [each.lstrip("+").replace("'", "").partition("=") for each in overrides]
    names = [f"{group}/{name}" for group, _, listed in choices for name in listed.split(",")]
    for name in (PRIMARY, *names):
        with suppress(yaml.YAMLError, OSError):  # Hydra says what is wrong with it
            if (path := folder / f"{name}.yaml").is_file():
                check_yaml(read_text(path), str(path))
