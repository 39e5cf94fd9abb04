"""The limits that a method sets on some metrics. A policy that meets them ranks first."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from briskrl.reporting.result import sign_of
from briskrl.storage.folder import Summary

Metrics = Mapping[str, float]
UNFINISHED = "eval/unfinished"


class Limit(NamedTuple):
    """`sign` times the metric may be at most `most`."""

    metric: str
    sign: int
    most: float

    def value_in(self, metrics: Metrics) -> float:
        return self.sign * metrics.get(self.metric, 0.0)  # a cost may be given only when not 0


@dataclass(frozen=True)
class Limits:
    """By a metric's name without `eval/` or `train/`, and with a minus to limit its negative."""

    most: Mapping[str, float] = field(default_factory=dict)

    def of(self, metrics: Metrics) -> list[Limit]:
        """Return them for evaluation's episodes, if these metrics have any; else for training's."""
        section = "eval" if "eval/return" in metrics else "train"
        named = self.most.items()
        return [Limit(f"{section}/{x.removeprefix('-')}", sign_of(x), most) for x, most in named]

    def excess(self, metrics: Metrics) -> float:
        """Return 0 if all are met, and else more, the further they are from that."""
        limits = self.of(metrics)
        over = sum(max(0.0, x.value_in(metrics) - x.most) / (abs(x.most) or 1) for x in limits)
        is_unknown = bool(limits and metrics.get(UNFINISHED))
        return over + is_unknown

    def summary(self, latest: Metrics, of_policy: Metrics) -> Summary:
        """Say whether the folder's policy meets them.

        Args:
            latest: each metric's last value in the run.
            of_policy: the metrics of that policy.
        """
        broken = []
        for each in self.of(of_policy):
            name, value = each.metric.partition("/")[2], each.value_in(of_policy)
            if value > each.most:
                metric = f"minus {each.metric}" if each.sign < 0 else each.metric
                broken.append(f"{metric} is {value:.4g}, over its limit of {each.most:g}")
            elif not (value or f"train/{name}" in latest or f"eval/{name}" in latest):
                broken.append(f"no episode has ended with a {name}, so it is not known")
        if of_policy.get(UNFINISHED):
            broken.append("some episodes were cut at eval_steps, so their whole cost is not known")
        return {"meets_limits": not broken} | (
            {"broken_limits": "; ".join(broken)} if broken else {}
        )
