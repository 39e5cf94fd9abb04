"""Where a pool's workers run: on this machine, or as `briskrl.cluster` arranges."""

import os
from typing import Protocol

from briskrl.cores import allowed_cores, usable_cores
from briskrl.envs.loaded_code import Code
from briskrl.envs.worker import LocalProcess, Process


class Hosts(Protocol):
    """Starts the processes of one pool."""

    def start(self, position: int, memory: int) -> Process:
        """`position` is among the pool's workers. `memory` is the file of its shared buffers."""

    def vet(self, position: int, indices: range, code: Code) -> None:
        """Raise `HostRefused` if a worker has built its environments with other code."""

    def misplaced(self) -> int | None:
        """Return the position of a worker that would have more room if it were started anew."""


class Cluster(Protocol):
    def hosts(self) -> Hosts: ...

    def count_threads(self) -> int:
        """Return those of its workers. Wait until there is one."""


class ThisMachine:
    def __init__(self, workers: int, pinned: bool) -> None:
        self._spins = workers <= usable_cores()
        self._is_pinned = pinned and hasattr(os, "sched_setaffinity")

    def start(self, position: int, memory: int) -> Process:
        cores = allowed_cores()
        core = cores[-1 - position % len(cores)] if self._is_pinned else None
        return LocalProcess(memory, self._spins, core)

    def vet(self, position: int, indices: range, code: Code) -> None:
        pass

    def misplaced(self) -> int | None:
        return None
