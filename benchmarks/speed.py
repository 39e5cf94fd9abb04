"""Steady frames per second of briskrl and its peers: `python -m benchmarks.speed [WORKLOAD ...]`.

Each contender waits in a process of its own, and they take short turns, so that a slow spell of the
machine falls on all of them. A ratio is the median of the rounds' ratios, and SB3's figure is that
of its best thread and vector setting.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.workloads import ROOT, WORKLOADS, Workload
from briskrl.cores import usable_cores


def entries(workload: Workload) -> Iterator[tuple[str, str, dict]]:
    """Yield each measurement's label, function and arguments."""
    cores = workload.cores or usable_cores()
    for name in workload.peers:
        if name in ("rltools", "rejax"):
            yield name, name, {}
            continue
        for threads in sorted({1, cores}) if name == "sb3" else [cores]:
            for vec_env in workload.peer_vec_envs:
                yield name, "peer", {"name": name, "threads": threads, "vec_env": vec_env}
    for label, settings in workload.ours.items():
        yield label, "briskrl", settings
    if len(workload.peer_vec_envs) > 1:
        yield f"bare environments, {cores} cores", "bare", {"processes": cores}
    elif "sbx" in workload.peers:
        yield "floor, 1 core", "floor", {}


class Contender:
    def __init__(self, label: str, job: list, checkout: Path = ROOT) -> None:
        self.label, self.rates, self._errors = label, [], tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, "-m", "benchmarks.contenders", json.dumps(job)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen(command, text=True, cwd=checkout, **pipes)

    def rate(self) -> float:
        for line in self._process.stdout:
            if line.startswith("rate "):
                return float(line.split()[1])
        self._errors.seek(0)
        sys.exit(f"{self.label} failed:\n{self._errors.read()}")

    def take_turn(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.rates.append(self.rate())

    def close(self) -> None:
        self._process.communicate()
        self._errors.close()


def measure(name: str, rounds: int, seconds: float) -> dict[str, list[float]]:
    """Return each label's rates, from the best of its contenders."""
    jobs = entries(WORKLOADS[name])
    contenders = [Contender(label, [kind, name, seconds, options]) for label, kind, options in jobs]
    for contender in contenders:
        contender.rate()
    for contender in rounds * contenders:
        contender.take_turn()
    for contender in contenders:
        contender.close()
    ranked = sorted(contenders, key=lambda contender: median(contender.rates))
    return {each.label: each.rates for each in [*contenders, *ranked]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--seconds", type=float, default=1, help="the least time measured in a round"
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"no workload is named {', '.join(unknown)}")
    print("| workload | contender | frames/s | x the first | range |\n|---|---|--:|--:|--:|")
    for name in options.workloads or WORKLOADS:
        rates, title = measure(name, options.rounds, options.seconds), WORKLOADS[name].title
        for label, own in rates.items():
            ratios = [
                ours / theirs for ours, theirs in zip(own, next(iter(rates.values())), strict=True)
            ]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            cells = f"{median(own):,.0f} | {median(ratios):.2f} | {spread}"
            print(f"| {title} | {label} | {cells} |", flush=True)
            title = ""


if __name__ == "__main__":
    main()
