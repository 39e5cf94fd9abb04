"""Statistics over runs, with 95% percentile bootstrap intervals.

Those across tasks follow Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of the
Statistical Precipice". Their bootstrap is stratified: it resamples the runs within each task. Every
task has the same weight, however many runs it has.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from briskrl.studies.results import Numbers

RESAMPLES = 2000
# Of values in rising order, and of weights that sum to 1 over their last axis.
Statistic = Callable[[Numbers, Numbers], Numbers]


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def mean(values: Numbers, weights: Numbers) -> Numbers:
    return weights @ values


def interquartile_mean(values: Numbers, weights: Numbers) -> Numbers:
    """With equal weights it is SciPy's `trim_mean`, which cuts off whole values."""
    cut = len(values) // 4 / len(values)
    kept = np.diff(weights.cumsum(axis=-1).clip(cut, 1 - cut), axis=-1, prepend=cut)
    return kept @ values / (1 - 2 * cut)


STATISTICS: dict[str, Statistic] = {"mean": mean, "IQM": interquartile_mean}


def resampled_weights(sizes: Sequence[int], seed: int = 0) -> Numbers:
    """Return each run's weight, as (1 + RESAMPLES, runs). The first row is the sample itself."""
    generator, strata = np.random.default_rng(seed), []
    for size in sizes:
        counts = generator.multinomial(size, np.full(size, 1 / size), RESAMPLES)
        strata.append(np.vstack([np.ones(size), counts]) / (size * len(sizes)))
    return np.hstack(strata)


def with_interval(estimates: Numbers) -> Numbers:
    """Return the value, low and high, from an estimate for each row of `resampled_weights`."""
    return np.array([estimates[0], *np.quantile(estimates[1:], [0.025, 0.975], axis=0)])


def estimate(tasks: Sequence[Numbers], statistic: Statistic) -> Estimate:
    """Return a statistic of the scores of all runs. `tasks` has each task's."""
    scores, weights = np.concatenate(tasks), resampled_weights(list(map(len, tasks)))
    order = scores.argsort()
    return Estimate(*with_interval(statistic(scores[order], weights[:, order])).tolist())


def probability_of_improvement(tasks: Sequence[Numbers], baseline: Sequence[Numbers]) -> Estimate:
    """Return the chance that a run beats one of the baseline's on a random task. A tie is half."""
    by_task = []
    for number, (ours, theirs) in enumerate(zip(tasks, baseline, strict=True)):
        wins = (np.sign(ours[:, None] - theirs) + 1) / 2
        our_weights = resampled_weights([len(ours)], seed=2 * number)
        their_weights = resampled_weights([len(theirs)], seed=2 * number + 1)
        by_task.append((our_weights @ wins * their_weights).sum(axis=-1))
    return Estimate(*with_interval(np.mean(by_task, axis=0)).tolist())


def performance_profile(tasks: Sequence[Numbers], thresholds: Numbers) -> Numbers:
    """Return the share of runs that score above each threshold, as (3, thresholds)."""
    is_above = np.concatenate(tasks)[:, None] > thresholds
    return with_interval(resampled_weights(list(map(len, tasks))) @ is_above)
