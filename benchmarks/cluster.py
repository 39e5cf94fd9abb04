"""A cluster with a round trip of 20 ms: `unshare --net python -m benchmarks.cluster`, as root.

It measures how much of the workers' capacity is used, what the learner pays for each, and whether
twenty kills and partitions change a bit. Each Dask worker has a network namespace, and uses TLS.
"""

import argparse
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import dask
import psutil
import torch
from distributed import Client

from benchmarks.network import Network, address_of
from benchmarks.waiting import Stopwatch
from benchmarks.waiting_env import SECONDS, WaitingCartPole
from benchmarks.workloads import ROOT
from briskrl import Callback, train
from briskrl.storage.checkpoints import read_checkpoint

SCHEDULER, ENVS_EACH, STEPS = f"tls://{address_of(0)}:8786", 2, 128
QUIET = {"env": WaitingCartPole, "eval_interval": None, "use_wandb": False, "html_report": False}


def make_certificate(folder: Path) -> None:
    """As docs/clusters.md does."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    words = f"openssl req -x509 -newkey rsa:3072 -nodes -subj /CN=briskrl -keyout {key}"
    subprocess.run([*words.split(), "-out", certificate], check=True, capture_output=True)
    pair = {"cert": str(certificate), "key": str(key)}
    tls = {"ca-file": str(certificate), **dict.fromkeys(("scheduler", "worker", "client"), pair)}
    config = {"distributed": {"comm": {"require-encryption": True, "tls": tls}}}
    os.environ["DASK_INTERNAL_INHERIT_CONFIG"] = dask.config.serialize(config)
    dask.config.update(dask.config.config, config)


class Cluster:
    def __init__(self, network: Network) -> None:
        self._network, self.workers = network, {}
        self.scheduler = self._start(0, "dask_scheduler", "--protocol=tls")
        self.client = Client(SCHEDULER, set_as_default=False)

    def _start(self, host: int, program: str, *words: str) -> subprocess.Popen:
        command = [sys.executable, "-m", f"distributed.cli.{program}", *words, "--no-dashboard"]
        command = [*self._network.on(host), *command, f"--host={address_of(host)}"]
        return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL)

    def start_worker(self, host: int) -> None:
        self.workers[host] = self._start(
            host, "dask_worker", SCHEDULER, "--nthreads=1", "--no-nanny"
        )

    def grow(self, count: int) -> None:
        for host in range(len(self.workers) + 1, count + 1):
            self.start_worker(host)
        self.client.wait_for_workers(count)

    def close(self) -> None:
        self.client.close()
        for each in (*self.workers.values(), self.scheduler):
            each.kill()


class Costs(Stopwatch):
    """Also counts the seconds that the learner and the scheduler spend on a core."""

    def __init__(self, scheduler: int) -> None:
        super().__init__(first=3, last=8)
        self._scheduler, self.marks = psutil.Process(scheduler), []

    def _mark(self) -> None:
        self.marks.append((time.process_time(), sum(self._scheduler.cpu_times()[:2])))

    def on_rollout(self, run) -> None:
        self._mark()

    def on_update(self, run) -> None:
        self._mark()
        super().on_update(run)

    def seconds_per_round(self) -> tuple[float, float, float]:
        """Return the learner's while collecting and while updating, and the scheduler's."""
        marks = torch.tensor(self.marks[3:], dtype=torch.float64).diff(dim=0)
        return (
            marks[::2, 0].mean().item(),
            marks[1::2, 0].mean().item(),
            2 * marks[:, 1].mean().item(),
        )


def capacity(cluster: Cluster, folder: Path, workers: int) -> str:
    cluster.grow(workers)
    costs, frames = Costs(cluster.scheduler.pid), workers * ENVS_EACH * STEPS
    own = {"num_envs": workers * ENVS_EACH, "cluster": SCHEDULER, "num_threads": 1}
    train(**QUIET, **own, callbacks=[costs], log_dir=folder / str(workers))
    collecting, updating, scheduling = costs.seconds_per_round()
    cells = [workers, f"{costs.fps:,.0f}", f"{costs.fps * SECONDS / workers:.0%}"]
    cells += [f"{1e3 * each / workers:.1f}" for each in (collecting, scheduling)]
    return f"| {' | '.join(map(str, cells))} | {1e6 * updating / frames:.0f} |"


def upset(cluster: Cluster, network: Network, count: int, kinds: list[str]) -> None:
    generator = random.Random(0)
    for _ in range(count):
        time.sleep(generator.uniform(0.5, 2.5))
        host, kind = (
            generator.choice(list(cluster.workers)),
            generator.choice(["kill", "partition"]),
        )
        if kind == "kill":
            cluster.workers[host].kill()
            cluster.start_worker(host)
        else:
            network.is_cut[host] = True
            time.sleep(generator.uniform(1, 5))
            network.is_cut[host] = False
        kinds.append(kind)


def faults(cluster: Cluster, network: Network, folder: Path, count: int) -> str:
    class UntilDone(Callback):
        def on_update(self, run) -> None:
            if upsets.ident is None:
                upsets.start()
            elif not upsets.is_alive():
                run.stop()

    kinds: list[str] = []
    upsets = threading.Thread(target=upset, args=(cluster, network, count, kinds))
    own = {"cluster": SCHEDULER, "env_timeout": 3, "callbacks": [UntilDone()], "num_frames": None}
    there = train(**QUIET, **own, rollout_steps=32, log_dir=folder / "there")
    at_once = {"env_kwargs": {"seconds": 0}, "num_frames": there["frames"], "rollout_steps": 32}
    train(**QUIET, **at_once, log_dir=folder / "here")
    first, second = (
        read_checkpoint(folder / x / "checkpoint.pt")["agent"] for x in ("there", "here")
    )
    is_same = all(torch.equal(first[key], second[key]) for key in first)
    return (
        f"{kinds.count('kill')} kills and {kinds.count('partition')} partitions in"
        f" {there['frames']:,} frames, with {there['env/restarts']:.0f} restarts: the weights are"
        f" {'the same' if is_same else 'DIFFERENT'}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="*", default=[1, 4, 16])
    parser.add_argument("--faults", type=int, default=20, help="they strike at four workers")
    options = parser.parse_args()
    if any(name.startswith(("eth", "en", "wl")) for _, name in socket.if_nameindex()):
        parser.error("run it under `unshare --net`")
    lines = [
        "| workers | frames/s | of capacity | learner, ms | scheduler, ms | update, µs a frame |"
    ]
    with tempfile.TemporaryDirectory() as scratch, closing(Network(16, 0.020)) as network:
        make_certificate(folder := Path(scratch))
        with closing(Cluster(network)) as cluster:
            lines += [capacity(cluster, folder, each) for each in options.workers if each <= 4]
            if options.faults:
                cluster.grow(4)
                print(faults(cluster, network, folder, options.faults), flush=True)
        with closing(Cluster(network)) as cluster:
            lines += [capacity(cluster, folder, each) for each in options.workers if each > 4]
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
