"""Cloning, GAIL and RND.

    python -m benchmarks.imitation scores FOLDER [STUDY ...]
    python -m benchmarks.imitation speed FOLDER

Runs that have finished are not made again. Each takes one core.

The settings were tuned on seeds from 10.
"""

import argparse
import contextlib
import io
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
from PIL import Image

from benchmarks.game_speed import training_rate
from benchmarks.one_core import ONE_CORE
from briskrl import load_policy, train
from briskrl.cores import usable_cores
from briskrl.storage.folder import read_rows, read_summary
from examples.drawing import Canvas, overlap

SEEDS = (1, 2, 3)
_JUDGING = {"mode": "eval", "eval_episodes": 32, "seed": 1000}  # episodes that no run has met


def run(log_dir: Path, **settings) -> dict:
    if read_summary(log_dir).get("status") != "finished":
        with contextlib.redirect_stdout(io.StringIO()):
            train(**ONE_CORE | settings, log_dir=log_dir)
    return read_summary(log_dir)


def demonstrations(folder: Path) -> dict:
    """Train the expert, and record ten of its greedy episodes."""
    dataset = {"path": folder / "cheetah-v0"}
    run(folder / "expert", experiment="half_cheetah", seed=11)
    run(
        folder / "recording",
        mode="record",
        load_path=folder / "expert/checkpoint.pt",
        dataset=dataset,
    )
    return dataset


def judged(log_dir: Path) -> float:
    return run(
        log_dir.with_name(f"{log_dir.name} judged"), load_path=log_dir / "checkpoint.pt", **_JUDGING
    )["eval/return"]


def random_return(env: gymnasium.Env, episodes: int) -> float:
    total = 0.0
    env.action_space.seed(0)
    for seed in range(episodes):
        env.reset(seed=seed)
        ends = [False]
        while not any(ends):
            _, reward, *ends, _ = env.step(env.action_space.sample())
            total += reward
    return total / episodes


def cloning(folder: Path, seed: int) -> dict[str, float]:
    clone, tuned = folder / f"bc{seed}", folder / f"ppo{seed}"
    run(clone, experiment="bc_half_cheetah", dataset=demonstrations(folder), seed=seed)
    often = {"num_frames": 200_000, "eval_interval": 20_000, "eval_episodes": 8}
    run(tuned, experiment="half_cheetah", load_path=clone / "checkpoint.pt", seed=seed, **often)
    passes = [
        row["eval/return"] for row in read_rows(tuned / "metrics.jsonl") if "eval/return" in row
    ]
    returns = {"BC": judged(clone), "PPO from BC": judged(tuned), "its lowest pass": min(passes)}
    return {name: _share(folder, each) for name, each in returns.items()}


def gail(folder: Path, seed: int) -> dict[str, float]:
    own = folder / f"gail{seed}"
    run(own, experiment="gail_half_cheetah", dataset=demonstrations(folder), seed=seed)
    return {"GAIL": _share(folder, judged(own))}


def _share(folder: Path, value: float) -> float:
    floor = random_return(gymnasium.make("HalfCheetah-v4"), 10)
    return (value - floor) / (judged(folder / "expert") - floor)


def drawings(log_dir: Path) -> np.ndarray:
    policy, env, canvases = load_policy(log_dir / "checkpoint.pt"), Canvas(), []
    for digit in range(10):
        (observation, _), is_over = env.reset(options={"digit": digit}), False
        while not is_over:
            observation, _, is_over, _, _ = env.step(policy.predict(observation)[0])
        canvases.append(observation["canvas"])
    return np.stack(canvases)


def drawing(folder: Path, seed: int) -> dict[str, float]:
    scores, targets = {}, Canvas().pictures
    for name, own in (
        ("GAIL", {}),
        ("PPO on the score", {"reward_model": None, "dataset": {"path": None}}),
    ):
        run(folder / f"drawing {name} {seed}", experiment="gail_drawing", seed=seed, **own)
        canvases = drawings(folder / f"drawing {name} {seed}")
        table = overlap(canvases[:, None], targets)
        scores[f"{name}: overlap"] = table.diagonal().mean()
        scores[f"{name}: digits likest their own"] = (table.argmax(axis=1) == range(10)).sum()
    return scores


def novelty(folder: Path, seed: int) -> dict[str, float]:
    scores = {}
    for name, own in (("RND", {}), ("plain PPO", {"reward_model": None})):
        summary = run(folder / f"{name} {seed}", experiment="rnd_key_corridor", seed=seed, **own)
        scores |= {f"{name}: {key}": summary[f"eval/{key}"] for key in ("success", "return")}
    return scores


STUDIES = {"gail": gail, "novelty": novelty, "drawing": drawing, "cloning": cloning}


def scores(folder: Path, studies: list[str]) -> None:
    if {"gail", "cloning"} & {*studies}:
        demonstrations(folder)
        floor = random_return(gymnasium.make("HalfCheetah-v4"), 10)
        print(f"The expert scores {judged(folder / 'expert'):,.0f}, and random play {floor:,.0f}.")
    print("| study | measure | mean | by seed |\n|---|---|--:|---|")
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        jobs = {name: [pool.submit(STUDIES[name], folder, x) for x in SEEDS] for name in studies}
        for name, by_seed in jobs.items():
            for measure in by_seed[0].result():
                values = [each.result()[measure] for each in by_seed]
                listed = ", ".join(f"{each:.3g}" for each in values)
                print(f"| {name} | {measure} | {np.mean(values):.3g} | {listed} |", flush=True)
    if "drawing" in studies:
        print(f"Random strokes overlap by {random_return(Canvas(), 1000):.3g}.")
        rows = [Canvas().pictures, *(drawings(folder / f"drawing GAIL {x}") for x in SEEDS)]
        picture = np.vstack([np.hstack(np.pad(each, ((0, 0), (1, 1), (2, 2)))) for each in rows])
        Image.fromarray(255 - picture.repeat(4, 0).repeat(4, 1)).save(folder / "drawings.png")


def speed(folder: Path, rounds: int = 7) -> None:
    run(folder / "pole", num_frames=50_000)
    pole = {"path": folder / "pole.npz"}
    run(folder / "pole recording", mode="record", load_path=folder / "pole", dataset=pole)
    workloads = {
        "HalfCheetah, its preset": ({"experiment": "half_cheetah"}, demonstrations(folder)),
        "CartPole, the defaults": ({}, pole),
    }
    print("| workload | PPO, frames/s | with GAIL | ratio | range |\n|---|--:|--:|--:|--:|")
    for name, (settings, dataset) in workloads.items():
        settings |= {"warm_frames": 4096, "num_frames": 10**7}
        imitating = {"reward_model": "gail", "dataset": dataset}
        rates = [
            (training_rate(**settings), training_rate(**settings, **imitating))
            for _ in range(rounds)
        ]
        ratios = [ours / plain for plain, ours in rates]
        medians = " | ".join(f"{statistics.median(each):,.0f}" for each in zip(*rates, strict=True))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {medians} | {statistics.median(ratios):.2f} | {spread} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["scores", "speed"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("studies", nargs="*", help=", ".join(STUDIES))
    options = parser.parse_args()
    if options.what == "speed":
        speed(options.folder.absolute())
    else:
        scores(options.folder.absolute(), options.studies or list(STUDIES))


if __name__ == "__main__":
    main()
