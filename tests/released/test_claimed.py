"""Release 46944b9 wrote `format_1/claimed`, with `claiming.py`. Never write it again."""

import pytest

from briskrl import UserError
from tests.helpers import checkpoint_of
from tests.released.claiming import SEEN, Claiming
from tests.released.test_format_1 import as_lists, assert_matches, open_copy
from tests.released.witness import answers


def test_a_run_whose_hooks_claimed_keys_loads_and_continues_with_their_values():
    folder, expected = open_copy("claimed")
    assert_matches(answers(Claiming.load_policy(folder)), expected["policy"])
    SEEN.clear()
    for frames in (192, 256):  # the second from a checkpoint of today's format
        Claiming.train(log_dir=folder, num_frames=frames, num_workers=0, num_threads=1)
    assert set(SEEN) == {(0.5, "large")}
    assert_matches(as_lists(checkpoint_of(folder)["agent"]), expected["agent"])
    assert Claiming.train(mode="eval", load_path=folder, use_wandb=False)["eval/episodes"] == 10


def test_a_new_run_of_that_program_is_told_what_to_rename():
    with pytest.raises(UserError, match=r"exploration=0\.1.*rename it"):
        Claiming.train()
