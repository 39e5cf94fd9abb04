"""Do the curriculum and the failure buffer pay? `python -m benchmarks.curricula STUDY FOLDER`.

Each arm of a study gets the same budget and seeds. Runs that have finished are not made again.
"""

import argparse
import contextlib
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from briskrl import train
from briskrl.reporting import pages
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
    "rare_cases": {
        "settings": {
            "env": "examples.rare_cases:make",
            "success_return": 200,
            "num_frames": 100_000,
            "eval_interval": 20_000,
            "eval_episodes": 32,
            "eval_suites": {"hard": {"env_kwargs": {"share": 1}}},
            "eval_env_kwargs": {"share": 0},
        },
        "arms": {
            "no buffer": {},
            "failure buffer": {"failure_buffer": {"size": 200}},
            "plr": {"failure_buffer": {"size": 200, "priority": "plr"}},
        },
        "seeds": (1, 2, 3, 4, 5),
        "results": ("eval/success", "eval/hard/success"),
        "curves": {
            "eval/success": "held-out success, usual",
            "eval/hard/success": "held-out success, hard",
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
            settings |= {"num_workers": 0, "num_threads": 1}
            with contextlib.redirect_stdout(sys.stderr):
                summaries.append(train(**settings, use_wandb=False, log_dir=folder))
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
        pages.count_axis(axis)
    axes[0].legend()
    figure.savefig(options.folder / f"{options.study}.png", dpi=100)


if __name__ == "__main__":
    main()
