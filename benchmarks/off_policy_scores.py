"""Learn the off-policy presets' tasks: `python -m benchmarks.off_policy_scores FOLDER`.

Runs that have finished are not made again. It prints the scores, and then each algorithm's return
against frames and against seconds, which it also draws.

The settings were tuned on seeds from 101.
"""

import argparse
import contextlib
import io
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from matplotlib.ticker import EngFormatter, NullFormatter

from benchmarks.one_core import ONE_CORE
from benchmarks.scores import cell
from briskrl import train
from briskrl.cores import usable_cores
from briskrl.reporting import plotting
from briskrl.storage.folder import read_summary
from briskrl.studies.groups import group_results
from briskrl.studies.results import Result


@dataclass(frozen=True)
class Arm:
    experiment: str
    published: float | None = None
    seeds: int = 5
    episodes: int = 100
    metric: str = "eval/return"
    settings: dict = field(default_factory=dict)


_NO_MEMORY = {"algorithm": "dqn"}
ARMS = {
    "sac_half_cheetah": Arm("sac_half_cheetah", 7744, seeds=3, episodes=16),
    "sac_hopper": Arm("sac_half_cheetah", 1813, 3, 16, settings={"env": "Hopper-v4"}),
    "sac_walker": Arm("sac_half_cheetah", 2277, 3, 16, settings={"env": "Walker2d-v4"}),
    "dqn_breakout": Arm("dqn_breakout", 9, seeds=3),
    "dqn_cartpole": Arm("dqn_cartpole", 500),
    "dqn_acrobot": Arm("dqn_acrobot", -76.6),
    "dqn_mountain_car": Arm("dqn_mountain_car", -100.8),
    "dqn_lunar_lander": Arm("dqn_lunar_lander", 154),
    "sac_pendulum": Arm("sac_pendulum", -157, episodes=500),
    "td3_pendulum": Arm("td3_pendulum", -152, episodes=500),
    "r2d1_position_only": Arm("r2d1_position_only", seeds=3),
    "r2d1_position_only, with dqn": Arm("r2d1_position_only", seeds=3, settings=_NO_MEMORY),
    "dqn_bit_flipping": Arm("dqn_bit_flipping", seeds=3, metric="eval/success"),
    "dqn_bit_flipping, without hindsight": Arm(
        "dqn_bit_flipping",
        seeds=3,
        metric="eval/success",
        settings={"replay_buffer": {"hindsight": 0}},
    ),
    "ppo_pendulum": Arm("pendulum", seeds=3),
    "ppo_lunar_lander": Arm("lunar_lander", seeds=3),
    "ppo_half_cheetah": Arm("half_cheetah", seeds=3, episodes=16),
}
# For the choice of an algorithm: a training return that counts as good, and the arms.
RACES = {
    "Pendulum": (-200, ("ppo_pendulum", "sac_pendulum", "td3_pendulum")),
    "LunarLander": (150, ("ppo_lunar_lander", "dqn_lunar_lander")),
    "HalfCheetah": (5000, ("ppo_half_cheetah", "sac_half_cheetah")),
}


def learn(folder: Path, name: str, seed: int) -> None:
    arm = ARMS[name]
    passes = {"eval_interval": 10**9, "eval_episodes": arm.episodes, "eval_num_envs": 25}
    with contextlib.redirect_stdout(io.StringIO()):
        log_dir = folder / name / str(seed)
        train(
            experiment=arm.experiment,
            **arm.settings,
            **ONE_CORE,
            **passes,
            log_interval=2000,
            seed=seed,
            log_dir=log_dir,
        )


def results_of(folder: Path, name: str) -> list[Result]:
    found = [Result.read(each) for each in sorted((folder / name).glob("[0-9]"))]
    return [each for each in found if each.status == "finished"]


def print_scores(folder: Path) -> None:
    print("| preset | frames | greedy | published | by seed | seconds | saving |")
    print("|---|--:|--:|---|---|--:|--:|")
    for name, arm in ARMS.items():
        summaries = [read_summary(each.folder) for each in results_of(folder, name)]
        if len(summaries) < 2 or name.startswith("ppo"):
            continue
        values = [each[arm.metric] for each in summaries]
        seconds = np.median([each["time/collect"] + each["time/update"] for each in summaries])
        saving = max(each["time/save"] / each["time/seconds"] for each in summaries)
        by_seed = ", ".join(f"{each:.4g}" for each in values)
        cells = name, f"{summaries[0]['frames']:,}", cell(values, arm.published), by_seed
        print(f"| {' | '.join(cells)} | {seconds:.0f} | {saving:.1%} |")


def print_races(folder: Path) -> None:
    print("\n| task | return | algorithm | frames | seconds |\n|---|--:|---|--:|--:|")
    with plotting.new_figure(11, 5.6) as figure:
        figure.set_layout_engine("constrained")
        columns = figure.subplots(2, len(RACES), sharey="col").T
        for axes, (task, (goal, names)) in zip(columns, RACES.items(), strict=True):
            for name in (name for name in names if results_of(folder, name)):
                algorithm, reached = name.partition("_")[0], []
                (group,) = group_results(results_of(folder, name), "train/return", "folder")
                colour = f"C{['ppo', 'sac', 'td3', 'dqn'].index(algorithm)}"
                for axis, key in zip(axes, ("frames", "time/seconds"), strict=True):
                    x, mean, low, high = group.band(key)
                    axis.plot(x, mean, color=colour, linewidth=1, label=algorithm)
                    axis.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
                    axis.set(xscale="log", xlabel=key.removeprefix("time/"))
                    axis.xaxis.set_major_formatter(EngFormatter(sep=""))
                    axis.xaxis.set_minor_formatter(NullFormatter())
                    above = x[mean >= goal]
                    reached.append(f"{float(f'{above[0]:.2g}'):,g}" if len(above) else "never")
                print(f"| {task} | {goal:,} | {algorithm} | {' | '.join(reached)} |")
            axes[0].set_title(task)
            if axes[0].lines:
                axes[0].legend(frameon=False)
        figure.supylabel("training return")
        figure.savefig(folder / "choosing.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=list(ARMS))
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(learn, options.folder, name, seed)
            for name in options.arms
            for seed in range(1, ARMS[name].seeds + 1)
        ]
        for job in jobs:
            job.result()
    print_scores(options.folder)
    print_races(options.folder)


if __name__ == "__main__":
    main()
