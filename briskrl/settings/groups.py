"""The groups under `conf/`, for callers that do not come through Hydra's command line."""

from collections.abc import Mapping
from typing import Any

from briskrl.checkout import HOME
from briskrl.errors import UserError, did_you_mean
from briskrl.settings.layers import merge, nest
from briskrl.settings.yaml_files import read_yaml

CONF = HOME / "conf"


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


def with_groups(settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Compose Python's keyword arguments as Hydra would. Return the result and the keys given."""
    given = {key: value for key, value in settings.items() if not is_choice(key, value)}
    if "sweep" in settings and "sweep" not in given:
        raise UserError("sweep= belongs on the command line, where Hydra launches the jobs.")
    composed: dict[str, Any] = {}
    for group in ("experiment", "algorithm", "curriculum"):  # as in conf/config.yaml
        if group in settings and group not in given:
            composed = merge(composed, read_choice(group, settings[group]))
    typed = [key if key in given else f"{key}.kind" for key in settings]
    return merge(composed, nest(given)), typed
