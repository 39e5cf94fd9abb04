"""Learn the published tasks over seeds 1 to 5: `python -m benchmarks.scores FOLDER`.

Runs that have finished are not made again, and the table holds every run that is in the folder.

The settings were tuned on seeds from 11.
"""

import argparse
import contextlib
import io
import math
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.one_core import ONE_CORE
from benchmarks.reaching import FILE, Reaching, Target, learn_with_sb3, seconds_to_reach
from briskrl import train
from briskrl.cores import usable_cores
from briskrl.reporting import plotting
from briskrl.reporting.aggregators import mean_interval
from briskrl.settings.presets import read_preset
from briskrl.storage.folder import read_summary
from briskrl.studies.groups import group_results
from briskrl.studies.results import Result


@dataclass(frozen=True)
class Published:
    cleanrl: float | None  # the training return
    zoo: float  # the return of a greedy evaluation
    is_mujoco: bool = False

    def score(self, arm: str) -> float | None:
        return self.cleanrl if arm.startswith("cleanrl") else self.zoo


# By the name of the preset, whose budget is the smaller of the two published ones.
TASKS = {
    "cartpole": Published(490, 500),
    "acrobot": Published(-86, -73.5),
    "mountain_car": Published(-200, -110),
    "pendulum": Published(None, -172),
    "lunar_lander": Published(None, 242),
    "half_cheetah": Published(1443, 5819, True),
    "hopper": Published(2383, 2410, True),
    "walker": Published(2288, 3479, True),
    "door_key_small": Published(None, 0.964),
    "cartpole_memory": Published(None, 500),
}
ARMS = ("cleanrl", "preset")
SB3_TASKS = ("cartpole", "acrobot", "mountain_car", "pendulum", "lunar_lander")
RAW = {"normalize_obs": False, "normalize_reward": False}
# CleanRL halves the squared error before it applies its coefficient of 0.5.
CLEANRL = {"clip_value": True, "value_loss_coef": 0.25, "schedule": {"learning_rate": "linear"}}
CLEANRL_MUJOCO = {"num_envs": 1, "rollout_steps": 2048, "num_minibatches": 32, "num_frames": 1e6}
CLEANRL_MUJOCO |= {"obs_clip": 10, "reward_clip": 10, "normalize_epsilon": 1e-8}
CLEANRL_MUJOCO |= {"advantage_noise": 0, "log_std_init": 0}
CLEANRL_DISCRETE = {"num_envs": 4, "rollout_steps": 128, "num_minibatches": 4, "ppo_epoch": 4}
CLEANRL_DISCRETE |= {"learning_rate": 2.5e-4, "entropy_coef": 0.01, "num_frames": 5e5, **RAW}


def settings_of(task: str, arm: str) -> dict | None:
    published = TASKS[task]
    if arm == "preset":
        episodes = 16 if published.is_mujoco else 100
        return {"experiment": task, "eval_episodes": episodes, "eval_interval": 10**9}
    if published.cleanrl is None:
        return None
    settings = {"env": read_preset(f"experiment/{task}").settings["env"], "eval_interval": None}
    return settings | CLEANRL | (CLEANRL_MUJOCO if published.is_mujoco else CLEANRL_DISCRETE)


def learn(folder: Path, task: str, arm: str, seed: int) -> None:
    log_dir, score = folder / task / arm / str(seed), TASKS[task].score(arm)
    if arm == "sb3":
        learn_with_sb3(log_dir, task, score, seed)
        return
    own = {"seed": seed, "log_dir": log_dir, "callbacks": [Reaching(Target(score, log_dir))]}
    with contextlib.redirect_stdout(io.StringIO()):
        train(**settings_of(task, arm), **ONE_CORE, **own, log_interval=2000)


def late_return(result: Result) -> float:
    """The mean training return of the reports in the last 5% of the frames."""
    frames, returns = result.curve("train/return", "frames")
    return float(returns[frames >= 0.95 * frames[-1]].mean())


