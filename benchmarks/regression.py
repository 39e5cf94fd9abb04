"""This checkout's speed as a ratio to a commit's: `python -m benchmarks.regression COMMIT`.

The two take short turns on each of briskrl's rows of the speed benchmark, which both must have.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from statistics import median, quantiles

from benchmarks.speed import Contender
from benchmarks.workloads import ROOT, WORKLOADS


def measure(job: list, other: Path, rounds: int) -> list[float]:
    """Return each round's ratio."""
    theirs, ours = Contender("the commit", job, other), Contender("this checkout", job)
    for contender in (theirs, ours):
        contender.rate()
    for number in range(1 + rounds):  # the first lets workers load their kernels
        order = (theirs, ours) if number % 2 else (ours, theirs)
        for contender in order:
            contender.take_turn()
    for contender in (theirs, ours):
        contender.close()
    return [new / old for new, old in zip(ours.rates[1:], theirs.rates[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=0.2, help="the least time of a turn")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"no workload is named {', '.join(unknown)}")
    archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
    with tempfile.TemporaryDirectory() as other:
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        print("| workload | contender | median ratio | quartiles |\n|---|---|--:|--:|")
        for name in options.workloads or WORKLOADS:
            for label, settings in WORKLOADS[name].ours.items():
                job = ["briskrl", name, options.seconds, settings]
                ratios = measure(job, Path(other), options.rounds)
                low, _, high = quantiles(ratios)
                cells = f"{median(ratios):.2f} | {low:.2f} to {high:.2f}"
                print(f"| {WORKLOADS[name].title} | {label} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
