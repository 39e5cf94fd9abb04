"""What a parent and its workers share: a connection for commands and a file mapped in memory."""

import mmap
import os
import select
import tempfile
import time
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import DTypeLike

from briskrl.envs.contract import Buffers
from briskrl.spaces.layout import Layout

STEP = b""  # the command to step, and the answer when no episode ended; all else is a pickle
_CACHE_LINE = 64
_BACK_OFF = 200  # waits without polling, after polling has made an answer late


def anonymous_file() -> int:
    """Open a file with no name, so that nothing is left behind however the processes end."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("briskrl")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def shared_buffers(descriptor: int, layout: Layout, count: int) -> Buffers:
    """Lay the buffers out in the file. Each process that does so sees the same arrays."""
    sizes = []

    def measure(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        sizes.append(-(-size // _CACHE_LINE) * _CACHE_LINE)
        return np.empty(0)

    Buffers.allocate(layout, count, measure)
    if os.fstat(descriptor).st_size < sum(sizes):
        os.ftruncate(descriptor, sum(sizes))
    memory = mmap.mmap(descriptor, sum(sizes))
    offsets = iter(np.cumsum([0, *sizes]).tolist())
    return Buffers.allocate(
        layout, count, lambda shape, dtype: np.ndarray(shape, dtype, memory, next(offsets))
    )


class Channel:
    """A connection that polls briefly before it sleeps: waking a core takes longer than a step."""

    def __init__(self, descriptor: int, spin_seconds: float) -> None:
        self.connection = Connection(descriptor)
        self.spin_seconds = spin_seconds
        self._waits_to_sleep = 0
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)

    def ready(self, timeout: float | None) -> bool:
        """Wait until there is a message or the other end has closed."""
        self._waits_to_sleep -= 1
        started = polled = time.perf_counter()
        while self._waits_to_sleep < 0 and polled - started < self.spin_seconds:
            before, polled = polled, time.perf_counter()
            if self._poll.poll(0):
                # On a busy machine a yield costs a whole time slice, and sleeping is the faster.
                self._waits_to_sleep = _BACK_OFF if polled - before > self.spin_seconds else 0
                return True
            os.sched_yield()
        return bool(self._poll.poll(None if timeout is None else 1000 * timeout))
