"""A short version of `python -m benchmarks.soak`."""

import random

import pytest

from benchmarks import soak


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "endings"),
    [
        ("DQN with priorities", ["step", "SIGKILL", "on_update"]),
        ("a game with a pool", ["on_update", "evaluate", "two SIGINTs", "write"]),
    ],
)
def test_a_run_that_is_ended_at_random_moments_equals_an_unbroken_one(tmp_path, family, endings):
    assert soak.soak(tmp_path, family, endings, random.Random(0)) > 1000
