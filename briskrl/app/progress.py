"""How far a run has come, and whether it is over."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass
class Progress:
    num_frames: int | None  # the budget
    best_metric: str
    stop_at: float | None
    frames: int = 0
    previous_frames: int = 0  # before the last round
    stopped: bool = False
    best: float | None = None  # of `best_metric`

    @property
    def finished(self) -> bool:
        return self.stopped or (self.num_frames is not None and self.frames >= self.num_frames)

    def begin_round(self) -> None:
        self.previous_frames = self.frames

    def stop(self) -> None:
        self.stopped = True

    def is_due(self, interval: int | None) -> bool:
        """Whether the last round passed a multiple of the interval. Counting so cannot drift."""
        return interval is not None and self.frames // interval > self.previous_frames // interval

    def track_best(self, metrics: Mapping[str, float]) -> bool:
        """Return whether `best_metric` is the best yet. Stop if it has reached `stop_at`."""
        value = metrics.get(self.best_metric.lstrip("-"))
        if value is None or not math.isfinite(value):
            return False
        sign = -1 if self.best_metric.startswith("-") else 1
        if self.stop_at is not None and sign * value >= sign * self.stop_at:
            self.stop()
        if self.best is not None and sign * value < sign * self.best:
            return False
        self.best = float(value)
        return True
