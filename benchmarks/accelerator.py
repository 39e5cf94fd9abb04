"""Frames per second on a device, beside SB3 and rsl_rl: `python -m benchmarks.accelerator`.

Each measurement has a process of its own, since a fault on a GPU spoils its process. The contenders
take turns, and a ratio is the median of the rounds' ratios.
"""

import argparse
import math
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from statistics import median

import torch

from benchmarks import accelerator_peers as peers
from benchmarks.accelerator_peers import Lap, Shape
from briskrl import Callback, Trainer
from briskrl.cores import usable_cores
from examples.batched_env import Pucks

SHAPES = {
    "mlp": Shape("CartPole-v1", num_envs=4, steps=128, minibatch=128, epochs=4, widths=(64, 64)),
    "cnn": Shape("frames", num_envs=8, steps=128, minibatch=256, epochs=4, widths=()),
    "sac": Shape("Pendulum-v1", num_envs=1, steps=1, minibatch=256, epochs=0, widths=(256, 256)),
    "batched": Shape("pucks", 4096, steps=24, minibatch=24_576, epochs=5, widths=(128, 128, 128)),
}
SIZES = 256, 1024, 4096, 16_384


@dataclass(frozen=True)
class Trial:
    """Attributes:
    device: on "simulated", the tests' own, the shapes are tiny and the figures mean nothing.
    timeout, deadline: for each measurement; and for all, by `time.monotonic`.
    """

    device: str
    seconds: float = 2.0
    rounds: int = 1
    timeout: float = 300.0
    deadline: float = math.inf


def briskrl(shape: Shape, where: str, lap: Lap, **settings: object) -> None:
    class Timing(Callback):
        def on_update(self, run):
            if lap(run.frames):
                run.stop()

    own: dict[str, object] = {"env": shape.env, "normalize_obs": False, "normalize_reward": False}
    if shape.epochs:
        own |= {"ppo_epoch": shape.epochs, "rollout_steps": shape.steps, "log_std_init": 0}
        own["schedule"] = {"learning_rate": "constant"}
    else:
        own |= {"experiment": "sb3_sac"}
        own["replay_buffer"] = {"start": 100, "n_step": 1, "updates_per_frame": shape.update_rate}
    if shape.env == "frames":
        own["env"] = peers.Frames
    if shape.env == "pucks":
        own |= {"env": Pucks, "env_kwargs": {"device": where}, "activation": "elu"}
        own |= {"normalize_obs": True, "entropy_coef": 0.01, "clip_value": True}
    with tempfile.TemporaryDirectory() as folder:
        Trainer.train(
            num_envs=shape.num_envs,
            minibatch_size=shape.minibatch,
            hidden_size=list(shape.widths),
            num_workers=0,
            num_frames=None,
            eval_interval=None,
            use_wandb=False,
            html_report=False,
            callbacks=[Timing()],
            log_dir=folder,
            **own | {"device": where} | settings,
        )


Contender = Callable[[Shape, str, Lap], None]


def contenders(shape: Shape, device: str) -> dict[str, Contender]:
    """The first is the peer that the others are measured against."""
    found: dict[str, Contender] = {"SB3": peers.sb3}
    if shape.env == "pucks" and find_spec("rsl_rl") and device != "simulated":
        found = {"rsl_rl": peers.rsl_rl} | found
    if device == "cpu":
        return found | {"briskrl": briskrl, "backend=torch": partial(briskrl, backend="torch")}
    return found | {
        "eager": briskrl,
        "graphs": partial(briskrl, cuda_graphs=True),
        "graphs and bf16": partial(briskrl, cuda_graphs=True, bf16=True),
        **({} if shape.env in ("pucks", "frames") else {"CPU": partial(briskrl, device="cpu")}),
    }


def _measure(contender: Contender, shape: Shape, trial: Trial, result: Connection) -> None:
    quiet = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(quiet, stream)
    torch.set_num_threads(usable_cores() if trial.device == "cpu" else 1)
    watch, context = peers.Stopwatch(trial.seconds), nullcontext()
    if trial.device == "simulated":
        from tests.devices.simulated import switched_on

        context, shape = switched_on(), shape.tiny()
    try:
        with context:
            contender(shape, trial.device, watch.lap)
        result.send(watch.rate)
    except Exception:
        result.send(traceback.format_exc())


def measure(contender: Contender, shape: Shape, trial: Trial) -> float | str:
    """Return frames per second, or what went wrong."""
    if (timeout := min(trial.timeout, trial.deadline - time.monotonic())) <= 0:
        return "No time was left."
    context = multiprocessing.get_context("forkserver")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that no import starts CUDA before a fork
    context.set_forkserver_preload(["briskrl.trainer", "stable_baselines3", "torch._dynamo"])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_measure, args=(contender, shape, trial, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(timeout) else f"No result in {timeout:.0f} s."
    except EOFError:
        process.join()
        return f"Its process died, with status {process.exitcode}."
    finally:
        process.kill()
        process.join()


def compare(name: str, trial: Trial, failures: dict[str, str]) -> Iterator[str]:
    """Yield a workload's rows of the table."""
    entries = contenders(SHAPES[name], trial.device)
    rates: dict[str, list[float]] = {label: [] for label in entries}
    for label in trial.rounds * list(entries):
        if isinstance(rate := measure(entries[label], SHAPES[name], trial), str):
            failures[f"{name}, {label}"] = rate
        else:
            rates[label].append(rate)
    peer = next(iter(rates.values()))
    for label, own in rates.items():
        cells = f"{median(own):,.0f} | |" if len(own) == trial.rounds else "failed | |"
        if len(own) == len(peer) == trial.rounds:
            ratios = [ours / theirs for ours, theirs in zip(own, peer, strict=True)]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            cells = f"{median(own):,.0f} | {median(ratios):.2f} | {spread}"
        yield f"| {name} | {label} | {cells} |"


def scale(trial: Trial, failures: dict[str, str]) -> Iterator[str]:
    """Yield rows for the batched example at each number of environments, with 4 minibatches."""
    base = SHAPES["batched"]
    for size in SIZES[: 1 if trial.device == "simulated" else None]:
        shape = replace(base, num_envs=size, minibatch=size * base.steps // 4)
        if isinstance(rate := measure(briskrl, shape, trial), str):
            failures[f"{size} environments"] = rate
        cell = "failed" if isinstance(rate, str) else f"{rate:,.0f}"
        yield f"| sizes | {size:,} environments | {cell} | | |"


HEADER = "| workload | contender | frames/s | x the first | range |\n|---|---|--:|--:|--:|"
WORKLOADS = {name: partial(compare, name) for name in SHAPES} | {"sizes": scale}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="the least time of a measurement")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"no workload is named {', '.join(unknown)}")
    trial, failures = Trial(options.device, options.seconds, options.rounds), dict[str, str]()
    print(HEADER)
    for name in options.workloads or WORKLOADS:
        for row in WORKLOADS[name](trial, failures):
            print(row, flush=True)
    sys.exit("".join(f"\n{name}:\n{text}" for name, text in failures.items()) or None)


if __name__ == "__main__":
    main()
