"""The three ways in: the command line, a config that Hydra has composed, and keyword arguments."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial

from omegaconf import DictConfig

from briskrl.app.configuration import configure
from briskrl.app.help import help_text
from briskrl.app.schema import OPTIONS, Schema
from briskrl.errors import quietly
from briskrl.settings import command_line, hydra_job
from briskrl.settings.composition import from_config, from_keywords
from briskrl.settings.layers import nest_by_name
from briskrl.settings.resume_command import as_hydra_job
from briskrl.settings.stored_form import stored
from briskrl.settings.yaml_files import dump_yaml
from briskrl.storage.folder import Summary


def launch(owner: type, main: Callable[[DictConfig], object]) -> None:
    command_line.launch(
        main, OPTIONS, Schema(owner).added, partial(help_text, owner), partial(_show, owner)
    )


def _show(owner: type, cfg: DictConfig) -> None:
    router = configure(owner, from_config(cfg))
    applying = {key: value for key, value in router.config.items() if router.schema.applies(key)}
    print(dump_yaml(nest_by_name(stored(applying), router.schema.options)), end="")


def run_config(owner: type, cfg: DictConfig | Mapping[str, object]) -> float | None:
    composition = from_config(cfg)
    with quietly() if hydra_job.is_later_trial() else nullcontext():  # it would say the same again
        with hydra_job.recording_refusal(composition.log_dir):
            router = configure(owner, composition)
        with as_hydra_job(cfg):
            summary: dict[str, float] = router.call("run")
    name = router.config["best_metric"]
    if name.lstrip("-") not in summary:
        hydra_job.refuse_if_searching(name)
        return None
    if "broken_limits" in summary:  # or a sweeper would favour the runs that break them
        return -math.inf
    return -summary[name[1:]] if name.startswith("-") else summary[name]


def run_keywords(owner: type, settings: Mapping[str, object]) -> Summary:
    summary: Summary = configure(owner, from_keywords(settings)).call("run")
    return summary
