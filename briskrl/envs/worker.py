"""The parent's handle on one worker process."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from briskrl.envs.channel import STEP, Channel
from briskrl.envs.contract import WorkerLost

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
_SPIN_SECONDS = 0.001
_GRACE_SECONDS = 2  # for the environments' close(), before the worker is killed


class Worker:
    """Starts from a module of its own, so it neither imports torch nor reruns the user's script.

    Args:
        memory: the descriptor of the file that holds the shared buffers.
        timeout: the seconds that one answer may take.
        parent_spins: whether the parent has a core of its own on which to poll for answers.
        core: the core to pin it to.
    """

    def __init__(
        self,
        indices: range,
        memory: int,
        timeout: float | None,
        parent_spins: bool,
        core: int | None,
    ) -> None:
        self.indices, self._timeout = indices, timeout
        self._owed = 0  # answers not read yet. An error or a signal may leave several
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()  # the worker exits when our end closes
        # For the asynchronous sampler: one for unrolls, and one for requests to act.
        sides = [socket.socketpair() for _ in range(2)]
        descriptors = (theirs.fileno(), memory, lifeline, *(far.fileno() for _, far in sides))
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        module = "briskrl.envs.worker_main"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(_SPIN_SECONDS), *map(str, descriptors)],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            env={**os.environ, **dict.fromkeys(_THREAD_LIMITS, "1"), "PYTHONPATH": path},
        )
        for far in (theirs, *(far for _, far in sides)):
            far.close()
        self.unrolls, self.requests = (Connection(near.detach()) for near, _ in sides)
        os.close(lifeline)
        if core is not None:
            os.sched_setaffinity(self.process.pid, {core})
        self._channel = Channel(ours.detach(), _SPIN_SECONDS if parent_spins else 0)

    def ask(self, name: str, *arguments: object) -> None:
        self.send(cloudpickle.dumps((name, arguments)))

    def call(self, name: str, *arguments: object) -> Any:
        """Ask, and wait for the answer with no time limit, as setting a worker up may be slow."""
        self.ask(name, *arguments)
        return self.receive(timed=False)

    def ask_service(self, name: str, *arguments: object) -> None:
        """A service takes and returns only our own types, for which `pickle` is the quicker."""
        self.send(pickle.dumps((name, arguments)))

    def send(self, message: bytes) -> None:
        self._owed += 1
        with suppress(ConnectionError):  # `receive` reports it
            self._channel.connection.send_bytes(message)

    def has_answer(self, patience: float = 0) -> bool:
        """Tell whether `receive` would return or raise at once."""
        return self._channel.ready(patience) or self.process.poll() is not None

    def receive(self, timed: bool = True) -> Any:
        """Return the answer to the last command, or raise what the worker raised."""
        message = self._next_answer(timed)
        while self._owed > 0:
            message = self._next_answer(timed)
        if message == STEP:
            return []
        succeeded, result = pickle.loads(message)
        if not succeeded:
            raise result
        return result

    def _next_answer(self, timed: bool) -> bytes:
        self._wait(self._timeout if timed else None)
        self._owed -= 1
        try:
            return self._channel.connection.recv_bytes()
        except (EOFError, ConnectionError):
            raise self.died() from None

    def _wait(self, timeout: float | None) -> None:
        started = time.monotonic()
        while not self._channel.ready(min(timeout or 1, 1)):
            if self.process.poll() is not None:  # dead, though a child of its holds the socket
                raise self.died()
            if timeout is not None and time.monotonic() - started >= timeout:
                raise self.hung()

    def hung(self) -> WorkerLost:
        self.process.kill()
        cause = f"the worker hangs: no answer within env_timeout={self._timeout:g} seconds."
        return WorkerLost(self.indices, cause)

    def died(self) -> WorkerLost:
        status = self.process.wait()
        how = (
            f"was killed by {signal.Signals(-status).name}"
            if status < 0
            else f"exited with status {status}"
        )
        return WorkerLost(self.indices, f"the worker process {how}.")

    def dismiss(self) -> None:
        """Tell the worker to close its environments and end."""
        for connection in (self._channel.connection, self.unrolls, self.requests):
            connection.close()

    def join(self, dismissed_at: float | None = None) -> None:
        """Wait for the worker to end, and kill it if it is late."""
        self.dismiss()
        deadline = (dismissed_at or time.monotonic()) + _GRACE_SECONDS
        try:
            self.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        os.close(self._lifeline)
