"""How a sampler runs code of its own in a worker, beside the worker's environments."""

from multiprocessing.connection import Connection
from typing import NamedTuple

from briskrl.envs.contract import Buffers
from briskrl.envs.shard import Shard


class WorkerContext(NamedTuple):
    shard: Shard
    buffers: Buffers  # of all environments, in shared memory
    memory: int  # the descriptor of the file that holds them
    commands: Connection  # only to see whether one is waiting: the worker reads them
    unrolls: Connection  # the other ends of `Worker.unrolls` and `Worker.requests`
    requests: Connection


class Service:
    """What the command `start_service` builds from a context. Its methods become commands too."""

    def work_until_command(self) -> None:
        """Do whatever needs no command, and return once one is waiting."""
