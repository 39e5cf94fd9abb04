"""The connection over which a parent sends commands to a worker, and gets its answers."""

import math
import os
import pickle
import select
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

STEP = b""  # the command to step, and the answer when no episode ended
# Before an answer, a worker may send these notes. Any other message is a pickle.
BEAT, SLOW, REST = b"B", b"S", b"R"  # it is stepping; building; waiting for the learner
FAULT = b"F"  # with the failure of an environment that it is about to restart
INPUTS = b"I"  # begins a command to another machine, which brings the buffers that it reads
_BACK_OFF = 200  # how many waits skip the polling, once polling has delayed an answer


class Channel:
    """A connection that polls briefly before it sleeps: waking a core takes longer than a step."""

    def __init__(self, connection: Connection, spin_seconds: float) -> None:
        self.connection = connection
        self.spin_seconds = spin_seconds
        self._waits_to_sleep = 0
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def ready(self, timeout: float | None) -> bool:
        """Wait until there is a message or the other end has closed."""
        if timeout == 0:
            return bool(self._poll.poll(0))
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


class Pulse:
    """Sends a worker's notes, from any of its threads."""

    def __init__(self, connection: Connection, seconds: float) -> None:
        self._connection, self._seconds = connection, seconds
        self._lock, self._slow, self._due_at = threading.RLock(), 0, 0.0

    def beat(self) -> None:
        if time.monotonic() > self._due_at and self._seconds < math.inf:
            with self._lock:
                self._connection.send_bytes(SLOW if self._slow else BEAT)
                self._due_at = time.monotonic() + self._seconds

    def rest(self) -> None:
        if self._seconds < math.inf:
            with self._lock:
                self._connection.send_bytes(REST)
                self._due_at = 0

    @contextmanager
    def slowly(self) -> Iterator[None]:
        self._count_slow(1)
        try:
            yield
        finally:
            self._count_slow(-1)

    def _count_slow(self, change: int) -> None:
        with self._lock:
            self._slow, self._due_at = self._slow + change, 0
            self.beat()

    def report(self, failure: Exception) -> None:
        with self._lock:
            self._connection.send_bytes(FAULT + pickle.dumps(failure))
