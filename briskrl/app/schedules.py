"""Schedules: factors on a learner's hyperparameters."""

import math
from collections.abc import Callable

import numpy as np

from briskrl.app.critic_warmup import CriticWarmup
from briskrl.episodes import Episode
from briskrl.errors import UserError, notify, notify_once
from briskrl.learner import Learner
from briskrl.stage import Metrics, Stage
from briskrl.state import State

Schedule = str | list[list[float]] | Callable[[float], float]
_STEP = 1.5  # by which an adaptive rate moves
_RAMP_START, _RAMP_FLOOR = 0.01, 1e-4  # shares of the actor's rate
_REACH = 30  # it stays within this factor of its setting
# `auto` counts rounds, since their size in frames varies a thousandfold. It ignores the budget, so
# a run can be extended, and a short run learns at nearly the full rate.
_HALVING_UPDATES, _DECAY_FLOOR = 250, 0.2


def factor(schedule: Schedule, frames: int, progress: float) -> float:
    """Return the factor at `frames`, which is `progress` of the way through the budget."""
    if callable(schedule):
        if not 0 <= (value := float(schedule(1 - progress))) < math.inf:
            raise UserError(f"A schedule is negative or not finite, with {1 - progress:g} left.")
        return value
    if schedule == "linear":
        return 1 - progress
    if schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return float(np.interp(frames, *np.transpose(schedule)))


