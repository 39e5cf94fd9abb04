"""Schedules: factors on the learning rate, the entropy coefficient and the clip range."""

import math
from typing import Any

import numpy as np
import torch

from briskrl.backends.contract import LossSettings
from briskrl.errors import notify

Schedule = str | list[list[float]]
_REACH = 30  # an adaptive rate stays within this factor of its setting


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
        schedule_kl_target: float,
    ) -> None:
        self._optimizer, self._settings, self._budget = optimizer, settings, num_frames
        self._schedules = {
            "learning_rate": schedule_learning_rate,
            "entropy_coef": schedule_entropy_coef,
            "clip_param": schedule_clip_param,
        }
        rates = [float(group["lr"]) for group in optimizer.param_groups]
        self._proportions = [rate / rates[0] if rates[0] else None for rate in rates]
        self.configured = {
            "learning_rate": rates[0],
            "entropy_coef": settings.entropy_coef,
            "clip_param": settings.clip_param,
        }
        self._steered: dict[str, float] = {}
        self._kl_target, self._adapted = schedule_kl_target, 1.0
        # Progress runs from this (frames, progress) to 1 at the budget. It moves when the budget
        # does, so that extending a run makes no jump.
        self._anchor = self._latest = (0, 0.0)

    def apply(self, frames: int) -> dict[str, float]:
        """Set the values for the update that starts at `frames`, and return them as metrics."""
        since, progress = self._anchor
        if self._budget:
            progress += (1 - progress) * min(1, (frames - since) / max(1, self._budget - since))
        self._latest = frames, progress
        metrics = {}
        for name, schedule in self._schedules.items():
            if schedule != "constant" or name in self._steered:
                value = self._steered.get(name, self.configured[name])
                value *= (
                    self._adapted if schedule == "adaptive" else factor(schedule, *self._latest)
                )
                self._set(name, value)
                metrics[f"schedule/{name}"] = value
        return metrics | {"schedule/learning_rate": float(self._optimizer.param_groups[0]["lr"])}

    def _set(self, name: str, value: float) -> None:
        if name != "learning_rate":
            setattr(self._settings, name, value)
            return
        first, *others = self._optimizer.param_groups
        first["lr"] = value
        for group, proportion in zip(others, self._proportions[1:], strict=True):
            if proportion is not None:
                group["lr"] = value * proportion

    def steer(self, values: dict[str, float], frames: int) -> None:
        """Put these values in place of the configured ones."""
        for name, value in values.items():
            if value != (before := self._steered.get(name, self.configured[name])):
                notify(f"steered at {frames:,} frames: {name} from {before:g} to {value:g}.")
                self._steered[name] = value

    def adapt(self, divergence: float | None) -> None:
        """Move an adaptive rate by an update's mean KL divergence."""
        if divergence is not None and self._schedules["learning_rate"] == "adaptive":
            direction = (divergence < self._kl_target / 2) - (divergence > 2 * self._kl_target)
            self._adapted = min(max(self._adapted * 1.5**direction, 1 / _REACH), _REACH)

    def state_dict(self) -> dict[str, Any]:
        progress = {"budget": self._budget, "anchor": self._anchor, "latest": self._latest}
        return progress | {"steered": self._steered, "adapted": self._adapted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._latest, self._steered, self._adapted = (
            state[key] for key in ("latest", "steered", "adapted")
        )
        self._anchor = state["anchor"] if state["budget"] == self._budget else self._latest
        schedule = self._schedules["learning_rate"]
        if state["budget"] != self._budget and schedule in ("linear", "cosine"):
            share = factor(schedule, *self._latest)
            notify(f"the learning rate goes on falling from {share:.2%} of its setting.")
