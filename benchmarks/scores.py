"""Learn the published tasks over seeds 1 to 5: `python -m benchmarks.scores FOLDER`.

Runs that have finished are not made again, and the table holds every run that is in the folder.
"""

import argparse
import contextlib
import io
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from briskrl import train
from briskrl.cores import usable_cores
from briskrl.reporting import pages
from briskrl.reporting.aggregators import mean_interval
from briskrl.reporting.comparison import STATISTICS, Result, group_results
from briskrl.settings.groups import read_choice
from briskrl.storage.folder import read_summary


@dataclass(frozen=True)
class Published:
    cleanrl: float | None  # the training return
    zoo: float  # the return of a greedy evaluation
    is_mujoco: bool = False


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
ARMS = ("cleanrl", "cleanrl, torch", "preset", "defaults", "sb3's defaults")
RAW = {"normalize_obs": False, "normalize_reward": False}
# CleanRL halves the squared error before it applies its coefficient of 0.5.
CLEANRL = {"clip_value": True, "value_loss_coef": 0.25, "schedule": {"learning_rate": "linear"}}
CLEANRL_MUJOCO = {"num_envs": 1, "rollout_steps": 2048, "num_minibatches": 32, "num_frames": 1e6}
CLEANRL_MUJOCO |= {"obs_clip": 10, "reward_clip": 10, "normalize_epsilon": 1e-8}
CLEANRL_MUJOCO |= {"advantage_noise": 0}
CLEANRL_DISCRETE = {"num_envs": 4, "rollout_steps": 128, "num_minibatches": 4, "ppo_epoch": 4}
CLEANRL_DISCRETE |= {"learning_rate": 2.5e-4, "entropy_coef": 0.01, "num_frames": 5e5, **RAW}
DEFAULTS_BUDGET = 100_000


def settings_of(task: str, arm: str) -> dict | None:
    published, preset = TASKS[task], read_choice("experiment", task)
    env = {"env": preset["env"]}
    if arm == "preset":
        return {"experiment": task}
    if arm == "cleanrl" and published.cleanrl is not None:
        return env | CLEANRL | (CLEANRL_MUJOCO if published.is_mujoco else CLEANRL_DISCRETE)
    if arm == "cleanrl, torch" and task == "acrobot":
        return env | CLEANRL | CLEANRL_DISCRETE | {"backend": "torch"}
    if not arm.endswith("defaults") or task in ("cartpole_memory", "door_key_small"):
        return None  # neither's defaults have memory, and SB3 needs a wrapper for MiniGrid
    sb3 = {"num_envs": 1, "rollout_steps": 2048, **RAW} if arm != "defaults" else {}
    return env | sb3 | {"num_frames": min(DEFAULTS_BUDGET, preset["num_frames"])}


def learn(folder: Path, task: str, arm: str, seed: int) -> None:
    quiet = {"use_wandb": False, "html_report": False, "num_workers": 0, "num_threads": 1}
    passes: dict = {"eval_episodes": 16 if TASKS[task].is_mujoco else 100}
    passes["eval_interval"] = 10**9 if arm == "preset" else None
    with contextlib.redirect_stdout(io.StringIO()):
        log_dir = folder / task / arm / str(seed)
        train(
            **settings_of(task, arm),
            **quiet,
            **passes,
            log_interval=2000,
            seed=seed,
            log_dir=log_dir,
        )


def late_return(result: Result) -> float:
    """The mean training return of the reports in the last 5% of the frames."""
    frames, returns = result.curve("train/return", "frames")
    return float(returns[frames >= 0.95 * frames[-1]].mean())


def duration(result: Result) -> float:
    """Wall seconds at the run's median pace, so that a spell of other work does not count."""
    frames, seconds = result.curve("time/seconds", "frames")
    return float(np.median(np.diff(seconds) / np.diff(frames)) * frames[-1])


def cell(values: list[float], published: float | None = None) -> str:
    mean, (_, high) = np.mean(values), mean_interval(values)
    digits = 3 if abs(mean) < 2 else 0 if abs(mean) > 1000 else 1
    text = f"{mean:,.{digits}f} ± {high - mean:,.{digits}f}"
    if published is None:
        return f"{text} |"
    verdict = "" if mean >= published else ": short" + ", within noise" * bool(high >= published)
    return f"{text} | {published:,}{verdict}"


def report(folder: Path) -> None:
    print("| task | settings | frames | seeds | training | CleanRL | greedy | RL Zoo | seconds |")
    print("|---|---|--:|--:|--:|---|--:|---|--:|")
    with pages.new_figure(13, 5.4) as figure:
        figure.set_layout_engine("constrained")
        lines = {}
        for axis, (task, published) in zip(figure.subplots(2, 5).flat, TASKS.items(), strict=True):
            for colour, arm in enumerate(ARMS):
                found = [Result.read(each) for each in sorted((folder / task / arm).glob("[0-9]"))]
                if len(results := [each for each in found if each.status == "finished"]) < 2:
                    continue
                summaries = [read_summary(each.folder) for each in results]
                is_published = not arm.endswith("defaults")
                training = cell(
                    list(map(late_return, results)), published.cleanrl if is_published else None
                )
                greedy = (
                    cell([s["eval/return"] for s in summaries], published.zoo)
                    if arm == "preset"
                    else "|"
                )
                seconds = np.median(list(map(duration, results)))
                cells = (
                    task,
                    arm,
                    f"{results[0].settings['num_frames']:,}",
                    len(results),
                    training,
                    greedy,
                )
                print(f"| {' | '.join(map(str, cells))} | {seconds:.0f} |")
                (group,) = group_results(results, "train/return", "folder")
                x, mean, low, high = group.band("frames", STATISTICS["mean"])
                (lines[arm],) = axis.plot(x, mean, color=f"C{colour}", linewidth=1)
                axis.fill_between(x, low, high, color=f"C{colour}", alpha=0.2, linewidth=0)
            axis.set_title(task)
            pages.count_axis(axis)
        figure.supylabel("training return")
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=5, frameon=False)
        figure.savefig(folder / "scores.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=ARMS)
    parser.add_argument("--seeds", nargs="*", type=int, default=range(1, 6))
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(learn, options.folder, task, arm, seed)
            for task in options.tasks
            for arm in options.arms
            for seed in options.seeds
            if settings_of(task, arm)
        ]
        for job in jobs:
            job.result()
    report(options.folder)


if __name__ == "__main__":
    main()
