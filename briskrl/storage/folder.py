"""A run's folder: who owns it, and which of its checkpoints to use."""

import json
import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from briskrl.errors import UserError, notify
from briskrl.state import State
from briskrl.storage.checkpoints import (
    Checkpoint,
    DamagedCheckpoint,
    digest_of,
    read_checkpoint,
    write_checkpoint,
)
from briskrl.storage.chunks import BUFFER, find_damage
from briskrl.storage.files import unused_name, write_atomically
from briskrl.storage.lock import lock_folder

Row = dict[str, Any]  # one report: flat, finite numbers, with `frames`
Summary = dict[str, Any]  # each metric's last value, with `status` and `backend`

CHECKPOINT, BEST = "checkpoint.pt", "best.pt"
SET_ASIDE = r"best-\d+(-\d+)?\.pt"  # an earlier best.pt, whose score no longer counts
CONFIG, METRICS, SUMMARY = "config.yaml", "metrics.jsonl", "summary.json"
ERROR, REPORT, STEER = "error.txt", "report.html", "steer.yaml"
PROVENANCE, EPISODES, RESULT = "provenance.json", "episodes.csv", "result.json"
ENDED = ("finished", "stopped")  # the statuses of a run that has ended in order
JOB = "job.json"  # what a grid knows a job by
WITHOUT_BUFFER = f"To go on without the damaged frames, add resume_ignore=[{BUFFER}]."
_ID = ".briskrl"  # marks the folder as ours, and holds the run's id
_FILES = (
    CHECKPOINT,
    BEST,
    CONFIG,
    METRICS,
    SUMMARY,
    PROVENANCE,
    ERROR,
    REPORT,
    EPISODES,
    RESULT,
    "failure_buffer.jsonl",
)


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (_ID, *_FILES))


def is_run_folder(folder: Path) -> bool:
    """Whether a run wrote it. A copy may have lost the hidden marker."""
    return (folder / _ID).exists() or all((folder / name).exists() for name in (CONFIG, METRICS))


def checkpoints_in(folder: Path) -> list[Path]:
    """Return the checkpoints that a run can continue from, newest first."""
    numbered = [
        path
        for path in folder.glob("checkpoint-*.pt")
        if re.fullmatch(r"checkpoint-\d+", path.stem)
    ]
    numbered.sort(key=lambda path: -int(path.stem.partition("-")[2]))
    return [path for path in (folder / CHECKPOINT, *numbered) if path.is_file()]


def find_checkpoint(
    path: Path, quiet: bool = False, read: Callable[[Path], State] = read_checkpoint
) -> Checkpoint:
    """Read a checkpoint, or the newest one of a folder that is not damaged."""
    if not path.exists():
        raise UserError(f"There is no run folder or checkpoint at {path}.")
    if not path.is_dir():
        return Checkpoint(path, read(path))
    candidates = checkpoints_in(path)
    if not candidates:
        other = f" To use its best one, name {path / BEST}." if (path / BEST).exists() else ""
        raise UserError(f"{path} holds no {CHECKPOINT}.{other}")
    for candidate in candidates:
        if state := _read_if_sound(candidate, read):
            if candidate != candidates[0] and not quiet:
                notify(f"{candidates[0]} is damaged: falling back to {candidate.name}.")
            return Checkpoint(candidate, state)
    raise UserError(
        f"Every checkpoint in {path} is damaged, or is not briskrl's:"
        f" {', '.join(each.name for each in candidates)}. Nothing was changed. To start over, give"
        " another log_dir."
    )


def _read_if_sound(path: Path, read: Callable[[Path], State]) -> State | None:
    """A numbered file may be the user's own, and hold anything."""
    with suppress(DamagedCheckpoint if path.name == CHECKPOINT else UserError):
        state = read(path)
        if path.name in (CHECKPOINT, _numbered(state["frames"])):
            return state
    return None


def _numbered(frames: int | None) -> str:
    return f"checkpoint-{frames}.pt"


def with_sound_buffer(newest: Checkpoint) -> Checkpoint:
    """Return `newest`, or if its replay buffer is damaged, an earlier one that is intact."""
    folder = newest.path.parent
    if not (damage := find_damage(folder, newest.state)):
        return newest
    candidates = checkpoints_in(folder)
    for path in candidates[candidates.index(newest.path) + 1 :]:
        if (state := _read_if_sound(path, read_checkpoint)) and not find_damage(folder, state):
            notify(f"{damage}: falling back to {path.name}.")
            return Checkpoint(path, state)
    raise UserError(f"Cannot continue: {damage}. Nothing was changed. {WITHOUT_BUFFER}")


def claim_new(folder: Path) -> Path:
    """Return the folder, or if a run has it, one beside it. Two callers never get the same."""
    for number in range(1, 100_000):
        candidate = folder if number == 1 else folder.with_name(f"{folder.name}-{number}")
        if not holds_run(candidate):
            with suppress(FileExistsError):
                _make(candidate)
                (candidate / _ID).touch(exist_ok=False)
                return candidate
    raise UserError(f"There are too many runs beside {folder}.")


def record_refusal(folder: Path, reason: str) -> None:
    """Mark a run that never started as failed, unless the folder holds another."""
    if not holds_run(folder):
        _make(folder)
        (folder / _ID).touch()
        write_atomically(folder / ERROR, f"{reason}\n".encode())
        write_atomically(folder / SUMMARY, b'{"frames": 0, "status": "failed"}\n')


def was_killed(folder: Path) -> bool:
    """Whether an attempt that left no checkpoint had begun, and did not fail."""
    status = read_summary(folder).get("status")
    has_begun = (folder / CONFIG).exists() and (folder / METRICS).exists()
    return has_begun and status != "failed" and (status is None or has_trained(folder))