def duration(result: Result) -> float:
    """Wall seconds at the run's median pace, so that a spell of other work does not count."""
    frames, seconds = result.curve("time/seconds", "frames")
    return float(np.median(np.diff(seconds) / np.diff(frames)) * frames[-1])


def interval(values: Sequence[float]) -> str:
    mean, (_, high) = np.mean(values), mean_interval(values)
    digits = 3 if abs(mean) < 2 else 0 if abs(mean) > 1000 else 1
    return f"{mean:,.{digits}f} ± {high - mean:,.{digits}f}"


def against(values: Sequence[float], published: float) -> str:
    """Return the published figure, and say so if the mean falls short of it."""
    if np.mean(values) >= published:
        return f"{published:,}"
    _, high = mean_interval(values)
    return f"{published:,}: short" + (", within noise" if high >= published else "")


def cell(values: Sequence[float], published: float | None = None) -> str:
    return f"{interval(values)} | {'' if published is None else against(values, published)}"


def time_to_reach(folders: Sequence[Path]) -> str:
    """Return the median over seeds, in which one that never gets there counts as the slowest."""
    if not folders:
        return ""
    seconds = list(map(seconds_to_reach, folders))
    reached, median = sum(map(math.isfinite, seconds)), np.median(seconds)
    text = "never" if math.isinf(median) else f"{median:.{int(median < 10)}f}"
    return text if reached == len(seconds) else f"{text} ({reached} of {len(seconds)})"


def row(folder: Path, task: str, arm: str, results: list[Result]) -> str:
    published, greedy, sb3 = TASKS[task], "|", []
    if arm == "preset":
        returns = [read_summary(each.folder)["eval/return"] for each in results]
        greedy = cell(returns, published.zoo)
        sb3 = [each.parent for each in (folder / task / "sb3").glob(f"*/{FILE}")]
    cells = (
        *(task, arm, f"{results[0].settings['num_frames']:,}", str(len(results))),
        cell(list(map(late_return, results)), published.cleanrl),
        greedy,
        f"{np.median(list(map(duration, results))):.0f}",
        time_to_reach([each.folder for each in results]),
        time_to_reach(sb3),
    )
    return f"| {' | '.join(cells)} |".replace("|  |", "| |")


def report(folder: Path) -> None:
    scores = "task | settings | frames | seeds | training | CleanRL | greedy | RL Zoo"
    print(f"| {scores} | seconds | to the score | SB3's |")
    print("|---|---|--:|--:|--:|---|--:|---|--:|--:|--:|")
    with plotting.new_figure(13, 5.4) as figure:
        figure.set_layout_engine("constrained")
        lines = {}
        for axis, task in zip(figure.subplots(2, 5).flat, TASKS, strict=True):
            for colour, arm in enumerate(ARMS):
                found = [Result.read(each) for each in sorted((folder / task / arm).glob("[0-9]"))]
                if len(results := [each for each in found if each.status == "finished"]) < 2:
                    continue
                print(row(folder, task, arm, results))
                (group,) = group_results(results, "train/return", "folder")
                x, mean, low, high = group.band("frames")
                (lines[arm],) = axis.plot(x, mean, color=f"C{colour}", linewidth=1)
                axis.fill_between(x, low, high, color=f"C{colour}", alpha=0.2, linewidth=0)
            axis.set_title(task)
            plotting.count_axis(axis)
        figure.supylabel("training return")
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=5, frameon=False)
        figure.savefig(folder / "scores.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--arms", nargs="*", choices=(*ARMS, "sb3"), default=(*ARMS, "sb3"))
    parser.add_argument("--seeds", nargs="*", type=int, default=range(1, 6))
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(learn, options.folder, task, arm, seed)
            for task in options.tasks
            for arm in options.arms
            for seed in options.seeds
            if (task in SB3_TASKS if arm == "sb3" else settings_of(task, arm))
        ]
        for job in jobs:
            job.result()
    report(options.folder)


if __name__ == "__main__":
    main()