class Schedules(Stage):
    """Sets a learner's hyperparameters before each update.

    One that is neither scheduled nor steered is left to whoever changes it. So is an `auto`
    learning rate, once other code or `steer.yaml` has changed it.

    Args:
        auto_decays: whether an `auto` learning rate decays. Otherwise it is constant.
        finished_at: the frames of a finished run that is extended.
    """

    def __init__(
        self,
        learner: Learner,
        warmup: CriticWarmup,
        num_frames: int | None,
        schedule_learning_rate: Schedule,
        schedule_entropy_coef: Schedule,
        schedule_clip_param: Schedule,
        schedule_kl_target: float,
        schedule_actor_ramp: bool = False,
        auto_decays: bool = False,
        finished_at: int | None = None,
    ) -> None:
        if schedule_learning_rate == "auto" and not auto_decays:
            schedule_learning_rate = "constant"
        self._learner, self._budget, self._finished_at = learner, num_frames, finished_at
        self._warmup = warmup
        self.configured = learner.hyperparameters()
        given = {
            "learning_rate": schedule_learning_rate,
            "entropy_coef": schedule_entropy_coef,
            "clip_param": schedule_clip_param,
        }
        self._schedules = {name: given.get(name, "constant") for name in self.configured}
        self._is_adaptive, self._has_warned = schedule_learning_rate == "adaptive", False
        self._steered: dict[str, float] = {}
        self._kl_target, self._adapted = schedule_kl_target, 1.0
        self._ramp = _RAMP_START if schedule_actor_ramp else None
        # Progress runs from this (frames, progress) to 1 at the budget. It moves if the budget of
        # an unfinished run does, so that there is no jump. A finished run's schedule has decayed to
        # nothing, so on an extension it spans the new budget instead.
        self._anchor = self._latest = (0, 0.0)
        self._updates = 0
        self._rates_left = self._rates()  # as `before_round` last left them

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._learner.optimizer.param_groups]

    def _decay(self) -> float:
        return max(_DECAY_FLOOR, 1 / (1 + self._updates / _HALVING_UPDATES))

    @property
    def _rate_schedule(self) -> Schedule:
        return self._schedules.get("learning_rate", "constant")

    def _other_code_set_rate(self) -> bool:
        return self._rates() != self._rates_left

    def _progress(self, frames: int) -> float:
        since, progress = self._anchor
        if self._budget:
            progress += (1 - progress) * min(1, (frames - since) / max(1, self._budget - since))
        return progress

    def before_round(self, frames: int) -> Metrics:
        """Set the round's values. A run that ended within a round is extended with that one's."""
        frames -= frames % (self._learner.frames_per_round or 1)
        self._latest = frames, self._progress(frames)
        if self._other_code_set_rate():
            cause = "other code has set the learning rate"
            if self._rate_schedule == "auto":
                notify(f"{cause}, so its automatic decay is off.")
                self._schedules["learning_rate"] = "constant"
            elif self._rate_schedule != "constant":
                notify_once(f"{cause}, but schedule.learning_rate overwrites it.")
        metrics = {}
        for name, schedule in self._schedules.items():
            is_ramped = self._ramp and name == "learning_rate"
            if schedule != "constant" or name in self._steered or is_ramped:
                value = self._steered.get(name, self.configured[name])
                if schedule == "adaptive":
                    value *= self._adapted
                elif schedule == "auto":
                    value *= self._decay()
                elif schedule != "constant":
                    value *= factor(schedule, *self._latest)
                self._learner.set_hyperparameter(name, value)
                metrics[f"schedule/{name}"] = value
        actors = self._learner.optimizer.param_groups[0]
        if self._ramp:
            actors["lr"] *= self._ramp
        self._updates += 1
        self._rates_left = self._rates()
        return metrics | {"schedule/learning_rate": float(actors["lr"])}

    def steer(self, values: dict[str, float], frames: int) -> None:
        """Put these values in place of the configured ones."""
        for name, value in values.items():
            before = self._steered.get(name, self.configured[name])
            ends_decay = self._schedules.get(name) == "auto"
            if ends_decay:
                self._schedules[name] = "constant"
                before *= self._decay()
            if value != before or ends_decay:
                change = f"{name} from {before:g} to {value:g}"
                remark = " Its automatic decay is off." if ends_decay else ""
                notify(f"steered at {frames:,} frames: {change}.{remark}")
                self._steered[name] = value

    def after_round(self, episodes: list[Episode], losses: Metrics) -> Metrics:
        # A frozen policy has no divergence.
        if (self._is_adaptive or self._ramp) and not self._warmup.frozen:
            self._adapt(losses.get("loss/approx_kl"))
        return {}

    def _adapt(self, divergence: float | None) -> None:
        """Move an adaptive rate, or the actor's ramp, by an update's mean KL divergence."""
        if divergence is None:
            if not self._has_warned:
                notify("the rate cannot adapt after an update that reports no approx_kl.")
            self._has_warned = True
            return
        change = _STEP ** ((divergence < self._kl_target / 2) - (divergence > 2 * self._kl_target))
        if self._ramp:
            self._ramp = min(max(self._ramp * change, _RAMP_FLOOR), 1.0)
        else:
            self._adapted = min(max(self._adapted * change, 1 / _REACH), _REACH)

    def state_dict(self) -> State:
        progress = {"budget": self._budget, "anchor": self._anchor, "latest": self._latest}
        is_taken_over = self._rate_schedule == "auto" and self._other_code_set_rate()
        is_constant = self._rate_schedule == "constant" or is_taken_over
        progress |= {"updates": self._updates, "rate_is_constant": is_constant}
        progress["spans_extension"] = True
        return progress | {"steered": self._steered, "adapted": self._adapted, "ramp": self._ramp}

    def load_state_dict(self, state: State) -> None:
        self._latest, self._adapted = state["latest"], state["adapted"]
        self._steered = state["steered"]
        self._ramp = self._ramp and (state["ramp"] or self._ramp)
        self._updates, self._rates_left = state["updates"], self._rates()
        if self._rate_schedule == "auto" and state["rate_is_constant"]:
            self._schedules["learning_rate"] = "constant"
        self._anchor = state["anchor"]
        if state["budget"] != self._budget:
            is_extended = self._finished_at is not None and state["spans_extension"]
            self._anchor = (0, 0.0) if is_extended else self._latest
            self._announce(self._finished_at or self._latest[0])

    def _announce(self, frames: int) -> None:
        values = [
            f"{name} {self._steered.get(name, self.configured[name]) * share:.3g}"
            for name, schedule in self._schedules.items()
            if schedule in ("linear", "cosine") or callable(schedule)
            for share in [factor(schedule, frames, self._progress(frames))]
        ]
        if values:
            notify(f"with the new budget, the schedules go on from: {', '.join(values)}.")
