"""Do the curriculum and the failure buffer pay? `python -m benchmarks.curricula STUDY FOLDER`.

Each arm of a study gets the same budget and seeds. Runs that have finished are not made again.

The settings were tuned on seeds from 101.
"""

import argparse
import contextlib
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.one_core import ONE_CORE
from briskrl import train
from briskrl.reporting import plotting
from briskrl.storage.folder import read_rows

STUDIES = {
    "door_key": {
        "settings": {"experiment": "door_key", "log_interval": 5000},
        "arms": {"direct": {"curriculum": "none"}, "staged": {}},
        "seeds": (1, 2, 3),
        "results": ("eval/success", "eval/return"),
        "curves": {
            "train/success": "training success, any size",
            "train/return": "training return",
        },
    },
    "skewed_taxi": {
        "settings": {
            "env": "examples.skewed_taxi:SkewedTaxi",
            "eval_env_kwargs": {"skew": 0},
            "num_frames": 50_000,
            "ppo_epoch": 4,
            "minibatch_size": 256,
            "learning_rate": 3e-3,
            "entropy_coef": 0.03,
            "log_interval": 2000,
            "eval_interval": 25_000,
            "eval_episodes": 300,
            "eval_num_envs": 30,
        },
        "arms": {
            "no buffer": {},
            "failure buffer": {"failure_buffer": {"size": 200}},
            "plr": {"failure_buffer": {"size": 200, "priority": "plr"}},
            "plr, temperature 0.1": {
                "failure_buffer": {"size": 200, "priority": "plr", "temperature": 0.1}
            },
        },
        "seeds": range(1, 11),
        "results": ("eval/success",),
        "curves": {
            "train/success": "success on fresh, skewed starts",
            "eval/success": "success on uniform starts",
        },
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    study = STUDIES[options.study]
    figure, axes = plt.subplots(1, len(study["curves"]), figsize=(9, 3), layout="constrained")
    print(f"| arm | {' | '.join(study['results'])} |\n|---|{'---|' * len(study['results'])}")
    for colour, (arm, changes) in enumerate(study["arms"].items()):
        summaries = []
        for seed in study["seeds"]:
            folder = options.folder / f"{arm}, seed {seed}"
            settings = {**study["settings"], **changes, "seed": seed}
            with contextlib.redirect_stdout(sys.stderr):
                summaries.append(train(**settings | ONE_CORE, log_dir=folder))
            for axis, (key, title) in zip(axes, study["curves"].items(), strict=True):
                points = [
                    (row["frames"], row[key])
                    for row in read_rows(folder / "metrics.jsonl")
                    if key in row
                ]
                label = arm if seed == study["seeds"][0] else None
                axis.plot(*zip(*points, strict=True), color=f"C{colour}", alpha=0.7, label=label)
                axis.set(xlabel="frames", title=title, ylim=(-0.03, 1.03))
        cells = [[summary[key] for summary in summaries] for key in study["results"]]
        cells = [f"{np.mean(each):.2f} ({', '.join(f'{x:.2f}' for x in each)})" for each in cells]
        print(f"| {arm} | {' | '.join(cells)} |", flush=True)
    for axis in axes:
        plotting.count_axis(axis)
    axes[0].legend()
    figure.savefig(options.folder / f"{options.study}.png", dpi=100)


if __name__ == "__main__":
    main()
