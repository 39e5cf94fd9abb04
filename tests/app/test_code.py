"""A run knows its code, so no result is passed off as that of other code."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

import gymnasium as gym
import pytest

from briskrl import Callback, UserError
from briskrl.fingerprints import fingerprint
from briskrl.imports import locate
from briskrl.storage.checkpoints import read_checkpoint
from tests.app.test_provenance import table
from tests.helpers import Crash, CrashAt

SOURCE = '''
import time
import numpy as np
import helpers_of_mine
from tests.tasks import Task

SCALE, STARTED = 10, time.time()
TABLE = {"bonus": 0}

def unused():
    return 1

def shaped(reward, shift=0):
    from lazy_of_mine import same
    return same(helpers_of_mine.halved(reward * SCALE)) + shift + TABLE["bonus"] + 0 * STARTED

class Mine(Task):
    """Pays."""
    cost = 0
    made_at = time.time()

    def pay(self, action: int) -> float:
        return shaped(1) - self.cost  # the reward

Mine.extra = 4
'''
FILES = {
    "mine.py": SOURCE,
    "helpers_of_mine.py": "def halved(x): return x / 2\ndef other(): return 3\n",
    "lazy_of_mine.py": "def same(x): return +x\n",
}


@pytest.fixture
def edit(monkeypatch):
    """Write the files with one change, and have them imported anew."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(Path.cwd())

    def forget():
        for name in FILES:
            sys.modules.pop(name.removesuffix(".py"), None)

    def edit(old="", new=""):
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            Path(name).write_text(text.replace(old, new, 1))
        forget()

    yield edit
    forget()


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("# the reward", "# another comment", False),
        ('"""Pays."""', '"""Pays\n    well."""', False),
        ("action: int) -> float", "action)", False),
        ("return 1", "return 2", False),
        ("return 3", "return 4", False),
        ("import time\n", "\n\nimport time\n", False),
        ("shaped(1)", "shaped( 1 )", False),
        ("shaped(1)", "shaped(2)", True),
        ("= 10,", "= 11,", True),
        ('"bonus": 0', '"bonus": 1', True),
        ("shift=0", "shift=1", True),
        ("cost = 0", "cost = 1", True),
        ("x / 2", "x / 3", True),
        ("+x", "-x", True),
        ("extra = 4", "extra = 5", True),
    ],
)
def test_a_fingerprint_follows_what_is_used_and_not_how_it_is_written(edit, old, new, matters):
    edit()
    before = fingerprint(locate("mine:Mine"))
    edit(old, new)
    assert (fingerprint(locate("mine:Mine")) != before) == matters


def test_lambdas_on_one_line_and_closures_are_told_apart():
    first, second = (lambda: 1), (lambda: 2)
    scaled = [(lambda factor: lambda x: factor * x)(each) for each in (1, 2, 2)]
    assert len({fingerprint(each) for each in (first, second, *scaled)}) == 4


def test_of_parsed_arguments_only_those_that_are_read_count():
    def digest(**given):
        args = argparse.Namespace(**{"scale": 1, "plot": False, "run": 0} | given)
        return fingerprint(lambda reward: reward * args.scale)

    assert digest() == digest(plot=True, run=1) != digest(scale=2)


def test_the_arguments_of_an_object_count_whatever_it_calls_itself():
    class Bonus:
        def __init__(this, size):
            this.twice = 2 * size

    assert fingerprint(Bonus(1)) == fingerprint(Bonus(1)) != fingerprint(Bonus(2))


def test_the_arguments_of_a_registered_id_count(fit, monkeypatch):
    def register(g):
        spec = dataclasses.replace(gym.spec("Pendulum-v1"), id="Mine-v0", kwargs={"g": g})
        monkeypatch.setitem(gym.registry, "Mine-v0", spec)

    register(1.0)
    fit(env="Mine-v0", log_dir="a")
    register(2.0)
    with pytest.raises(UserError, match="other code for: the arguments that env is registered"):
        fit(env="Mine-v0", log_dir="a")


class Noise(Callback):
    def __init__(self, size, path=None):
        self.sizes, self.path, self.calls = [size], path, 0

    def on_update(self, run):
        self.calls += 1
        run.agent.actor[0].bias.data.add_(self.sizes[0])


@pytest.mark.slow
def test_a_callbacks_arguments_make_a_method_and_its_state_and_labels_do_not(fit):
    for size in (0.0, 5.0):
        noise = Noise(size)
        for seed in (1, 2):
            noise.path = f"{seed}.csv"
            fit(callbacks=[noise], seed=seed, log_dir=f"runs/{size}/{seed}", num_frames=256)
    assert list(table().values()) == [2, 2]
    with pytest.raises(UserError, match="other code for: the arguments of Noise"):
        fit(callbacks=[Noise(5.0)], seed=1, log_dir="runs/0.0/1", num_frames=256)


OWN = {"env": "mine:Mine", "eval_interval": 256, "eval_episodes": 1}
LOWER = "= 10,", "= 2,"


def test_a_finished_run_is_refused_after_an_edit_and_is_kept(fit, edit):
    edit()
    first = fit(**OWN, log_dir="a")
    files = {path: path.read_bytes() for path in Path("a").glob("[!.]*")}
    edit("return 1", "return 2")
    assert fit(**OWN, log_dir="a") == first
    edit(*LOWER)
    with pytest.raises(UserError, match=r"finished with other code for: env\..*resume_ignore"):
        fit(**OWN, log_dir="a")
    assert fit(**OWN, log_dir="a", resume_ignore=["code"]) == first
    assert files == {path: path.read_bytes() for path in Path("a").glob("[!.]*")}


@pytest.mark.slow
def test_an_extended_run_records_the_edit_scores_afresh_and_keeps_the_old_result(fit, edit):
    edit()
    old = fit(**OWN, log_dir="runs/extended", seed=1)["best"]
    fit(**OWN, log_dir="runs/old", seed=2, num_frames=1024)
    last = Path("runs/extended/checkpoint.pt").read_bytes()
    edit(*LOWER)
    new = fit(**OWN, log_dir="runs/extended", seed=1, num_frames=1024, save_interval=128)
    assert new["best"] == new["policy/score"] == old / 5
    assert read_checkpoint(Path("runs/extended/best-512.pt"))["best"] == old
    assert Path("runs/extended/checkpoint-512.pt").read_bytes() == last
    (earlier,) = json.loads(Path("runs/extended/provenance.json").read_text())["earlier"]
    assert (earlier["until_frames"], earlier["changed"]) == (512, ["env"])
    fit(**OWN, log_dir="runs/new", seed=3, num_frames=1024)
    assert list(table().values()) == [1, 1, 1]


def test_other_callbacks_leave_the_score_of_an_unfinished_run(fit, edit, capsys):
    edit()
    for frames in (384, 512):
        with pytest.raises(Crash):
            fit(**OWN, log_dir="a", callbacks=[CrashAt(frames)])
    fit(**OWN, log_dir="a", callbacks=[])
    assert "afresh" not in capsys.readouterr().err and not list(Path("a").glob("best-*"))
