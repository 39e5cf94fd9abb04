"""Whole runs through the command line: `python -m benchmarks.scaling [STUDY ...]`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise, product
from pathlib import Path
from statistics import median

from benchmarks.workloads import ROOT
from briskrl.cores import allowed_cores
from briskrl.storage.folder import read_rows, read_summary

BARE = "use_wandb=false html_report=false"
ONE_CORE = f"{BARE} eval_interval=null num_workers=0 num_threads=1"


def run(settings: str, folder: Path, ranks: int = 1, cores: int | None = None) -> dict:
    launcher = f"-m torch.distributed.run --nproc-per-node={ranks} --master-addr=127.0.0.1"
    words = [*(launcher.split() if ranks > 1 else ()), ROOT / "trainer.py", *settings.split()]
    done = subprocess.run(
        [sys.executable, *words, f"log_dir={folder}"],
        env=os.environ | {"WANDB_MODE": "offline", "GLOO_SOCKET_IFNAME": "lo"},
        preexec_fn=lambda: os.sched_setaffinity(0, allowed_cores()[:cores]),
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit(f"{settings} failed:\n{done.stderr}")
    return read_summary(folder)


def solving(scratch: Path) -> None:
    """The final greedy return on CartPole-v1 after 200,000 frames, by seed."""
    ways = {"algorithm=a2c": 1, "algorithm=impala": 1, "sampler=async": 1, "algorithm=ppo": 2}
    for way, ranks in ways.items():
        settings = f"{way} {BARE} num_frames=2e5 eval_interval=1e9 eval_episodes=32"
        runs = [run(f"{settings} seed={n}", scratch / f"{way}{n}", ranks) for n in (1, 2, 3)]
        print(f"{way}, {ranks} rank(s): {[each['eval/return'] for each in runs]}", flush=True)


def ranks(scratch: Path) -> None:
    """Frames per second on HalfCheetah-v5, with a core and the same work for each rank."""
    settings = f"env=HalfCheetah-v5 num_envs=16 rollout_steps=128 minibatch_size=256 {ONE_CORE}"
    rates: dict[int, list[float]] = {1: [], 2: []}
    for turn in range(3):
        for count, found in rates.items():
            budget, folder = f"ppo_epoch=4 num_frames={count * 61_440}", scratch / f"{turn}-{count}"
            found.append(run(f"{settings} {budget}", folder, count, count)["time/fps"])
    one, two = map(median, rates.values())
    print(f"1 rank: {one:,.0f}; 2 ranks: {two:,.0f}; ratio {two / one:.2f}")


def starting(scratch: Path) -> None:
    """Median seconds, of seven rounds, to import torch and for a run of one frame."""
    times: dict[str, list[float]] = {"import torch": [], "a first run": [], "a later run": []}
    for number in range(7):
        os.environ["BRISKRL_CACHE_DIR"] = str(scratch / f"cache{number}")
        for name, seconds in times.items():
            started = time.perf_counter()
            if name == "import torch":
                subprocess.run([sys.executable, "-c", name], check=True)
            else:
                run("num_frames=1", scratch / f"{name.split()[1]}{number}")
            seconds.append(time.perf_counter() - started)
    del os.environ["BRISKRL_CACHE_DIR"]
    for name, seconds in times.items():
        print(f"{name}: {median(seconds):.2f}")


def crowded(scratch: Path) -> None:
    """Seconds of training beside three busy processes, with one thread and with the default."""
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)]
    networks = "hidden_size=512", "env=benchmarks.workloads:Grid encoder=grid"
    try:
        for number, (network, threads) in enumerate(product(networks, (1, "auto"))):
            settings = f"{network} num_threads={threads} minibatch_size=256 num_frames=8192"
            summary = run(f"{settings} {BARE} eval_interval=null", scratch / str(number))
            print(f"{network}, num_threads={threads}: {summary['time/seconds']:.1f}")
    finally:
        for process in busy:
            process.kill()
            process.wait()


def sweep(scratch: Path) -> None:
    """Seconds for ten seeds of CartPole-v1 at SB3's settings."""
    settings = "num_envs=1 rollout_steps=2048 normalize_obs=false normalize_reward=false"
    run(f"{settings} num_frames=1", scratch / "compile")
    arms = {"with evaluation, wandb and reports": "", "without": f"{BARE} eval_interval=null"}
    for name, extra in arms.items():
        started = time.perf_counter()
        run(f"sweep=joblib seed=range(10) {settings} {extra}", scratch / name.split()[0])
        print(f"{name}: {time.perf_counter() - started:.1f}")


def _costs(folder: Path, num_envs: int, reports: int) -> list[float]:
    """Return the microseconds per frame of each 102,400 frames."""
    settings = f"rollout_steps=32 minibatch_size=512 ppo_epoch=4 log_interval=102400 {ONE_CORE}"
    run(f"{settings} num_envs={num_envs} num_frames={reports * 102_400}", folder)
    times = [0, *(row["time/seconds"] for row in read_rows(folder / "metrics.jsonl"))]
    return [(after - before) / 0.1024 for before, after in pairwise(times)]


def growth(scratch: Path) -> None:
    """Microseconds per frame on CartPole-v1, over 10M frames."""
    costs = _costs(scratch, 64, 100)
    spans = f"first 100k {costs[0]:.1f}, first 1M {median(costs[:10]):.1f}"
    print(f"{spans}, last 1M {median(costs[-10:]):.1f}")


def environments(scratch: Path) -> None:
    """Microseconds per frame on CartPole-v1, by the number of environments."""
    costs: dict[int, list[float]] = {64: [], 640: []}
    for turn in range(3):
        for count, found in costs.items():
            found += _costs(scratch / f"{turn}-{count}", count, 2)
    print("; ".join(f"{count}: {median(found):.1f}" for count, found in costs.items()))


def main() -> None:
    studies = {
        each.__name__: each
        for each in (solving, ranks, starting, crowded, sweep, growth, environments)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(studies)}; default all")
    chosen = parser.parse_args().studies or list(studies)
    if unknown := set(chosen) - studies.keys():
        parser.error(f"no study is named {', '.join(unknown)}")
    for name in chosen:
        print(studies[name].__doc__, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            studies[name](Path(scratch))


if __name__ == "__main__":
    main()
