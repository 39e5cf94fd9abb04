"""Compose and launch a search's runs, through Hydra."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobStatus
from hydra.plugins.sweeper import Sweeper
from omegaconf import OmegaConf

from briskrl.app.configuration import configure
from briskrl.app.routing import Router
from briskrl.errors import UserError, quietly
from briskrl.settings.composition import from_config
from briskrl.settings.hydra_job import jobs_at_once, kind_of
from briskrl.settings.joblib_jobs import waiting_for_jobs
from briskrl.storage.files import writing
from briskrl.studies.results import Result

_AT_ONCE_ON_A_CLUSTER = 8


class Jobs:
    """Runs with the user's fixed overrides, and some more."""

    def __init__(self, trainer: type, sweeper: Sweeper, fixed: list[str]) -> None:
        self._trainer, self._fixed, self._launched = trainer, fixed, 0
        self._sweeper: Any = sweeper
        config: Any = sweeper.config
        self.sweep_folder, self._kind = Path(config.hydra.sweep.dir), kind_of(config.hydra.launcher)
        self.at_once = jobs_at_once(config.hydra.launcher, _AT_ONCE_ON_A_CLUSTER)
        # As Hydra's own sweepers do. Jobs read what is swept there.
        with writing(self.sweep_folder):
            self.sweep_folder.mkdir(parents=True, exist_ok=True)
            OmegaConf.save(config, self.sweep_folder / "multirun.yaml")

    def configure(self, overrides: Sequence[str] = ()) -> Router:
        """Return the settings that such a job would have."""
        loader, hydra = self._sweeper.hydra_context.config_loader, HydraConfig.instance()
        config = loader.load_sweep_config(self._sweeper.config, [*self._fixed, *overrides])
        before = hydra.cfg
        try:
            hydra.set_config(config)
            with quietly():
                return configure(self._trainer, from_config(config))
        finally:
            hydra.cfg = before

    def run(self, jobs: Mapping[Path, Sequence[str]]) -> None:
        """Return once each has ended in its folder, well or not. Raise if one could not start."""
        # The local executor starts all that it is given at once.
        size = self.at_once if self._kind == "LocalLauncher" else max(1, len(jobs))
        for start in range(0, len(jobs), size):
            folders = list(jobs)[start : start + size]
            batch = [[*self._fixed, *jobs[folder]] for folder in folders]
            with waiting_for_jobs() if self._kind == "JoblibLauncher" else nullcontext():
                returns = self._sweeper.launcher.launch(batch, initial_job_idx=self._launched)
            self._launched += len(batch)
            for folder, returned in zip(folders, returns, strict=True):
                result = Result.read(folder)
                if returned.status is JobStatus.FAILED and result.status != "failed":
                    _ = returned.return_value  # which raises the job's error
                if not result.has_ended:
                    raise UserError(f"{result.describe()}. Repeat the command to continue it.")
