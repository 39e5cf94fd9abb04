"""A default changes only together with the migration that keeps stored runs as they were.

`defaults.json` has, for each format, the value of a key that a run's settings lack. Format 1 lists
only where it differs from format 2. Never edit a value there.
"""

import json
from pathlib import Path

import pytest

from briskrl import UserError, train
from briskrl.app.schema import DEFAULTS
from briskrl.migrations import FORMAT, former_defaults
from tests.helpers import ROOT, checkpoint_of

PINNED = json.loads((Path(__file__).parent / "defaults.json").read_text())


def mismatches(version, defaults):
    pinned = {}
    for each in range(FORMAT, version - 1, -1):
        pinned |= PINNED[str(each)]
    read_as = defaults | former_defaults(version)
    return {key for key in read_as if read_as[key] != pinned.get(key, "not pinned")}


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_key_that_a_stored_run_lacks_has_the_value_that_it_had(version):
    assert not mismatches(version, DEFAULTS), (
        "For a changed default, put the old one in FORMER_DEFAULTS. For a new key, pin the value"
        " that gives the old behaviour, and put that there too if it is not the default."
    )


def test_a_changed_default_and_a_new_key_are_both_caught():
    assert mismatches(FORMAT, DEFAULTS | {"gamma": 0.9, "new": 1}) == {"gamma", "new"}


def test_the_command_of_a_changed_preset_continues_its_old_run():
    quick = {"log_dir": "a", "eval_interval": None, "use_wandb": False}
    train(config_file=ROOT / "benchmarks/zoo_mountain_car.yaml", num_frames=16, **quick)
    assert train(experiment="mountain_car_continuous", num_frames=32, **quick)["frames"] == 32
    assert checkpoint_of("a")["settings"]["exploration"] == "gsde"
    with pytest.raises(UserError, match="exploration"):
        train(exploration="colored", num_frames=48, **quick)
