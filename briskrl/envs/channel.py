"""The connection over which a parent sends commands to a worker, and gets its answers."""

import os
import select
import time
from multiprocessing.connection import Connection

STEP = b""  # the command to step, and the answer when no episode ended; all else is a pickle
_BACK_OFF = 200  # how many waits skip the polling, once polling has delayed an answer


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
