"""A run that is a search's trial: its score, and its pause halfway."""

import math
from collections.abc import Sequence
from statistics import fmean

from briskrl.app.job import Job
from briskrl.settings import hydra_job
from briskrl.storage.folder import METRICS, Row, Summary, read_rows

SCORE = "search/score"
_FEWEST_VALUES = 3
Curve = Sequence[tuple[float, float]]  # frames, and the value of `best_metric` there


def score_of(curve: Curve) -> float:
    """Return the mean of the last three values of ten, or of the last quarter of more."""
    values = [value for frames, value in curve if frames] or [curve[0][1]]
    return fmean(values[-max(_FEWEST_VALUES, len(values) // 4) :])


def final_score(curve: Curve, frames: int, budget: int | None) -> float:
    """A run that has ended early, as by `stop_at`, keeps its last value."""
    return score_of(curve) if frames >= (budget or math.inf) else curve[-1][1]


def first_half(curve: Curve, budget: int) -> Curve:
    """Return it up to the first value from halfway on; nothing if there is none before the end."""
    count = next((n + 1 for n, (frames, _) in enumerate(curve) if budget <= 2 * frames), 0)
    return curve[:count] if count and curve[count - 1][0] < budget else []


class TrialLogger:
    """Keeps the score in the summary, and stops the run if that is too low halfway."""

    def __init__(self, job: Job) -> None:
        self._progress, self._reports = job.progress, job.reports
        self._metric, self._pause_below = (
            job.progress.best_metric.lstrip("-"),
            hydra_job.pause_below(),
        )
        rows = read_rows(job.folder.path / METRICS, self._metric)
        self._curve = [(row["frames"], row[self._metric]) for row in rows]

    def write(self, row: Row) -> None:
        if self._metric not in row:
            return
        progress, curve, budget = self._progress, self._curve, self._progress.num_frames
        curve.append((row["frames"], row[self._metric]))
        score = (
            final_score(curve, progress.frames, budget) if progress.finished else score_of(curve)
        )
        self._reports.latest[SCORE] = score
        is_halfway = budget and len(first_half(curve, budget)) == len(curve)
        if (
            is_halfway
            and self._pause_below is not None
            and progress.sign * score < self._pause_below
        ):
            progress.stop()

    def close(self, summary: Summary) -> None:
        """The summary has the score already."""
