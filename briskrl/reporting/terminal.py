"""Show progress: a bar on a terminal, and plain lines anywhere else."""

import re
import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from briskrl.reporting.result import describe_limits, describe_result
from briskrl.storage.folder import ENDED, Row, Summary

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_BRIEF_LINES = 5, 30


def describe_outcome(summary: Summary, is_training: bool) -> str:
    """Return words such as "finished at 512 frames" or "evaluation failed"."""
    if is_training:
        return f"{summary['status']} at {summary['frames']:,} frames"
    return f"evaluation {summary['status']}"


class TerminalLogger:
    """Prints progress, and one line with the results at the end.

    Args:
        is_training: false if a saved policy is only evaluated, so that no frames are counted.
        is_brief: it is one of a search's many runs, and shows only that it is going on.
    """

    def __init__(
        self,
        frames: int,
        num_frames: int | None,
        best_metric: str = "",
        is_training: bool = True,
        is_brief: bool = False,
    ) -> None:
        self._is_training, self._is_brief = is_training, is_brief
        self._total, self._best_metric = num_frames, best_metric
        self._latest: Row = {}
        self._evaluated_at: int | None = None  # in this process
        self._printed = time.monotonic() if is_brief else -float("inf")
        self._progress = None
        if sys.stdout.isatty():
            columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
            self._progress = Progress(
                *columns, console=Console(), refresh_per_second=4, transient=is_brief
            )
            self._task = self._progress.add_task("", total=num_frames, completed=frames)
            self._progress.start()

    def write(self, row: Row) -> None:
        self._latest |= row
        if "eval/episodes" in row or "eval/return" in row:
            self._evaluated_at = row.get("eval/frames", row["frames"])
        if self._progress:
            self._progress.update(self._task, completed=row["frames"], description=self._line())
        elif self._is_line_due(row):
            self._printed = time.monotonic()
            print(self._line(), flush=True)

    def _is_line_due(self, row: Row) -> bool:
        waited = time.monotonic() - self._printed
        if self._is_brief:
            return waited > _SECONDS_BETWEEN_BRIEF_LINES
        return "eval/episodes" in row or waited > _SECONDS_BETWEEN_LINES

    def _line(self) -> str:
        latest, frames = self._latest, self._latest["frames"]
        pieces = [f"{frames:,} frames" if self._is_training else "evaluation"]
        for name, key in (
            ("return", "train/return"),
            ("eval", "eval/return"),
            ("level", "curriculum/level"),
        ):
            if key in latest:
                pieces.append(f"{name} {latest[key]:.5g}{self._age(key, frames)}")
        if "time/fps" in latest:
            pieces.append(f"{latest['time/fps']:,.0f} fps")
            if self._total:
                left = max(0, self._total - frames) * latest["time/seconds"] / frames
                pieces.append(f"{timedelta(seconds=round(left))} left")
        return " | ".join(pieces)

    def _age(self, key: str, frames: int) -> str:
        """Return a remark for an evaluation metric that is from before these frames."""
        if not key.startswith("eval/") or self._evaluated_at == frames:
            return ""
        if self._evaluated_at is None or self._evaluated_at > frames:  # it may have rolled back
            return " (earlier)"
        return f" (at {self._evaluated_at:,} frames)"

    def close(self, summary: Summary) -> None:
        if self._progress:
            self._progress.stop()
        if self._is_brief:
            return
        shown = [
            key for key in summary if re.fullmatch(r"(train|eval|eval/[^/]+)/(return|success)", key)
        ]
        shown += [key for key in summary if key.startswith(("train/sum/", "eval/sum/"))]
        shown += [key for key in ("eval/win", "eval/loss") if key in summary]
        shown += [key for key in summary if key.endswith("/unfinished") and summary[key]]
        results = "".join(
            f", {key} {summary[key]:.6g}{self._age(key, summary['frames'])}" for key in shown
        )
        has_result = summary["status"] in ENDED or ("best" in summary and summary["frames"])
        if self._is_training and has_result:
            results += f". {describe_result(summary, self._best_metric)}"
        elif limits := describe_limits(summary):
            results += f". {limits}"
        print(describe_outcome(summary, self._is_training) + results, flush=True)
