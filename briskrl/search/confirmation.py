"""Judge the leading trials against the starting settings, on seeds that the search never saw.

The best of many noisy scores is too high, so a trial's own score is never the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from briskrl.errors import counted
from briskrl.reporting.aggregators import mean_interval
from briskrl.search.space import Space
from briskrl.search.trials import Trial
from briskrl.studies.tables import number

_LEADERS = 3


def leaders(trials: Sequence[Trial], space: Space) -> list[Trial]:
    """Return the best that differ from the start. Trials with equal settings are averaged."""
    alike: dict[str, list[Trial]] = {}
    for trial in trials:
        if trial.score is not None and trial.values(space) != trials[0].values(space):
            alike.setdefault(repr(trial.params), []).append(trial)
    ranked = sorted(alike.values(), key=lambda same: -fmean(x.score or 0 for x in same))
    return [same[0] for same in ranked[:_LEADERS]]


def scores_of(trial: Trial) -> list[float]:
    """Return one for each seed, or none. A seed that has failed counts by its last score."""
    scores = [run.score for run in trial.runs if run.score is not None and run.result.has_ended]
    has_trained = any(run.result.status != "failed" for run in trial.runs)
    return scores if has_trained and len(scores) == len(trial.runs) else []


def interval(values: Sequence[float], comparisons: int = 1) -> tuple[float, float] | None:
    return mean_interval(values, comparisons) if len(values) > 1 else None


def describe(values: Sequence[float], sign: int = 1, comparisons: int = 1) -> str:
    signed = [sign * each for each in values]
    mean, ends = fmean(signed), interval(signed, comparisons)
    if ends is None:
        return number(mean)
    size = max(map(abs, ends))
    return f"{number(mean, size)} ({number(ends[0], size)} to {number(ends[1], size)})"


@dataclass(frozen=True)
class Confirmation:
    """The start, and then the leaders, each on the same new seeds."""

    trials: list[Trial]

    @property
    def winner(self) -> Trial | None:
        """The one with the best mean. In a tie the starting settings win."""
        scored = [each for each in self.trials if scores_of(each)]
        return max(scored, key=lambda each: fmean(scores_of(each)), default=None)

    def verdict(self, sign: int) -> str:
        (start, *others), winner = self.trials, self.winner
        seeds = counted(len(start.seeds), "new seed")
        if winner is None:
            return f"Every candidate failed on {seeds}."
        own, best = scores_of(start), scores_of(winner)
        if winner is start:
            rivals = [scores_of(each) for each in others if scores_of(each)]
            rest = (
                f", and the best trial {describe(max(rivals, key=fmean), sign)}" if rivals else ""
            )
            return (
                f"Tuning did not help. On {seeds}, the starting settings scored"
                f" {describe(own, sign)}{rest}."
            )
        result = f"On {seeds}, trial {winner.number} scored {describe(best, sign)}"
        if not own:
            return f"{result}. The starting settings failed: {start.error}"
        gains = [one - other for one, other in zip(best, own, strict=True)]
        ends = interval(gains, len(others))
        result += f", and the starting settings {describe(own, sign)}."
        result += f" The gain is {describe(gains, comparisons=len(others))}."
        if ends is not None and ends[0] > 0:
            return f"Tuning helped. {result}"
        return f"Tuning did not clearly help. {result} More confirm_seeds may settle it."
