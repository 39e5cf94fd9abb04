"""Release 46944b9 wrote these folders in `format_1`. Never write them again.

Each was copied from a run in progress, just after a save and between two reports. Its
`expected.json` holds what that release gave for the copy, and for its continuation.
"""

import shutil

import numpy as np
import pytest

from briskrl import load_policy, train
from tests.helpers import checkpoint_of, rows, timeless_rows
from tests.released.test_format_1 import SAVED, as_lists, assert_matches, open_copy, steps_of

NAMES = ["prioritized_dqn", "sac", "pool", "alphazero", "gail", "rnd"]


def values(folder):
    """Return each policy's values of some fixed observations."""
    loaded, found = load_policy(folder), []
    for policy in getattr(loaded, "policies", {"": loaded}).values():
        policy.observation_space.seed(0)
        observations = [policy.observation_space.sample() for _ in range(3)]
        found += [float(np.ravel(policy.value(each))[0]) for each in observations]
    return found


def outcome(folder):
    checkpoint = checkpoint_of(folder)
    return {
        "frames": checkpoint["frames"],
        "steps": steps_of(checkpoint),
        "rows": timeless_rows(folder),
        "agent": as_lists(checkpoint["agent"]),
    }


@pytest.mark.parametrize("name", NAMES)
def test_the_saved_policy_gives_the_same_values(name):
    folder, expected = open_copy(name)
    assert_matches(values(folder), expected["values"])


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_run_continues_as_it_did_in_its_release(name, capsys):
    folder, expected = open_copy(name)
    shutil.copy(SAVED / "gail" / "demonstrations.npz", ".")
    summary = train(config_file=folder / "config.yaml", log_dir=folder)
    messages = capsys.readouterr().err
    assert summary["status"] == "finished"
    assert f"from {expected['frames']:,} frames" in messages and "fresh" not in messages
    earlier = rows(SAVED / name)
    assert earlier and rows(folder)[: len(earlier)] == earlier
    assert_matches(outcome(folder), expected["continued"])
