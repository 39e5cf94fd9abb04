"""Whole seconds of each feature, on a small and a large input: `python -m benchmarks.features`.

Each is run once through the command line, and once through Python in a process that has its
imports. The small input shows the cost of starting, and the large one that of running.
"""

import argparse
import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

import briskrl
from benchmarks.workloads import ROOT

SMALL = 4096  # frames
_CLONED = "env=Acrobot-v1 dataset.path={folder}/steps.npz"
# A name, its settings, and the frames of the large input. Some use an earlier one's run.
TRAINING = {
    "ppo": ("env=Acrobot-v1", 200_000),
    "a2c": ("env=Acrobot-v1 algorithm=a2c", 200_000),
    "impala": ("env=Acrobot-v1 algorithm=impala", 200_000),
    "dqn": ("env=Acrobot-v1 algorithm=dqn", 50_000),
    "r2d1": ("env=Acrobot-v1 algorithm=r2d1", 20_000),
    "sac": ("env=InvertedPendulum-v5 algorithm=sac", 10_000),
    "td3": ("env=InvertedPendulum-v5 algorithm=td3", 10_000),
    "recurrence": ("env=Acrobot-v1 recurrent=lstm", 100_000),
    "masks": ("env=Taxi-v4", 200_000),
    "Dict observations": ("env=MiniGrid-Empty-5x5-v0", 50_000),
    "tensors": ("env=examples.tensor_envs:Pendulums", 1_000_000),
    "self-play": ("env=openspiel:connect_four", 100_000),
    "alphazero": ("env=openspiel:tic_tac_toe algorithm=alphazero", 20_000),
}
# A name, its settings, and those of the small and of the large input.
OTHERS = {
    "resuming": ("log_dir={folder}/ppo", "num_frames=8192", "num_frames=210000"),
    "mode=eval": ("mode=eval load_path={folder}/ppo", "eval_episodes=5", "eval_episodes=1000"),
    "mode=record": (
        "mode=record load_path={folder}/ppo dataset.path={folder}/steps.npz",
        "eval_episodes=5",
        "eval_episodes=1000",
    ),
    "bc": (f"algorithm=bc {_CLONED}", "num_frames=4096", "num_frames=1000000"),
    "export": ("mode=export", "load_path={folder}/ppo", "load_path={folder}/recurrence"),
}


def by_command(settings: list[str]) -> None:
    subprocess.run([sys.executable, "trainer.py", *settings], **_QUIETLY)


def by_python(settings: list[str]) -> None:
    keywords: dict = {}
    for key, _, value in (each.partition("=") for each in settings):
        section, _, name = key.rpartition(".")
        (keywords.setdefault(section, {}) if section else keywords)[name] = yaml.safe_load(value)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        briskrl.train(**keywords)


_QUIETLY = {"cwd": ROOT, "check": True, "capture_output": True}


def seconds(run, *arguments: object) -> str:
    started = time.perf_counter()
    run(*arguments)
    return f"{time.perf_counter() - started:.1f}"


def main() -> None:
    cases = {
        name: (settings, f"num_frames={SMALL}", f"num_frames={frames}")
        for name, (settings, frames) in TRAINING.items()
    } | OTHERS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=[*cases, "compare"])
    chosen = parser.parse_args().features
    os.environ["WANDB_MODE"] = "offline"
    print("| feature | large input | command, small | large | Python, small | large |")
    print("|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        by_python(["num_frames=1", f"log_dir={scratch}/warm"])
        for name in (each for each in chosen if each in cases):
            settings, *sizes = cases[name]
            cells = []
            for run in (by_command, by_python):
                for size, own in zip(("small", "large"), sizes, strict=True):
                    folder = Path(scratch, run.__name__, size)
                    given = f"log_dir={folder}/{name.split()[0].removeprefix('mode=')}"
                    words = f"{'' if 'log_dir' in settings else given} {settings} {own}"
                    cells.append(seconds(run, words.format(folder=folder).split()))
            print(
                f"| {name} | {sizes[1].replace('{folder}/', '')} | {' | '.join(cells)} |",
                flush=True,
            )
        if "compare" in chosen:
            command = [sys.executable, "-m", "briskrl.compare"]
            folders = f"{scratch}/by_command/small/ppo", scratch
            cells = [
                seconds(lambda x: subprocess.run([*command, x], **_QUIETLY), x) for x in folders
            ]
            print(f"| compare | all of these runs | {' | '.join(cells)} | | |")


if __name__ == "__main__":
    main()
