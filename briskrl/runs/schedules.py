"""Schedules: factors on the learning rate, the entropy coefficient and the clip range."""

import math
from typing import Any

import numpy as np
import torch

from briskrl.backends.contract import LossSettings
from briskrl.errors import notify

Schedule = str | list[list[float]]


def factor(schedule: Schedule, frames: int, progress: float) -> float:
    """Return the factor at `frames`, which is `progress` of the way through the budget."""
    if schedule == "linear":
        return 1 - progress
    if schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1.0 if schedule == "constant" else float(np.interp(frames, *np.transpose(schedule)))


class Schedules:
    """Sets the three values before each update. A constant one is left to whoever changes it."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        settings: LossSettings,
        num_frames: int | None,
        schedule_learning_rate: Schedule,
        schedule_entropy_coef: Schedule,
        schedule_clip_param: Schedule,
    ) -> None:
        self._optimizer, self._settings, self._budget = optimizer, settings, num_frames
        self._rate_schedule = schedule_learning_rate
        self._rates = [group["lr"] for group in optimizer.param_groups]
        self._others = {
            "entropy_coef": (schedule_entropy_coef, settings.entropy_coef),
            "clip_param": (schedule_clip_param, settings.clip_param),
        }
        # Progress runs from this (frames, progress) to 1 at the budget. It moves when the budget
        # does, so that extending a run makes no jump.
        self._anchor = self._latest = (0, 0.0)

    def apply(self, frames: int) -> dict[str, float]:
        """Set the values for the update that starts at `frames`, and return them as metrics."""
        since, progress = self._anchor
        if self._budget:
            progress += (1 - progress) * min(1, (frames - since) / max(1, self._budget - since))
        self._latest = frames, progress
        if self._rate_schedule != "constant":
            for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
                group["lr"] = rate * factor(self._rate_schedule, frames, progress)
        metrics = {"schedule/learning_rate": float(self._optimizer.param_groups[0]["lr"])}
        for name, (schedule, value) in self._others.items():
            if schedule != "constant":
                setattr(self._settings, name, value * factor(schedule, frames, progress))
                metrics[f"schedule/{name}"] = getattr(self._settings, name)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"budget": self._budget, "anchor": self._anchor, "latest": self._latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._latest = state["latest"]
        self._anchor = state["anchor"] if state["budget"] == self._budget else self._latest
        if state["budget"] != self._budget and self._rate_schedule in ("linear", "cosine"):
            share = factor(self._rate_schedule, *self._latest)
            notify(f"the learning rate goes on falling from {share:.2%} of its setting.")
