"""The groups under `conf/`, for callers that do not come through Hydra's command line."""

from typing import Any

from briskrl.errors import UserError, did_you_mean
from briskrl.imports import ROOT
from briskrl.settings.yaml_files import read_yaml

CONF = ROOT / "conf"


def choices_of(group: str) -> list[str]:
    return (
        sorted(path.stem for path in (CONF / group).glob("*.yaml")) if group.isidentifier() else []
    )


def is_choice(key: str, value: Any) -> bool:
    return isinstance(value, str) and bool(choices_of(key))


def read_choice(group: str, choice: str) -> dict[str, Any]:
    """Return a choice's settings. Each such file is in Hydra's global package."""
    choices = choices_of(group)
    if choice.lower() not in choices:
        hint = did_you_mean(choice, choices)
        raise UserError(f"{group}={choice} must be one of {', '.join(choices)}.{hint}")
    return read_yaml(CONF / group / f"{choice.lower()}.yaml")
