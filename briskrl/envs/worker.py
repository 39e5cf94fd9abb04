"""The parent's handle on one worker: a process here, or one that a cluster's worker has started."""

import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol

import cloudpickle

from briskrl.envs.channel import BEAT, FAULT, INPUTS, REST, SLOW, STEP, Channel
from briskrl.envs.contract import Buffers, EnvFailure, WorkerLost
from briskrl.envs.journal import Journal
from briskrl.envs.remote_buffers import Inputs
from briskrl.envs.restarts import Supervision

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
SPIN_SECONDS = 0.001
GRACE_SECONDS = 2  # for the environments' close(), before the worker is killed
_NO_ENDINGS: tuple[Any, ...] = True, (), None, None


class Process(Protocol):
    """Runs `worker_main`.

    Attributes:
        connections: for commands, and for the asynchronous sampler's unrolls and requests to act.
        in_touch_since: when the way to it was last blocked. Its silence counts only from then.
    """

    connections: list[Connection]

    @property
    def in_touch_since(self) -> float: ...

    def has_ended(self) -> bool: ...

    def failure(self, indices: range) -> WorkerLost:
        """Say how it has ended."""

    def kill(self) -> None: ...

    def join(self, deadline: float) -> None:
        """Wait for it to end, now that its connections are closed. Kill it if it is late."""


class LocalProcess:
    """Starts from a module of its own, so it neither imports torch nor reruns the user's script.

    Args:
        memory: the descriptor of the file that holds the shared buffers.
        spins: whether it has a core of its own, on which to poll for commands.
        core: the core to pin it to.
    """

    in_touch_since = 0.0

    def __init__(self, memory: int, spins: bool, core: int | None = None) -> None:
        commands, *sides = (socket.socketpair() for _ in range(3))
        lifeline, self._lifeline = os.pipe()  # the worker exits when our end closes
        descriptors = (commands[1].fileno(), memory, lifeline, *(far.fileno() for _, far in sides))
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        arguments = map(str, ("briskrl.envs.worker_main", SPIN_SECONDS * spins, *descriptors))
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", *arguments],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            env={**os.environ, **dict.fromkeys(_THREAD_LIMITS, "1"), "PYTHONPATH": path},
        )
        self.pid = self._child.pid
        for _, far in (commands, *sides):
            far.close()
        self.connections = [Connection(near.detach()) for near, _ in (commands, *sides)]
        os.close(lifeline)
        if core is not None:
            os.sched_setaffinity(self.pid, {core})

    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def failure(self, indices: range) -> WorkerLost:
        status = self._child.wait()
        how = (
            f"was killed by {signal.Signals(-status).name}"
            if status < 0
            else f"exited with status {status}"
        )
        return WorkerLost(indices, f"the worker process {how}.")

    def kill(self) -> None:
        self._child.kill()

    def join(self, deadline: float) -> None:
        try:
            self._child.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()
        os.close(self._lifeline)


class Worker:
    """Sends commands, reads their answers and the notes in between, and notices a hang.

    Args:
        journal: it is kept up with the worker's.
        on_fault: takes each failure after which the worker restarts an environment. It may raise.
        parent_spins: whether the parent has a core of its own on which to poll for answers.

    Attributes:
        buffers: its rows of the parent's, if it cannot share them.
    """

    def __init__(
        self,
        indices: range,
        process: Process,
        rules: Supervision,
        journal: Journal,
        on_fault: Callable[[EnvFailure], None],
        parent_spins: bool,
    ) -> None:
        self.indices, self.process, self.journal = indices, process, journal
        self._rules, self._on_fault = rules, on_fault
        self._limits = {BEAT: rules.step_limit, SLOW: rules.slow_limit, REST: math.inf}
        commands, self.unrolls, self.requests = process.connections
        self.commands, self._channel = commands, Channel(commands, SPIN_SECONDS * parent_spins)
        self.buffers: Buffers | None = None
        self._is_joined = False
        self._owed = 0  # answers not read yet. An error or a signal may leave several
        self._answer: tuple[Any, ...] = _NO_ENDINGS
        self._heard_at, self._pace = 0.0, REST

    def ask(self, name: str, *arguments: object) -> None:
        self.send(cloudpickle.dumps((name, arguments)))

    def call(self, name: str, *arguments: object) -> Any:
        """Ask, and wait long for the answer, as setting a worker up may be slow."""
        self.ask(name, *arguments)
        return self.receive(timed=False)

    def ask_service(self, name: str, *arguments: object) -> None:
        """A service takes and returns only our own types, for which `pickle` is the quicker."""
        self.send(pickle.dumps((name, arguments)))

    def send(self, message: bytes) -> None:
        self._owed += 1
        self._heard_at, self._pace = time.monotonic(), BEAT
        if self.buffers:
            message = INPUTS + pickle.dumps((Inputs.of(self.buffers), message))
        with suppress(ConnectionError):  # `receive` reports it
            self.commands.send_bytes(message)

    def has_answer(self, patience: float = 0) -> bool:
        """Read what has come, and tell whether `receive` would return. Raise if it is lost."""
        while self._channel.ready(patience):
            if self._read():
                return True
            patience = 0
        self._check(timed=True)
        return False

    def receive(self, timed: bool = True) -> Any:
        """Return the answer to the last command, or raise what the worker raised."""
        while self._owed:
            if self._channel.ready(min(self._rules.beat_seconds, 1)):
                self._read()
            else:
                self._check(timed)
        succeeded, result, *_ = self._answer
        if not succeeded:
            raise result
        return result

    def _read(self) -> bool:
        """Take one message. Return whether it was the answer to the last command."""
        try:
            message = self.commands.recv_bytes()
        except (EOFError, OSError):
            raise self.died() from None
        if message == STEP:
            self._answer = _NO_ENDINGS
        elif message in self._limits:
            self._heard_at, self._pace = time.monotonic(), message
            return False
        elif message[:1] == FAULT:
            self._on_fault(pickle.loads(message[1:]))
            return False
        else:
            _, _, changes, outputs = self._answer = pickle.loads(message)
            if changes:
                self.journal.apply(changes)
            if outputs and self.buffers:
                outputs.write(self.buffers)
        self._owed -= 1
        return not self._owed

    def _check(self, timed: bool) -> None:
        if self.process.has_ended():  # though a child of its may hold the socket
            raise self.died()
        limit = max(self._limits[self._pace], 0 if timed else self._rules.slow_limit)
        if time.monotonic() > max(self._heard_at, self.process.in_touch_since) + limit:
            self.process.kill()
            key = f"env_timeout={self._rules.timeout:g}"
            if limit > self._rules.step_limit:
                key = f"restart_wait={self._rules.wait:g}"
            raise WorkerLost(self.indices, f"the worker hangs: no answer within {key} seconds.")

    def excuse_silence(self) -> None:
        """Start its time anew, since the parent has kept it waiting."""
        self._heard_at = time.monotonic()

    def died(self) -> WorkerLost:
        return self.process.failure(self.indices)

    def dismiss(self) -> None:
        """Tell the worker to close its environments and end."""
        for connection in self.process.connections:
            connection.close()

    def join(self, dismissed_at: float | None = None) -> None:
        self.dismiss()
        if not self._is_joined:
            self._is_joined = True
            self.process.join((dismissed_at or time.monotonic()) + GRACE_SECONDS)