def has_trained(folder: Path) -> bool:
    return any(row["frames"] for row in read_rows(folder / METRICS))


def read_run_id(folder: Path) -> str:
    """Return "" if the folder is no run's."""
    return (folder / _ID).read_text() if (folder / _ID).is_file() else ""


def read_summary(folder: Path) -> Summary:
    return _read_json(folder / SUMMARY)


def read_provenance(folder: Path) -> State:
    """Return it as it is stored, or nothing. `migrate_settings` takes either."""
    return _read_json(folder / PROVENANCE)


def read_job(folder: Path) -> State:
    return _read_json(folder / JOB)


def _read_json(path: Path) -> State:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def read_rows(path: Path, having: str = "frames") -> list[Row]:
    """Return the rows with this metric, without any that a kill cut short."""
    if not path.exists():
        return []
    rows, name = [], json.dumps(having).encode()
    for line in path.read_bytes().splitlines():
        if name not in line:  # which is far quicker to see than to parse
            continue
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and "frames" in row and having in row:
            rows.append(row)
    return rows


def _make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot use log_dir={folder}: {error.strerror}.") from None


class RunFolder:
    """A folder that this process alone may write to, until `close`.

    Attributes:
        resume: the checkpoint to continue from, with its contents; None for a new run.
        saved_frames: those of the newest checkpoint, if there is one.
    """

    def __init__(
        self,
        path: Path,
        keep_checkpoints: int,
        find: Callable[[Path], Checkpoint] = find_checkpoint,
    ) -> None:
        self.path, self._keep = path, keep_checkpoints
        if holds_run(path) and not (path / _ID).exists() and not checkpoints_in(path):
            theirs = next(name for name in _FILES if (path / name).exists())
            raise UserError(
                f"{path} is not a run's folder, and a run would overwrite its {theirs}."
            )
        _make(path)
        self._lock = lock_folder(path)
        try:
            self.resume = find(path) if checkpoints_in(path) else None
            self.run_id = self._identify()
        except BaseException:
            self.close()
            raise
        self.saved_frames: int | None = None
        # The numbered checkpoints that this run wrote, with their digests. Only these are removed.
        self._older: dict[str, str | None] = {}
        self._keeps_newest = False
        if resume := self.resume:
            self.saved_frames, self._older = resume.state["frames"], dict(resume.state["older"])
            if resume.path.name != CHECKPOINT:
                self._older[resume.path.name] = digest_of(resume.path)

    def _identify(self) -> str:
        marker = self.path / _ID
        if not read_run_id(self.path) or self._is_copy(marker):
            write_atomically(marker, secrets.token_hex(6).encode())
        return marker.read_text()

    def _is_copy(self, marker: Path) -> bool:
        """Whether the folder where it was last trained is another, and still has the same id."""
        with suppress(OSError, KeyError):
            if self.resume:
                original = Path(self.resume.state["summary"]["log_dir"]) / _ID
                return not original.samefile(marker) and original.read_text() == marker.read_text()
        return False

    def set_aside_damaged(self) -> None:
        """Rename a `checkpoint.pt` that was passed over, so that it never displaces a good one."""
        newest = self.path / CHECKPOINT
        if self.resume and self.resume.path != newest and newest.exists():
            newest.replace(unused_name(newest.with_suffix(".damaged")))

    def keep_newest(self) -> None:
        """Never remove the present `checkpoint.pt`, once it has been replaced."""
        self._keeps_newest = True

    def check_can_start(self) -> None:
        """With no checkpoint to continue from: never start over in silence, nor over a result."""
        summary, best = read_summary(self.path), self.path / BEST
        is_result = summary.get("status") in ENDED or (
            summary.get("status") == "interrupted" and best.exists()
        )
        if is_result and summary.get("frames"):
            hint = f", perhaps with load_path={best}" if best.exists() else ""
            raise UserError(
                f"{self.path} holds a run of {summary['frames']:,} frames whose checkpoints are"
                f" gone. Give another log_dir{hint}."
            )
        if (self.path / METRICS).exists():
            notify(f"the earlier attempt in {self.path} left no checkpoint: starting from frame 0.")

    def save_newest(self, packed: State, evicts: bool = True) -> None:
        """Write `checkpoint.pt`. The one that it replaces is kept under its number of frames."""
        path = self.path / CHECKPOINT
        if path.exists() and self.saved_frames not in (None, packed["frames"]):
            self._keep_under_number(path)
        ours = [
            each
            for each in checkpoints_in(self.path)
            if each.name in self._older and digest_of(each) == self._older[each.name]
        ]
        older = {each.name: self._older[each.name] for each in ours}
        write_checkpoint(path, packed | {"older": older})
        self.saved_frames, self._older = packed["frames"], older
        if evicts:
            for old in ours[self._keep - 1 :]:
                old.unlink()

    def _keep_under_number(self, path: Path) -> None:
        kept = self.path / _numbered(self.saved_frames)
        if not kept.exists():
            try:
                os.link(path, kept)
            except OSError:  # a file system without hard links
                write_atomically(kept, path.read_bytes())
        elif not kept.samefile(path):  # else a save was cut short just after this step
            return
        if not self._keeps_newest:
            self._older[kept.name] = digest_of(kept)
        self._keeps_newest = False

    def write_summary(self, summary: Summary) -> None:
        write_atomically(self.path / SUMMARY, json.dumps(summary, indent=1).encode() + b"\n")

    def close(self) -> None:
        self._lock.release()
