"""What Hydra knows of the current job, if there is one."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from briskrl.cores import allowed_cores
from briskrl.credentials import hide
from briskrl.errors import UserError, notify
from briskrl.storage.folder import checkpoints_in, claim_new, record_refusal


def job_of(cfg: object) -> HydraConf | None:
    """Return Hydra's record of how a config was composed: its own, or else the running job's."""
    own = cfg.get("hydra") if isinstance(cfg, DictConfig) else None
    if isinstance(own, DictConfig) and OmegaConf.get_type(own) is HydraConf:
        return cast(HydraConf, own)
    return running_job()


def running_job() -> HydraConf | None:
    return HydraConfig.get() if HydraConfig.initialized() else None


def _sweep_job() -> HydraConf | None:
    is_sweep = HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN
    return HydraConfig.get() if is_sweep else None


def _bare(overrides: str) -> str:
    return overrides.replace("+", "").replace("'", "")


def _varied(job: HydraConf) -> str:
    """Name the job by the overrides that vary. The command line has told Hydra which do not."""
    name = str(job.job.override_dirname)
    if not job.job.config.override_dirname.exclude_keys and (swept := _swept(job)):
        lines = [each for each in job.overrides.task if each.partition("=")[0].lstrip("+") in swept]
        name = ",".join(sorted(lines))
    return _bare(name)


def _is_log_dir(key: str) -> bool:
    return key.lstrip("+").rpartition(".")[2] == "log_dir"


def _swept(job: HydraConf) -> dict[str, Override]:
    """Return what the sweep varies, by key. Only `multirun.yaml` records the command line's."""
    record = Path(job.runtime.cwd, job.sweep.dir, "multirun.yaml")
    if not record.exists():
        return {}
    hydra = yaml.load(record.read_text(), yaml.BaseLoader)["hydra"]
    params = hydra["sweeper"].get("params")
    lines = [f"{key}={params[key]}" for key in params] if isinstance(params, dict) else []
    parsed = OverridesParser.create().parse_overrides(lines + hydra["overrides"]["task"])
    return {each.key_or_group: each for each in parsed if each.is_sweep_override()}


def swept_algorithms() -> list[str]:
    swept = _swept(job) if (job := _sweep_job()) else {}
    overrides = [each for key, each in swept.items() if key.rpartition(".")[2] == "algorithm"]
    choices = [each for each in overrides if each.is_choice_sweep()]
    return [str(name) for each in choices for name in each.sweep_iterator()]


def sweep_labels() -> tuple[str | None, str | None]:
    """Return the sweep's name and this job's; outside a sweep, None for both."""
    if not (job := _sweep_job()):
        return None, None
    return "/".join(Path(job.sweep.dir).absolute().parts[-2:]), _varied(job)


def is_joblib_job() -> bool:
    job: Any = _sweep_job()
    return bool(job) and str(job.launcher.get("_target_")).endswith("JoblibLauncher")


def jobs_on_this_machine() -> int:
    """Return how many of a sweep's jobs may run here at once."""
    launcher: Any = job.launcher if (job := _sweep_job()) else {}
    kind = str(launcher.get("_target_")).rpartition(".")[2]
    if kind == "JoblibLauncher" and launcher.n_jobs > 0:
        return int(launcher.n_jobs)
    return len(allowed_cores()) if kind in ("JoblibLauncher", "LocalLauncher") else 1


def refuse_if_searching(metric: str) -> None:
    """Fail a job that has no value for a sweeper that searches."""
    if (job := _sweep_job()) and not job.sweeper._target_.endswith("BasicSweeper"):
        message = f"The sweeper needs best_metric={metric}, which the run never reported."
        notify(message)
        raise UserError(message)


def overrides() -> list[str]:
    return list(map(hide, HydraConfig.get().overrides.task)) if HydraConfig.initialized() else []


@contextmanager
def recording_refusal(log_dir: object) -> Iterator[None]:
    """In a sweep, leave in the job's folder why its settings were refused."""
    try:
        yield
    except UserError as error:
        given = Path(str(log_dir)).expanduser() if log_dir else None
        if _sweep_job() and (folder := job_folder(given)):
            record_refusal(folder, hide(str(error)))
        raise


def job_folder(log_dir: Path | None) -> Path | None:
    """Return this job's own folder in a sweep; outside one, `log_dir`."""
    if not (job := _sweep_job()):
        return log_dir
    if log_dir is None:
        return Path(job.runtime.output_dir)
    overrides = _varied(job)
    for line in job.overrides.task:
        if _is_log_dir(line.partition("=")[0]):
            swept = _swept(job)
            is_swept = any(map(_is_log_dir, swept))
            # A sweep of the first release may be continued, whose jobs had no folders inside.
            if is_swept and (len(swept) == 1 or checkpoints_in(log_dir)):
                return log_dir
            overrides = f",{overrides},".replace(f",{_bare(line)},", ",").strip(",")
    name = re.sub(r"[^\w=,.\-]", "_", overrides)
    if name != overrides or len(name) > 120:  # two jobs must never come to one name
        name = f"{name[:100]}-{hashlib.sha256(overrides.encode()).hexdigest()[:8]}"
    return log_dir / (name or "job")


def new_folder() -> Path:
    """Claim Hydra's output folder, or outside Hydra one named as Hydra would."""
    if HydraConfig.initialized():
        return claim_new(Path(HydraConfig.get().runtime.output_dir))
    return claim_new(Path(f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S}").absolute())
