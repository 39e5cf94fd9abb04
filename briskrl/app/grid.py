"""Find a grid's job by its settings, so that a grid that has grown trains only what is new."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

from briskrl.app.routing import Router
from briskrl.app.schema import DEFAULTS, OPTIONS
from briskrl.errors import UserError
from briskrl.migrations import later_in_presets, migrate_settings
from briskrl.settings import hydra_job
from briskrl.settings.inherit import changes_between
from briskrl.settings.layers import flatten, leaves
from briskrl.settings.yaml_files import read_written
from briskrl.state import State
from briskrl.storage.files import write_atomically, writing
from briskrl.storage.folder import (
    CONFIG,
    JOB,
    checkpoints_in,
    has_trained,
    holds_run,
    read_job,
    read_provenance,
    read_summary,
)

_TRAINER = "trainer"


@dataclass(frozen=True)
class Record:
    """`job.json`.

    Attributes:
        settings: flat and stored, with the trainer's name.
        given: the keys that the user has set. The others may change with a release, or in `conf/`.
        varied: as `hydra_job.varied`.
    """

    settings: State
    given: list[str]
    varied: dict[str, str]

    def dump(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode() + b"\n"


def find_job(router: Router, if_new: Path) -> Path:
    """Return the folder of the run with these settings, or else claim one beside the others."""
    settings = {**router.stored_settings(), _TRAINER: router.owner.__name__}
    given = sorted({_TRAINER, *router.given} & settings.keys())
    job = Record(json.loads(json.dumps(settings)), given, hydra_job.varied())
    for folder in itertools.chain([if_new], if_new.parent.glob("*/")):
        found = _record_in(folder) or _infer_record(folder, job, is_own=folder == if_new)
        if found and not _differences(found, job, router):
            write_atomically(folder / JOB, _updated(found, job).dump())
            return folder
    return next(folder for folder in _names(if_new, job, router) if _claim(folder, job))


def _record_in(folder: Path) -> Record | None:
    with suppress(OSError, TypeError):
        return _read_record(folder, (folder / JOB).stat().st_mtime_ns)
    return None


@lru_cache(maxsize=16_384)  # each new job looks at all the others
def _read_record(folder: Path, version: int) -> Record:
    return Record(**read_job(folder))


def _infer_record(folder: Path, job: Record, is_own: bool) -> Record | None:
    """Describe a run that was made alone, or by an earlier release's grid."""
    if not (folder / CONFIG).exists():
        return None
    try:
        written = flatten(read_written(folder / CONFIG), OPTIONS)
    except UserError:
        return None
    settings, record = migrate_settings(written, read_provenance(folder))
    if settings.get("mode", "train") != "train":
        return None
    trainer = {_TRAINER: record["trainer"] or job.settings[_TRAINER]}
    later = later_in_presets(record, settings, job.settings)
    silent = {*record["unused"], *later} & job.settings.keys()
    settings = DEFAULTS | record["defaults"] | settings | {k: job.settings[k] for k in silent}
    # What its user had set is not known: under the job's own name, it is taken to be the same keys.
    given = [] if is_own else sorted(written.keys() & job.settings.keys())
    return Record(json.loads(json.dumps(settings | trainer)), given, {})


def _differences(found: Record, job: Record, router: Router) -> list[str]:
    """Return the keys that tell two jobs apart. A free key does so only where a grid varies it."""
    if texts := [
        key
        for key in found.varied.keys() & job.varied.keys()
        if found.varied[key] != job.varied[key] and key.replace(".", "_") not in job.settings
    ]:
        return texts
    varied = {key.replace(".", "_") for key in (*found.varied, *job.varied)}
    keys = {key for key in (*found.given, *job.given) if not router.schema.is_free(key)} | varied
    differing = [key for key in sorted(keys) if found.settings.get(key) != job.settings.get(key)]
    before, after = (
        {router.schema.name_of(key): each.settings.get(key) for key in differing}
        for each in (found, job)
    )
    return list(changes_between(before, after, router.config["resume_ignore"]))


def _updated(found: Record, job: Record) -> Record:
    settings = found.settings | {key: job.settings[key] for key in job.given}
    return Record(settings, sorted({*found.given, *job.given}), found.varied | job.varied)


def _names(if_new: Path, job: Record, router: Router) -> Iterator[Path]:
    """If another job has the name, add the settings in which the two differ."""
    yield if_new
    other = _record_in(if_new) or _infer_record(if_new, job, is_own=False)
    differing = _differences(other, job, router) if other else []
    own = leaves({router.schema.name_of(key): job.settings[key] for key in job.given})
    telling = [key for key in differing if key in own] or differing
    values = {key: own.get(key, "default") for key in telling}
    values = {key: values[key] for key in ("algorithm", "env") if key in values} or values
    name = hydra_job.folder_name(dict(sorted((values | job.varied).items())))
    yield if_new.with_name(name)
    yield from (if_new.with_name(f"{name}-{number}") for number in itertools.count(2))


def _claim(folder: Path, job: Record) -> bool:
    """Take a folder that is empty, or whose job failed before it had trained."""
    has_failed = read_summary(folder).get("status") == "failed"
    if has_failed and not (checkpoints_in(folder) or has_trained(folder)):
        write_atomically(folder / JOB, job.dump())
        return True
    if holds_run(folder):
        return False
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), (folder / JOB).open("xb") as file:
            file.write(job.dump())
            return True
    return False
