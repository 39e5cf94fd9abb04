"""Measure an environment's steps, to decide how many processes should share them."""

import mmap
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from briskrl.envs.contract import Buffers
from briskrl.envs.shard import Shard
from briskrl.spaces.layout import Layout

_STEPS, _SECONDS = 30, 0.25
_USUAL_BYTES = 100 * 2**20  # of a worker, where the system does not say


class Pace(NamedTuple):
    """A step, and the process that made it.

    Attributes:
        seconds, busy_seconds: by the clock, and on a core. They are equal unless the step waits.
        start_seconds: that the process had spent on a core before.
    """

    seconds: float
    busy_seconds: float
    start_seconds: float = 0.0
    memory: int = _USUAL_BYTES

    @property
    def waits(self) -> bool:
        return self.seconds > 2 * self.busy_seconds


def measure_pace(shard: Shard, layout: Layout, buffers: Buffers) -> Pace:
    """Step a shard of one environment, which has been reset, with random actions."""
    import resource  # Windows lacks it, and has no workers

    start_seconds, generator = time.process_time(), np.random.default_rng(0)
    pauses = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    times: list[tuple[float, float]] = []
    while len(times) < _STEPS and sum(each for each, _ in times) < _SECONDS:
        actions = layout.actions.draw_at_random(generator, 1, buffers.observations.get("mask"))
        started = time.perf_counter(), time.thread_time()
        shard.step(actions)
        times.append((time.perf_counter() - started[0], time.thread_time() - started[1]))
    seconds, busy = np.median(times, axis=0).tolist()
    # A step that other work has pushed off its core has not waited.
    has_paused = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - pauses >= len(times) / 2
    return Pace(seconds, busy if has_paused else seconds, start_seconds, _resident_bytes())


def _resident_bytes() -> int:
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else _USUAL_BYTES
