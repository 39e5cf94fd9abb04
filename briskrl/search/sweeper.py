"""Offer the search to Hydra. Every run imports this module, so it imports little."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.utils import get_class

from briskrl.settings.hydra_job import SEARCH


@dataclass
class SearchSettings:
    """The keys of `hydra.sweeper`."""

    _target_: str = SEARCH
    n_trials: int = 20
    params: dict[str, Any] = field(default_factory=dict)  # ranges, as on the command line
    seeds: Any = 1  # how many fresh ones each trial has, or a list that all trials share
    confirm_seeds: Any = 5  # how many the leading trials are confirmed on, or a list
    prune: bool = False
    n_jobs: int | None = None  # trials at once. null is what the launcher runs at once
    storage: str | None = None  # an Optuna database that gets a copy of the trials
    study_name: str | None = None  # in it. null is the folder's name
    pause_below: float | None = None  # not for users: the search gives it to each job


def offer_search(trainer: type) -> None:
    """Tell Hydra of `hydra/sweeper=briskrl`, for this trainer."""
    # Not in site-packages/hydra_plugins, from where every other Hydra app would import it.
    if (folder := str(Path(__file__).with_name("plugin"))) not in sys.path:
        sys.path.append(folder)
    plugins = Plugins.instance()  # first, since its scan runs each plugin's module again
    sweeper = get_class(SEARCH)
    sweeper.trainer = trainer  # type: ignore[attr-defined]
    plugins.register(sweeper)
    ConfigStore.instance().store("briskrl", SearchSettings, "hydra/sweeper")
