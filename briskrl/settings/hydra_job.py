"""What Hydra knows of the current job, if there is one."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, cast

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from briskrl.cores import allowed_cores
from briskrl.credentials import hide
from briskrl.errors import UserError, notify
from briskrl.settings.yaml_files import read_written
from briskrl.storage.folder import checkpoints_in, claim_new, record_refusal

SEARCH = "hydra_plugins.briskrl_search.Search"
_LONGEST_NAME, _LONGEST_VALUE, _UNSAFE = 64, 24, r"[^\w=,.\-]"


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


def is_trial() -> bool:
    """Whether this is a job of `sweep=optuna`."""
    job: Any = _sweep_job()
    return bool(job) and job.sweeper._target_ == SEARCH


def is_later_trial() -> bool:
    return is_trial() and bool(HydraConfig.get().job.get("num"))  # type: ignore[attr-defined]


def is_grid_job() -> bool:
    return _sweep_job() is not None and not is_trial()


def pause_below() -> float | None:
    """Return the score that this trial needs halfway to go on, negated if lower is better."""
    job: Any = _sweep_job()
    return job.sweeper.pause_below if is_trial() else None


def varied() -> dict[str, str]:
    """Return this job's values of what the sweep varies, as text, by key."""
    if not (job := _sweep_job()):
        return {}
    lines = (each.replace("'", "").partition("=") for each in sorted(job.overrides.task))
    given = {key.lstrip("+"): value for key, _, value in lines}
    # The command line has told Hydra which keys do not vary.
    fixed = job.job.config.override_dirname.exclude_keys
    keys = given.keys() - set(fixed) if fixed else _swept(job) or given
    return {key: given[key] for key in sorted(given) if key in keys and not _is_log_dir(key)}


def folder_name(values: Mapping[str, object]) -> str:
    """Return a short name that needs no quotes in a shell. Other values give another name."""
    whole = ",".join(f"{key}={value}" for key, value in values.items())
    if len(whole) <= _LONGEST_NAME and not re.search(_UNSAFE, whole):
        return whole or "job"
    words = [
        f"{key.rpartition('.')[2]}={re.split('[:/]', str(value))[-1][:_LONGEST_VALUE]}"
        for key, value in values.items()
    ]
    name = re.sub(_UNSAFE, "_", ",".join(words))[: _LONGEST_NAME - 7]
    return f"{name}-{hashlib.sha256(whole.encode(errors='replace')).hexdigest()[:6]}"


def _is_log_dir(key: str) -> bool:
    return key.lstrip("+").rpartition(".")[2] == "log_dir"


def _swept(job: HydraConf) -> dict[str, Override]:
    """Return what the sweep varies, by key. Only `multirun.yaml` records the command line's."""
    record = Path(job.runtime.cwd, job.sweep.dir, "multirun.yaml")
    if not record.exists():
        return {}
    hydra = read_written(record)["hydra"]
    params = hydra["sweeper"].get("params")
    lines = [f"{key}={x}" for key, x in params.items() if x] if isinstance(params, dict) else []
    parsed = OverridesParser.create().parse_overrides(lines + hydra["overrides"]["task"])
    return {each.key_or_group: each for each in parsed if each.is_sweep_override()}


def swept_algorithms() -> list[str]:
    swept = _swept(job) if (job := _sweep_job()) else {}
    overrides = [each for key, each in swept.items() if key.rpartition(".")[2] == "algorithm"]
    choices = [each for each in overrides if each.is_choice_sweep()]
    return [str(name) for each in choices for name in each.sweep_iterator()]


def sweep_labels() -> tuple[str | None, str | None]:
    """Return the sweep's name, and that of a grid's job. Outside a sweep, both are None."""
    if not (job := _sweep_job()):
        return None, None
    name = "" if is_trial() else ",".join(f"{key}={x}" for key, x in varied().items())
    return "/".join(Path(job.sweep.dir).absolute().parts[-2:]), name or None


def kind_of(launcher: DictConfig) -> str:
    return str(launcher.get("_target_")).rpartition(".")[2]


def is_joblib_job() -> bool:
    return (job := _sweep_job()) is not None and kind_of(job.launcher) == "JoblibLauncher"


def jobs_at_once(launcher: DictConfig, on_a_cluster: int) -> int:
    kind = kind_of(launcher)
    if kind == "JoblibLauncher" and launcher.n_jobs > 0:
        return int(launcher.n_jobs)
    if kind in ("JoblibLauncher", "LocalLauncher"):
        return len(allowed_cores())
    return 1 if kind == "BasicLauncher" else on_a_cluster


def jobs_on_this_machine() -> int:
    """Return how many of a sweep's jobs may run here at once."""
    return jobs_at_once(job.launcher, on_a_cluster=1) if (job := _sweep_job()) else 1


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
    """Return the folder that a grid's job is given if it is new; otherwise `log_dir`."""
    if not (job := _sweep_job()) or is_trial():
        return log_dir
    if log_dir is None:
        return Path(job.runtime.output_dir)
    is_given = any(_is_log_dir(line.partition("=")[0]) for line in job.overrides.task)
    swept = _swept(job) if is_given else {}
    # A sweep of the first release may be continued, whose jobs had no folders inside.
    if any(map(_is_log_dir, swept)) and (len(swept) == 1 or checkpoints_in(log_dir)):
        return log_dir
    return log_dir / folder_name(varied())


def has_siblings(log_dir: Path | None) -> bool:
    """Whether `job_folder` lies beside those of a grid's other jobs."""
    job, own = _sweep_job(), job_folder(log_dir)
    return bool(job and own not in (log_dir, Path(job.runtime.cwd, job.sweep.dir)))


def new_folder() -> Path:
    """Claim Hydra's output folder, or outside Hydra one named as Hydra would."""
    if HydraConfig.initialized():
        return claim_new(Path(HydraConfig.get().runtime.output_dir))
    return claim_new(Path(f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S}").absolute())
