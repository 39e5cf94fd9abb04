"""Version 0.2.0 wrote the finished run in `format_2`. Never write it again.

It has what format 1 lacks: a verdict, a callback's attributes, and infos in its replay buffer.
"""

import json
import shutil
from pathlib import Path

from briskrl import train
from briskrl.storage.verdict import read_verdict
from tests.released.test_format_1 import assert_matches
from tests.released.test_other_algorithms import outcome, values
from tests.released.witness import Tally

SAVED = Path(__file__).parent / "format_2" / "dqn"


def extend(folder):
    """Return what the run has learnt and counted after some more frames."""
    tally = Tally()
    own = {"num_frames": 96, "callbacks": [tally], "resume_ignore": ["code"]}
    train(config_file=folder / "config.yaml", log_dir=folder, **own)
    return outcome(folder) | {"tally": vars(tally)}


def test_a_finished_run_keeps_its_result_and_is_extended_as_in_its_release():
    folder = shutil.copytree(SAVED, Path("dqn"))
    expected = json.loads((folder / "expected.json").read_text())
    assert_matches(read_verdict(folder)._asdict(), expected["verdict"])
    assert_matches(values(folder), expected["values"])
    assert_matches(extend(folder), expected["continued"])
