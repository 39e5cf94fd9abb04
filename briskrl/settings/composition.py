"""What each way in has composed, in the one form that `Layering` takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from briskrl.settings import hydra_job
from briskrl.settings.groups import with_groups


class Composition(NamedTuple):
    """Nested settings, with or without the defaults."""

    settings: Mapping[str, Any]
    # The dotted keys that the command line names, which win over `config_file`. If None, every key
    # that differs from its default does.
    typed: list[str] | None

    @property
    def log_dir(self) -> object:
        return self.settings.get("log_dir")


def from_config(cfg: DictConfig | Mapping[str, object]) -> Composition:
    composed: Any = OmegaConf.to_container(cfg) if isinstance(cfg, DictConfig) else cfg
    settings = {key: value for key, value in composed.items() if key != "hydra"}
    return Composition(settings, hydra_job.typed_keys())


def from_keywords(settings: Mapping[str, object]) -> Composition:
    return Composition(*with_groups(settings))
