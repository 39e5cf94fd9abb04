"""What Hydra knows of the current job, if there is one."""

import hashlib
import re
from datetime import datetime
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from briskrl.runs.folder import claim_new


def typed_keys() -> list[str] | None:
    """Return the keys that the command line names, or None outside Hydra."""
    if not HydraConfig.initialized():
        return None
    job = HydraConfig.get()
    keys = [override.partition("=")[0].lstrip("+") for override in job.overrides.task]
    groups = job.runtime.choices
    return [
        f"{key}.kind" if key in groups else key for key in keys
    ]  # a choice sets its section's kind


def job_folder(log_dir: Path | None) -> Path | None:
    """Return this job's own folder in a sweep; outside one, `log_dir`."""
    if not HydraConfig.initialized() or (job := HydraConfig.get()).mode != RunMode.MULTIRUN:
        return log_dir
    if log_dir is None:
        return Path(job.runtime.output_dir)
    overrides = job.job.override_dirname.replace("+", "").replace("'", "")
    if "log_dir=" in overrides:  # it is swept, so each job has its own already
        return log_dir
    name = re.sub(r"[^\w=,.\-]", "_", overrides)
    if name != overrides or len(name) > 120:  # two jobs must never come to one name
        name = f"{name[:100]}-{hashlib.sha256(overrides.encode()).hexdigest()[:8]}"
    return log_dir / (name or "job")


def new_folder() -> Path:
    """Claim Hydra's output folder, or outside Hydra one named as Hydra would."""
    if HydraConfig.initialized():
        return claim_new(Path(HydraConfig.get().runtime.output_dir))
    return claim_new(Path(f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S}").absolute())
