"""Whether a search's winner holds: `python -m benchmarks.search FOLDER`. It continues if repeated.

On each task, `sweep=optuna` has 32 trials and its confirmation. A random search of the same ranges
has as many runs as those together, and takes the best last evaluation. Both winners and the
defaults are then trained on ten seeds that neither has seen.
"""

import argparse
import csv
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import optuna
import yaml

from benchmarks.workloads import ROOT
from briskrl import Trainer, train
from briskrl.app.configuration import configure
from briskrl.cores import usable_cores
from briskrl.errors import UserError, quietly
from briskrl.search.confirmation import describe
from briskrl.search.space import declared_space, space_of
from briskrl.settings.composition import from_keywords

TASKS = {"Acrobot-v1": 20_000, "Pendulum-v1": 60_000, "LunarLander-v3": 60_000, "Hopper-v5": 60_000}
TRIALS, TEST_SEEDS = 32, range(5_000_000, 5_000_010)
QUIET = {"num_threads": 1, "num_workers": 0, "use_wandb": False, "html_report": False}


def last_evaluation(folder: Path, task: str, seed: int, params: dict, episodes: int) -> float:
    own = {"env": task, "num_frames": TASKS[task], "seed": seed, "log_dir": folder}
    with quietly():
        summary = train(**own, **params, **QUIET, eval_interval=10**9, eval_episodes=episodes)
    return summary["eval/return"]


def our_search(folder: Path, task: str, seed: int) -> tuple[dict, float, int]:
    """Return the winner's settings, its score on new seeds, and the number of runs."""
    own = {"env": task, "num_frames": TASKS[task], "seed": seed, "log_dir": folder, **QUIET}
    words = ["sweep=optuna", f"hydra.sweeper.n_trials={TRIALS}", *(f"{k}={own[k]}" for k in own)]
    subprocess.run([sys.executable, ROOT / "trainer.py", *words], check=True, capture_output=True)
    with (folder / "search.csv").open() as file:
        confirmed = [row for row in csv.DictReader(file) if row["confirmed"]]
    winner = max(confirmed, key=lambda row: float(row["confirmed"]))
    best = yaml.safe_load((folder / "best.yaml").read_text())
    params = {key: value for key, value in best.items() if key in winner}
    runs = len(list(folder.rglob("summary.json")))
    return params, float(winner["confirmed"]), runs


def random_search(folder: Path, task: str, seed: int, runs: int) -> tuple[dict, float]:
    start = configure(Trainer, from_keywords({}))
    ranges = {k: x.distribution for k, x in space_of(declared_space(start, ()), start).items()}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(seed))
    for number in range(runs):
        trial = study.ask(ranges)
        try:
            score = last_evaluation(folder / str(number), task, seed + number, trial.params, 10)
        except UserError:  # it has diverged
            score = -float("inf")
        study.tell(trial, score)
    return study.best_params, study.best_value


def tested(folder: Path, task: str, params: dict) -> list[float]:
    return [last_evaluation(folder / str(seed), task, seed, params, 30) for seed in TEST_SEEDS]


def repetition(folder: Path, task: str, number: int) -> dict[str, float]:
    folder, seed = folder / task / str(number), 1000 * number
    ours, confirmed, runs = our_search(folder / "search", task, seed)
    theirs, claimed = random_search(folder / "random", task, seed, runs)
    return {
        "ours": fmean(tested(folder / "test_search", task, ours)),
        "ours reported": confirmed,
        "random": fmean(tested(folder / "test_random", task, theirs)),
        "random reported": claimed,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--repetitions", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()
    folder, numbers = options.folder, range(1, options.repetitions + 1)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        defaults = {
            task: pool.submit(tested, folder / task / "defaults", task, {}) for task in TASKS
        }
        jobs = {(x, n): pool.submit(repetition, folder, x, n) for n in numbers for x in TASKS}
        found = {key: job.result() for key, job in jobs.items()}
    print(
        "| task, frames | defaults | `sweep=optuna` | it reported | random search | it reported |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for task, frames in TASKS.items():
        columns = zip(*(found[task, number].values() for number in numbers), strict=True)
        cells = ["; ".join(f"{value:.0f}" for value in column) for column in columns]
        print(f"| {task}, {frames:,} | {describe(defaults[task].result())} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
