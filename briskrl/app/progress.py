"""How far a run has come, and whether it is over."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from briskrl.app.limits import Limits
from briskrl.reporting.result import sign_of


class Best(NamedTuple):
    """The best `best_metric` so far, among the policies with the least excess over any limits."""

    score: float | None = None
    excess: float = 0.0

    def stored(self) -> dict[str, float | None]:
        return {"best": self.score, "best_excess": self.excess}


@dataclass
class Pending:
    """What remains to be done after a whole update. If the run ends there, a resume does it.

    Attributes:
        losses: for `on_update`; None once every callback has had them.
        called: the callbacks that have had them.
        current: as `Metrics.current`.
        gathered: the metrics that have been taken for the next report.
    """

    previous_frames: int
    losses: dict[str, float] | None
    current: dict[str, float]
    called: list[str] = field(default_factory=list)
    gathered: dict[str, float] = field(default_factory=dict)


@dataclass
class Progress:
    num_frames: int | None  # the budget
    best_metric: str
    stop_at: float | None
    frames: int = 0
    previous_frames: int = 0  # before the last round
    stopped: bool = False  # by `stop_at`, or by a call of `run.stop`
    has_reached_goal: bool = False  # that is, `stop_at`
    limits: Limits = field(default_factory=Limits)
    best: Best = field(default_factory=Best)
    pending: Pending | None = None
    is_between_updates: bool = False  # so that the parts' state is one that a run can go on from

    @property
    def sign(self) -> int:
        """What `best_metric` is multiplied by, so that higher is better."""
        return sign_of(self.best_metric)

    @property
    def finished(self) -> bool:
        return self.stopped or (self.num_frames is not None and self.frames >= self.num_frames)

    @property
    def ending(self) -> str:
        """The status of a run that is over. One that is "stopped" has frames left to train."""
        is_short = self.stopped and self.frames < (self.num_frames or math.inf)
        return "stopped" if is_short and not self.has_reached_goal else "finished"

    def begin_round(self) -> None:
        self.previous_frames, self.is_between_updates = self.frames, False

    def stop(self) -> None:
        self.stopped = True

    def is_due(self, interval: int | None) -> bool:
        """Whether the last round passed a multiple of the interval. Counting so cannot drift."""
        return interval is not None and self.frames // interval > self.previous_frames // interval

    def rank(self, score: float, excess: float) -> tuple[float, float]:
        """Lower is better. A policy that is nearer to its limits wins, whatever its score."""
        return excess, -self.sign * score

    def track_best(self, metrics: Mapping[str, float]) -> bool:
        """Return whether `best_metric` is the best yet. Stop if it has reached `stop_at`."""
        value = metrics.get(self.best_metric.lstrip("-"))
        if value is None or not math.isfinite(value):
            return False
        sign, excess = self.sign, self.limits.excess(metrics)
        if self.stop_at is not None and sign * value >= sign * self.stop_at and not excess:
            self.stopped = self.has_reached_goal = True
        best = self.best
        if best.score is not None and self.rank(value, excess) > self.rank(best.score, best.excess):
            return False
        self.best = Best(float(value), excess)
        return True
