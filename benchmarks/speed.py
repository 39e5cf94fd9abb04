"""Steady frames per second of briskrl and its peers: `python -m benchmarks.speed [WORKLOAD ...]`.

Contenders take turns, so that a slow spell of the machine falls on all of them. Each figure is the
median of the rounds, and a peer's is that of its best thread and vector setting.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator

from benchmarks.workloads import WORKLOADS, Workload
from briskrl.cores import usable_cores


def entries(workload: Workload) -> Iterator[tuple[str, str, dict]]:
    """Yield each measurement's label, function and arguments."""
    cores = usable_cores()
    for name in workload.peers:
        for threads in sorted({1, cores}) if name == "sb3" else [cores]:
            for vec_env in workload.peer_vec_envs:
                yield name, "peer", {"name": name, "threads": threads, "vec_env": vec_env}
    for label, settings in workload.ours.items():
        yield label, "briskrl", settings
    if len(workload.peer_vec_envs) > 1:
        yield f"bare environments, {cores} cores", "bare", {"processes": cores}
    elif "sbx" in workload.peers:
        yield "floor, 1 core", "floor", {}


def measure(function: str, workload: str, seconds: float, arguments: dict) -> float:
    job = json.dumps([function, workload, seconds, arguments])
    command = [sys.executable, "-m", "benchmarks.contenders", job]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{job} failed:\n{done.stderr}")
    return float(done.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--seconds", type=float, default=4, help="the least time measured in a round"
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"no workload is named {', '.join(unknown)}")
    print("| workload | contender | frames/s | range | x SB3 |\n|---|---|--:|--:|--:|")
    for name in options.workloads or WORKLOADS:
        rounds = defaultdict(list)
        for _ in range(options.rounds):
            for label, function, arguments in entries(WORKLOADS[name]):
                rounds[label, str(arguments)].append(
                    measure(function, name, options.seconds, arguments)
                )
        ranked = sorted(rounds, key=lambda entry: statistics.median(rounds[entry]))
        best = dict.fromkeys(label for label, _ in rounds) | {e[0]: rounds[e] for e in ranked}
        title = WORKLOADS[name].title
        for label, rates in best.items():
            fps, spread = statistics.median(rates), f"{min(rates):,.0f} to {max(rates):,.0f}"
            ratio = fps / statistics.median(best["sb3"])
            print(f"| {title} | {label} | {fps:,.0f} | {spread} | {ratio:.2f} |", flush=True)
            title = ""


if __name__ == "__main__":
    main()
