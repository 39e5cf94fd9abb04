"""The groups under `conf/`, and the settings that choose from them."""

from collections.abc import Mapping
from typing import Any

from briskrl.errors import UserError, did_you_mean
from briskrl.settings.conf_files import CONF
from briskrl.settings.yaml_files import read_yaml


def choices_of(group: str) -> list[str]:
    if not group.isidentifier():
        return []
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def spell_choice(group: str, typed: str) -> str:
    """Return the choice that is `typed` in any case, or `typed` if there is none."""
    choices = choices_of(group)
    if typed in choices:
        return typed
    return next((choice for choice in choices if choice.lower() == typed.lower()), typed)


def choices_in(settings: Mapping[str, object]) -> dict[str, str]:
    """Return the settings that name a choice of a group."""
    return {
        key: choice
        for key, value in settings.items()
        if isinstance(value, str) and (choice := spell_choice(key, value)) in choices_of(key)
    }


def check_choices(settings: Mapping[str, object]) -> None:
    for key, value in settings.items():
        if not isinstance(value, str) or not (choices := choices_of(key)):
            continue
        if key == "sweep":
            raise UserError("sweep= belongs on the command line, where Hydra launches the jobs.")
        if spell_choice(key, value) not in choices:
            hint = did_you_mean(value, choices)
            raise UserError(f"{key}={value} must be one of {', '.join(choices)}.{hint}")


def read_choice(group: str, choice: str) -> dict[str, Any]:
    """Return the lines of a choice's own file."""
    return read_yaml(CONF / group / f"{choice}.yaml")
