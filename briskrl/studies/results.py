"""A run as its folder has it, and the runs under some folders."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from briskrl.app.schema import OPTIONS
from briskrl.errors import UserError, did_you_mean
from briskrl.fingerprints import BUILT_IN_CODE, digest
from briskrl.migrations import migrate_settings, unknown_provenance
from briskrl.settings.layers import leaves
from briskrl.settings.yaml_files import read_written
from briskrl.state import State
from briskrl.storage.folder import (
    CONFIG,
    ENDED,
    ERROR,
    METRICS,
    Row,
    Summary,
    is_run_folder,
    read_job,
    read_provenance,
    read_rows,
    read_summary,
)
from briskrl.storage.lock import is_locked

Numbers = NDArray[np.float64]
_NEVER_HOLD_RUNS = ("wandb", "tensorboard", "replay_buffer", "__pycache__", "site-packages")


@cache
def default_settings() -> dict[str, Any]:
    return leaves({each.name: each.default for each in OPTIONS.values()})


@dataclass(eq=False)
class Result:
    """One run.

    Attributes:
        settings: by dotted name, and unresolved, since they may be anyone's. Empty if unreadable.
        varied: the keys that its grid has varied.
    """

    folder: Path
    settings: dict[str, Any]
    summary: Summary
    provenance: State = field(default_factory=unknown_provenance)
    varied: frozenset[str] = frozenset()
    problem: str = ""
    _rows: dict[str, list[Row]] = field(default_factory=dict, repr=False)

    @classmethod
    def read(cls, folder: Path) -> "Result":
        summary = read_summary(folder)
        try:
            written = leaves(read_written(folder / CONFIG))
        except UserError as error:
            return cls(folder, {}, summary, problem=str(error))
        settings, record = migrate_settings(written, read_provenance(folder))
        # A migration's keys are flat, and so stand beside the dotted ones.
        former = {OPTIONS[key].name: settings[key] for key in settings.keys() - written.keys()}
        settings = {**default_settings(), **former, **written, **leaves(record["defaults"])}
        return cls(folder, settings, summary, record, frozenset(read_job(folder).get("varied", ())))

    @property
    def status(self) -> str:
        """finished, stopped, failed, running, interrupted or unreadable."""
        status = str(self.summary.get("status"))
        if status == "failed" or (status in ENDED and not self.problem):
            return status
        if self.problem:
            return "unreadable"
        return "running" if is_locked(self.folder) else "interrupted"

    @property
    def has_ended(self) -> bool:
        return self.summary.get("status") in (*ENDED, "failed")

    @property
    def frames(self) -> int:
        if self.has_ended and "frames" in self.summary:
            return int(self.summary["frames"])
        return int(rows[-1]["frames"]) if (rows := self.rows()) else 0

    @property
    def error(self) -> str:
        """The line of `error.txt` that names the cause."""
        path = self.folder / ERROR
        text = path.read_text(errors="replace") if path.exists() else ""
        _, is_traceback, rest = text.rpartition("Traceback (most recent call last):\n")
        lines = (rest if is_traceback else text).splitlines()
        return next((line for line in lines if line[:1].strip()), "")

    def describe(self) -> str:
        if self.status == "unreadable":
            return f"{self.folder} is unreadable because: {self.problem}"
        state = self.status if self.has_ended else "unfinished"
        cause = f": {self.error}" if self.error else ""
        return f"{self.folder} is {state} at {self.frames:,} frames{cause}"

    def rows(self, having: str = "frames") -> list[Row]:
        return read_rows(self.folder / METRICS, having)

    def curve(self, metric: str, x: str = "frames") -> Numbers:
        """Return the x and the metric of each report that has it, as (2, reports)."""
        if metric not in self._rows:
            kept = metric, "frames", "time/seconds"
            self._rows[metric] = [{k: row.get(k, 0) for k in kept} for row in self.rows(metric)]
        rows = self._rows[metric]
        return np.array([[row[x] for row in rows], [row[metric] for row in rows]], dtype=float)

    def last(self, metric: str) -> float | None:
        values = self.curve(metric)[1]
        return float(values[-1]) if values.size else None

    def uses(self, key: str) -> bool:
        unused = self.provenance["unused"]
        return key.partition(".")[0] not in unused and key.replace(".", "_") not in unused

    @property
    def trainer(self) -> str:
        return str(self.provenance["trainer"] or "Trainer")

    def own_code(self, without: Collection[str]) -> str:
        """Return a digest of the code that has trained it, without these entries."""
        record = self.provenance
        earlier = [each["code"] for each in record["earlier"] if each["changed"]]
        codes = [*earlier, record["code"] or record.get("bytecode", {})]
        return digest([sorted(x for x in code.items() if x[0] not in without) for code in codes])

    @property
    def built_in_code(self) -> tuple[str, str] | None:
        """The version of briskrl, and the digest of the files in it that users edit."""
        record = self.provenance
        if not record["code"]:
            return None
        return record["versions"].get("briskrl"), record["code"][BUILT_IN_CODE]


def find_results(folders: Iterable[Path]) -> list[Result]:
    """Read the training runs in or under these folders."""
    found: dict[Path, Path] = {}
    for folder in (folders := list(folders)):
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder.")
        for parent, children, _ in os.walk(folder):
            children[:] = sorted(x for x in children if x not in _NEVER_HOLD_RUNS and x[0] != ".")
            if is_run_folder(Path(parent)):
                found.setdefault(Path(parent).resolve(), Path(parent))
    results = map(Result.read, found.values())
    return [each for each in results if each.settings.get("mode", "train") == "train"]


def choose_metric(results: list[Result], wanted: str | None) -> str:
    """By default it is `eval/return`, unless some run has reports but no evaluation."""
    if wanted is None:
        lacking = (each for each in results if each.last("eval/return") is None)
        wanted = "train/return" if any(each.rows() for each in lacking) else "eval/return"
    if all(each.last(wanted) is None for each in results):
        known = {key for each in results for row in each.rows() for key in row}
        states = "".join(f"\n  {each.describe()}" for each in results)
        raise UserError(f"No run has reported {wanted}.{did_you_mean(wanted, known) or states}")
    return wanted
