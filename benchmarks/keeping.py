"""Do the defaults keep what they have learnt? `python -m benchmarks.keeping FOLDER`.

Each task is given only its budget, and is evaluated ten times. The table counts the runs in which
three things hold: the last evaluation is within 10% of the best; the folder's policy, on fresh
episodes, is within 10% of that best evaluation; and it is within 5% of the better of the last
policy and best.pt there. The best of ten noisy figures is too high, so the second is the harder.
Runs that have finished are not made again.
"""

import argparse
import contextlib
import io
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
import yaml

from benchmarks.one_core import ONE_CORE
from briskrl import train
from briskrl.cores import usable_cores
from briskrl.storage.folder import BEST, CHECKPOINT

# By name: the frames, and any further settings. Short episodes get more of them in a pass.
MANY = {"eval_episodes": 128, "eval_num_envs": 32}
TASKS: dict[str, tuple[int, dict]] = {
    "CartPole-v1": (300_000, {}),
    "CartPole-v1, async": (200_000, {"sampler": "async", "num_workers": 1}),
    "Acrobot-v1": (100_000, {}),
    "MountainCar-v0": (150_000, {}),
    "Pendulum-v1": (200_000, {}),
    "FrozenLake-v1": (100_000, MANY),
    "Taxi-v4": (150_000, {}),
    "MiniGrid-Empty-Random-5x5-v0": (40_000, {}),
    "InvertedPendulum-v5": (150_000, {"eval_episodes": 16}),
    "InvertedDoublePendulum-v5": (200_000, {"eval_episodes": 16}),
    "Reacher-v5": (150_000, {}),
    "LunarLander-v3": (300_000, {}),
    "Hopper-v5": (300_000, {"eval_episodes": 16}),
}


FRESH = {"mode": "eval", "eval_episodes": 256, "eval_num_envs": 32, "seed": 1000}


def learn(folder: Path, task: str, seed: int, changes: dict) -> dict[str, float]:
    """Return one run's cells of the table."""
    frames, own = TASKS[task]
    settings = {"eval_interval": frames // 10, "eval_episodes": 32, "eval_num_envs": 32}
    settings |= {"env": task.partition(",")[0], "num_frames": frames, "log_interval": 2000}
    log_dir = folder / task / str(seed)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        summary = train(**ONE_CORE | settings | own | changes, seed=seed, log_dir=log_dir)
        last, best = summary["eval/return"], summary["best"]
        files = (CHECKPOINT,) if last == best else (CHECKPOINT, BEST)
        fresh = {name: evaluate(log_dir / name) for name in files}
    own, better = fresh[summary["policy"]], max(fresh.values())
    return {
        "last": last,
        "best": best,
        "the folder's": own,
        "last is near best": is_near(last, best, 0.1),
        "the folder's is near best": is_near(own, best, 0.1),
        "the folder's is the better": is_near(own, better, 0.05),
    }


def is_near(score: float, best: float, share: float) -> bool:
    return bool(best - score <= share * abs(best))


def evaluate(checkpoint: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return train(**ONE_CORE, **FRESH, load_path=checkpoint, log_dir=folder)["eval/return"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="*", type=int, default=range(1, 6))
    parser.add_argument("--jobs", type=int, default=usable_cores())
    parser.add_argument("--set", type=yaml.safe_load, default={}, help="such as '{gamma: 0.9}'")
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = {
            task: [pool.submit(learn, options.folder, task, n, options.set) for n in options.seeds]
            for task in options.tasks
        }
        runs = {task: pd.DataFrame(job.result() for job in own) for task, own in jobs.items()}
    table = pd.concat(runs).groupby(level=0, sort=False)
    counts = table.sum().iloc[:, 3:]
    print(table.mean().iloc[:, :3].join(counts).to_string(float_format="{:.4g}".format))
    print(f"\nOf all {len(jobs) * len(options.seeds)} runs:\n{counts.sum().to_string()}")


if __name__ == "__main__":
    main()
