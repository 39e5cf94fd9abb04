"""Compare runs that are killed at random with ones never stopped: `python -m benchmarks.soak`.

Most kills fall in training, and one in five in the start-up of a process. Checkpoints are frequent,
so that many fall in a save. Five runs cover both back ends, with workers and without.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.workloads import ROOT
from briskrl.storage.checkpoints import read_checkpoint
from briskrl.storage.folder import checkpoints_in, read_rows

COMMON = (
    "rollout_steps=32 num_envs=4 ppo_epoch=2 save_interval=128 log_interval=200 use_wandb=false"
    " eval_interval=1500 eval_episodes=2 eval_steps=50 schedule.learning_rate=[[0,1],[1e6,0]]"
)
RUNS = (
    "env=CartPole-v1 recurrent=lstm num_workers=0 success_return=30 failure_buffer.size=50",
    "env=LunarLander-v3 backend=torch num_workers=2",
    "env=Hopper-v5 num_workers=2",
    "env=BipedalWalker-v3 max_episode_steps=200 num_workers=0",
    "experiment=door_key backend=torch num_workers=0 curriculum.window=5 curriculum.threshold=0.2",
)


def start(settings: str, folder: Path, frames: int | str) -> subprocess.Popen:
    words = [*settings.split(), *COMMON.split(), f"num_frames={frames}", f"log_dir={folder}"]
    output = (folder.parent / f"{folder.name}.log").open("a")
    with output:
        return subprocess.Popen(
            [sys.executable, ROOT / "trainer.py", *words], stdout=output, stderr=output
        )


def saved_frames(folder: Path) -> int:
    """Read the newest checkpoint, which raises if it is damaged."""
    return read_checkpoint(folder / "checkpoint.pt")["frames"] if checkpoints_in(folder) else 0


def kill_once(settings: str, folder: Path, generator: random.Random) -> None:
    before, log = saved_frames(folder), folder.parent / f"{folder.name}.log"
    starts = log.read_text().count("writing to") if log.exists() else 0
    process = start(settings, folder, "null")
    if generator.random() < 0.2:
        time.sleep(generator.uniform(1, 4))
    else:
        while log.read_text().count("writing to") == starts and process.poll() is None:
            time.sleep(0.01)
        time.sleep(generator.uniform(0, 0.4))
    process.kill()
    if process.wait() != -9 or saved_frames(folder) < before:
        sys.exit(f"A run failed, or lost its checkpoint:\n{log.read_text()}")


def contents(folder: Path) -> tuple[dict, list[dict]]:
    rows = read_rows(folder / "metrics.jsonl")
    timeless = [{key: row[key] for key in row if not key.startswith("time/")} for row in rows]
    return read_checkpoint(folder / "checkpoint.pt")["agent"], timeless


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills, generator, changed = parser.parse_args().kills // len(RUNS), random.Random(0), 0
    for settings in RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            killed, whole = Path(scratch, "killed"), Path(scratch, "whole")
            for _ in range(kills):
                kill_once(settings, killed, generator)
            if not saved_frames(killed):
                sys.exit(f"Every kill came before the first checkpoint, so none tells: {settings}")
            frames = saved_frames(killed) + 1024
            if any(start(settings, folder, frames).wait() for folder in (killed, whole)):
                sys.exit(f"A run did not finish: {settings}")
            (weights, rows), (expected, expected_rows) = contents(killed), contents(whole)
        is_same = rows == expected_rows and all(
            torch.equal(weights[k], expected[k]) for k in expected
        )
        changed += not is_same
        verdict = "identical" if is_same else "DIFFERENT"
        print(
            f"{kills} kills, {frames:,} frames, {len(rows)} rows: {verdict}  ({settings})",
            flush=True,
        )
    sys.exit(changed)


if __name__ == "__main__":
    main()
