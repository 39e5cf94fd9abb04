"""PPO's presets for MinAtar, POPGym and Pong: `python -m benchmarks.pixels_and_memory FOLDER`.

Runs that have finished are not made again.

The settings were tuned on seeds from 101.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.one_core import ONE_CORE
from briskrl import train

# By preset: the published score, the seeds, and the episodes that judge each final policy.
TASKS = {
    "breakout": (28, (1, 2, 3), 100),
    "space_invaders": (131, (1, 2, 3), 100),
    "position_only_cartpole": (0.99, (1, 2, 3), 100),
    "pong": (18, (1,), 32),
}


def learn(folder: Path, task: str, seed: int, episodes: int) -> tuple[int, float, float]:
    """Return the frames, the seconds, and the score on episodes that the run has not seen."""
    log_dir = folder / task / str(seed)
    judging = {"mode": "eval", "eval_episodes": episodes, "eval_deterministic": False, "seed": 1000}
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        summary = train(experiment=task, seed=seed, log_dir=log_dir, **ONE_CORE)
        judged = train(load_path=log_dir / "checkpoint.pt", log_dir=scratch, **judging, **ONE_CORE)
    return summary["frames"], summary["time/seconds"], judged["eval/return"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    print("| `experiment` | frames | return | by seed | published | seconds |")
    print("|---|--:|--:|---|---|--:|")
    for task in options.tasks:
        published, seeds, episodes = TASKS[task]
        runs = [learn(options.folder, task, seed, episodes) for seed in seeds]
        frames, seconds, scores = zip(*runs, strict=True)
        cells = (
            *(task, f"{max(frames):,}", f"{fmean(scores):.3g}"),
            ", ".join(f"{each:.3g}" for each in scores),
            f"{published}: short" if fmean(scores) < published else str(published),
            f"{fmean(seconds):,.0f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
