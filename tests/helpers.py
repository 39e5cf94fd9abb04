"""What many tests share."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch

from briskrl import Callback, Trainer
from briskrl.storage.checkpoints import read_checkpoint
from tests.forks import TRAINERS

ROOT = Path(__file__).parent.parent
QUICK = {
    "num_envs": 4,
    "rollout_steps": 32,
    "ppo_epoch": 2,
    "num_frames": 512,
    "num_workers": 0,
    "num_threads": 1,
    "eval_interval": None,
    "use_wandb": False,
    "html_report": False,
    "device": "cpu",
}


def arguments(**settings):
    """Return QUICK and the settings as a command line's arguments."""
    words = {"None": "null", "True": "true", "False": "false"}
    return [f"{key}={words.get(str(value), value)}" for key, value in (QUICK | settings).items()]


def command(*args, script=ROOT / "trainer.py"):
    return [sys.executable, str(script), *map(str, args)]


def run_cli(*args, script=ROOT / "trainer.py", **options):
    options = {"capture_output": True, "text": True, "timeout": 180} | options
    return subprocess.run(command(*args, script=script), check=False, **options)


def start_forked(*args, script=ROOT / "trainer.py", **options):
    """Start a command in a process that has imported torch and briskrl already."""
    return TRAINERS.popen(command(*args, script=script), **options)


def run_forked(*args, **options):
    """As `run_cli`, and seconds sooner, where the test is not about the start of the process."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with start_forked(*args, **pipes | options) as process:
        try:
            output, errors = process.communicate(timeout=180)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def rows(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def timeless_rows(folder):
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in rows(folder)]


def summary_of(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def checkpoint_of(folder):
    return read_checkpoint(Path(folder) / "checkpoint.pt")


def have_same_weights(first, second):
    """Whether two runs end with the same weights and normalisers, bit for bit."""
    ours, theirs = checkpoint_of(first)["agent"], checkpoint_of(second)["agent"]
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


class Watch(Callback):
    """Keeps the episodes, the updates' metrics and the run."""

    def __init__(self):
        self.episodes, self.updates = [], []

    def on_start(self, run):
        self.run = run

    def on_episode(self, run, episode):
        self.episodes.append(episode)

    def on_update(self, run, metrics):
        self.updates.append(metrics)


class Crash(Exception):
    pass


class CrashAt(Callback):
    def __init__(self, frames):
        self.frames = frames

    def on_update(self, run):
        if run.frames >= self.frames:
            raise Crash


class KillAt(CrashAt):
    """Ends the process's part of a run as a kill would: with nothing saved on the way out."""

    def on_update(self, run):
        if run.frames >= self.frames:
            run._checkpointer.save = lambda path: None
            raise Crash


def with_loss(loss):
    class WithLoss(Trainer):
        @classmethod
        def build_ppo(cls):
            return super().build_ppo(loss=loss)

    return WithLoss
