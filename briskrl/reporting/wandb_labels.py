"""What a wandb run is called: by the config, else by wandb's variables, else by its folder."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from briskrl.errors import UserError
from briskrl.settings import hydra_job

_LONGEST_TAG, _LONGEST_PROJECT = 64, 128


def check_wandb_labels(config: Mapping[str, Any]) -> None:
    """Refuse the labels with which wandb would not start."""
    if not config["use_wandb"]:
        return
    for tag in _tags(config):
        if not 1 <= len(tag) <= _LONGEST_TAG:
            raise UserError(
                f"A wandb tag has 1 to {_LONGEST_TAG} characters, but {tag!r} has {len(tag)}."
                " Change it in wandb.tags or WANDB_TAGS."
            )
    if len(project := _project(config)) > _LONGEST_PROJECT:
        raise UserError(
            f"A wandb project has at most {_LONGEST_PROJECT} characters, but {project!r} has"
            f" {len(project)}. Change wandb.project or WANDB_PROJECT."
        )


def labels(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return them as arguments of `wandb.init`, which reads the other variables itself."""
    sweep, job = hydra_job.sweep_labels()
    return {
        "project": _project(config),
        "entity": config["wandb_entity"],
        "name": config["name"] or os.environ.get("WANDB_NAME") or job or folder.name,
        "group": config["group"] or os.environ.get("WANDB_RUN_GROUP") or sweep,
        "tags": _tags(config),
    }


def _project(config: Mapping[str, Any]) -> str:
    project = config["wandb_project"] or os.environ.get("WANDB_PROJECT") or "briskrl"
    return re.sub(r"[/\\#?%:]", "-", project)


def _tags(config: Mapping[str, Any]) -> list[str]:
    tags = [str(tag) for tag in config["wandb_tags"]]
    if "WANDB_TAGS" in os.environ:
        tags += os.environ["WANDB_TAGS"].split(",")
    return list(dict.fromkeys(tags))
