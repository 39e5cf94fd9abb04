"""Compare methods across tasks, by their normalised scores."""

from dataclasses import dataclass

from briskrl.errors import UserError, did_you_mean
from briskrl.studies.groups import Group
from briskrl.studies.normalizing import Ranges
from briskrl.studies.results import Numbers, default_settings
from briskrl.studies.statistics import (
    Estimate,
    estimate,
    interquartile_mean,
    mean,
    probability_of_improvement,
)


@dataclass(frozen=True)
class Aggregate:
    """One method over all tasks.

    Attributes:
        scores: for each task, its runs' normalised ones.
        improvement: the probability that it beats the baseline.
    """

    method: str
    scores: list[Numbers]
    iqm: Estimate
    mean: Estimate
    improvement: Estimate

    @property
    def runs(self) -> int:
        return sum(map(len, self.scores))


def choose_baseline(methods: dict[str, list[Group]], wanted: str | None) -> str:
    """It is named by its label, or by a part that no other has. By default it has most defaults."""
    if wanted is None:
        defaults = default_settings().items()
        settings = {name: groups[0].counted[0].settings for name, groups in methods.items()}
        return max(methods, key=lambda name: sum(settings[name][k] == x for k, x in defaults))
    if wanted in methods:
        return wanted
    words = set(wanted.replace(",", " ").split())
    fitting = [name for name in methods if words <= {*name.split(), *_values_in(name)}]
    if len(fitting) != 1:
        hint = "" if fitting else did_you_mean(wanted, methods)
        listed = "".join(f"\n  {name}" for name in fitting or methods)
        raise UserError(
            f"--baseline {wanted} must name one method that has every task.{hint}{listed}"
        )
    return fitting[0]


def _values_in(label: str) -> list[str]:
    return [word.partition("=")[2] for word in label.split()]


def aggregate(methods: dict[str, list[Group]], ranges: Ranges, baseline: str) -> list[Aggregate]:
    """Every method has a group for each task, in the same order."""

    def normalized(group: Group) -> Numbers:
        low, high = ranges[group.task]
        return (group.last()[1] - low) / (high - low)

    scores = {name: list(map(normalized, groups)) for name, groups in methods.items()}
    return [
        Aggregate(
            method=name,
            scores=own,
            iqm=estimate(own, interquartile_mean),
            mean=estimate(own, mean),
            improvement=(
                Estimate(0.5, 0.5, 0.5)
                if name == baseline
                else probability_of_improvement(own, scores[baseline])
            ),
        )
        for name, own in scores.items()
    ]
