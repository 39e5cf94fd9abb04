"""What PPO scores with only `env` and a budget: `python -m benchmarks.defaults STUDY FOLDER`.

Runs that have finished are not made again.

The settings were tuned on seeds from 101.
"""

import argparse
import contextlib
import io
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.one_core import ONE_CORE
from benchmarks.scores import against, interval
from briskrl import train
from briskrl.cores import usable_cores
from briskrl.studies.results import Result

PASS_INTERVAL = 100_000
SMALL_TASKS = (
    *("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"),
    *("LunarLander-v3", "LunarLanderContinuous-v3", "BipedalWalker-v3"),
)
TIANSHOU = {"HalfCheetah-v4": 5784, "Hopper-v4": 2609, "Walker2d-v4": 3589}
AUTO_OFF = {"schedule": {"learning_rate": "constant"}, "log_std_init": 0, "advantage_noise": 0}
ARMS = {"defaults": {}, "without auto": AUTO_OFF}


def learn(log_dir: Path, settings: dict) -> np.ndarray:
    """Return the mean return of each evaluation pass."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        train(**settings, **ONE_CORE, eval_interval=PASS_INTERVAL, log_dir=log_dir)
    frames, returns = Result.read(log_dir).curve("eval/return", "frames")
    return returns[frames >= PASS_INTERVAL]


def small(pool: ProcessPoolExecutor, folder: Path, tasks: list[str], seeds: list[int]) -> None:
    jobs = {}
    for env in tasks:
        episodes = 8 if env.startswith("Bipedal") else 64
        task = {"env": env, "num_frames": 300_000, "eval_episodes": episodes}
        for arm, changes in ARMS.items():
            jobs[env, arm] = [
                pool.submit(learn, folder / env / arm / str(n), task | changes | {"seed": n})
                for n in seeds
            ]
    print("| task | 100,000 frames | without `auto` | 300,000 frames | without `auto` |")
    print("|---|--:|--:|--:|--:|")
    for env in tasks:
        passes = [np.array([job.result() for job in jobs[env, arm]]) for arm in ARMS]
        cells = [interval(each[:, index]) for index in (0, -1) for each in passes]
        print(f"| {env} | {' | '.join(cells)} |", flush=True)


def mujoco(pool: ProcessPoolExecutor, folder: Path, tasks: list[str], seeds: list[int]) -> None:
    task = {"num_frames": 1_000_000, "eval_episodes": 10, "eval_num_envs": 10}
    jobs = {
        env: [
            pool.submit(learn, folder / env / str(n), task | {"env": env, "seed": n}) for n in seeds
        ]
        for env in tasks
    }
    print("| task | last pass | by seed | best pass | Tianshou |\n|---|--:|---|--:|---|")
    for env in tasks:
        passes = np.array([job.result() for job in jobs[env]])
        last, best = passes[:, -1], passes[:, passes.mean(axis=0).argmax()]
        by_seed = "; ".join(f"{each:,.0f}" for each in last)
        cells = (env, interval(last), by_seed, interval(best), against(best, TIANSHOU[env]))
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    studies = {"small": (small, SMALL_TASKS), "mujoco": (mujoco, TIANSHOU)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="*", help="some of the study's tasks; default all")
    parser.add_argument("--seeds", nargs="*", type=int, default=[1, 2, 3, 4, 5])
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()
    study, tasks = studies[options.study]
    if unknown := set(options.tasks or ()) - set(tasks):
        parser.error(f"the study has no task named {', '.join(unknown)}")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        study(pool, options.folder, options.tasks or list(tasks), options.seeds)


if __name__ == "__main__":
    main()
