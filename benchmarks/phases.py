"""Split a frame's time by phase: `python -m benchmarks.phases [WORKLOAD ...] [--set KEY=VALUE]`.

It times briskrl's own calls in a real run. Reading the clock adds about 0.2 us to each of them.
"""

import argparse
import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import yaml

from benchmarks.contenders import train_briskrl
from benchmarks.workloads import WORKLOADS
from briskrl import Callback

_WARM_UP = 3  # updates
PHASES = ("environments", "acting", "values", "gradients", "optimiser", "rest of the update")


class Phases(Callback):
    def __init__(self, seconds: float) -> None:
        self._seconds, self._updates = seconds, 0
        self._spent: Counter[str] = Counter()
        self.microseconds: dict[str, float] = {}

    def _time(self, owner: object, method: str, phase: str) -> None:
        function: Callable[..., object] = getattr(owner, method)
        spent, clock = self._spent, time.perf_counter

        def timed(*arguments: object) -> object:
            started = clock()
            result = function(*arguments)
            spent[phase] += clock() - started
            return result

        setattr(owner, method, timed)

    def on_update(self, run: Any) -> None:
        self._updates += 1
        if self._updates == _WARM_UP:
            learner = run.learner
            self._time(learner.actor, "act", "acting")
            self._time(learner, "prepare", "values")
            self._time(learner, "update", "update")
            self._time(learner.backend.step, "backward", "gradients")
            self._time(learner.backend.step, "apply", "optimiser")
            self._time(run.envs, "step", "environments")
            self._start = time.perf_counter(), run.frames
        elif self._updates > _WARM_UP and time.perf_counter() - self._start[0] > self._seconds:
            spent, total = self._spent, time.perf_counter() - self._start[0]
            spent["rest of the update"] = spent["update"] - spent["gradients"] - spent["optimiser"]
            times = {phase: spent[phase] for phase in PHASES}
            times |= {"other": total - sum(times.values()), "total": total}
            frames = run.frames - self._start[1]
            self.microseconds = {phase: 1e6 * each / frames for phase, each in times.items()}
            run.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["small"], help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    settings = {key: yaml.safe_load(value) for key, value in (x.split("=", 1) for x in options.set)}
    print(f"| us per frame | {' | '.join(PHASES)} | other | total |\n|---|{'--:|' * 8}")
    for name in options.workloads:
        phases = Phases(options.seconds)
        with contextlib.redirect_stdout(sys.stderr):
            train_briskrl(WORKLOADS[name], phases, **settings)
        cells = " | ".join(f"{each:.1f}" for each in phases.microseconds.values())
        print(f"| {WORKLOADS[name].title} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
