"""The statistics against plain references."""

import numpy as np
import pytest
from scipy.stats import mannwhitneyu, trim_mean

from briskrl.studies.statistics import (
    estimate,
    interquartile_mean,
    mean,
    performance_profile,
    probability_of_improvement,
)


def plain_interval(statistic, *samples):
    """Resample each task's runs, one resample at a time."""
    rng = np.random.default_rng(1)

    def resampled(tasks):
        return [rng.choice(task, len(task)) for task in tasks]

    values = [statistic(*map(resampled, samples)) for _ in range(2000)]
    return np.quantile(values, [0.025, 0.975])


@pytest.mark.parametrize(("tasks", "runs"), [(1, 1), (1, 2), (1, 7), (2, 3), (3, 5), (4, 10)])
def test_the_interquartile_mean_is_scipys(tasks, runs):
    scores = np.random.default_rng(runs).normal(size=(tasks, runs))
    assert estimate(scores, interquartile_mean).value == pytest.approx(
        trim_mean(scores, 0.25, None)
    )


def test_the_interval_of_a_large_sample_is_the_normal_one():
    values = np.random.default_rng(0).normal(size=400)
    value, low, high = estimate([values], mean)
    assert (value - low, high - value) == pytest.approx([1.96 * values.std() / 20] * 2, rel=0.1)


def test_the_bootstrap_is_stratified():
    scores = np.random.default_rng(0).normal(size=(4, 8)) + np.arange(4)[:, None]
    expected = plain_interval(lambda tasks: trim_mean(np.concatenate(tasks), 0.25), scores)
    assert estimate(scores, interquartile_mean)[1:] == pytest.approx(expected, abs=0.05)
    assert estimate([np.zeros(5), np.ones(5)], mean) == pytest.approx((0.5, 0.5, 0.5))


def test_a_task_with_more_runs_has_no_more_weight():
    tasks = [np.zeros(30), np.ones(2)]
    assert estimate(tasks, mean).value == pytest.approx(0.5)
    assert estimate(tasks, interquartile_mean).value == pytest.approx(0.5)
    assert performance_profile(tasks, np.array([-1, 0, 1]))[0] == pytest.approx([1, 0.5, 0])


def test_the_probability_of_improvement_is_mann_and_whitneys():
    rng = np.random.default_rng(0)
    ours, theirs = rng.integers(5, size=(3, 6)) + 1.0, rng.integers(5, size=(3, 9)) + 0.0
    found = probability_of_improvement(ours, theirs)
    assert found.value == pytest.approx(mannwhitneyu(ours, theirs, axis=1).statistic.mean() / 54)

    def plain(first, second):
        pairs = zip(first, second, strict=True)
        return np.mean([(a[:, None] > b).mean() + (a[:, None] == b).mean() / 2 for a, b in pairs])

    assert found[1:] == pytest.approx(plain_interval(plain, ours, theirs), abs=0.02)
