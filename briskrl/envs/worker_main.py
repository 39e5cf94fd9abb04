"""A worker process: `python -m briskrl.envs.worker_main`. It serves one shard to its parent."""

import os
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

import cloudpickle

from briskrl.envs.channel import STEP, Channel
from briskrl.envs.services import Server
from briskrl.envs.shard import Shard
from briskrl.errors import ENDING_SIGNALS, UserError
from briskrl.seeding import GlobalGenerators, derive_seed


class WorkerServer(Server):
    """Answers the commands that the parent sends."""

    def __init__(self, channel: Channel, unrolls: int, requests: int) -> None:
        self.commands = channel.connection
        self.unrolls, self.requests = Connection(unrolls), Connection(requests)

    def build(self, factory: bytes, indices: range, seed: int) -> None:
        unpickled = pickle.loads(factory)
        GlobalGenerators().seed(derive_seed(seed, "worker", indices.start))
        self.shard = Shard(unpickled, indices, seed)

    def answer(self, message: bytes) -> bytes:
        try:
            if message == STEP:
                endings = self.shard.step(self.actions)
                return pickle.dumps((True, endings)) if endings else STEP
            name, arguments = pickle.loads(message)
            dumps = pickle.dumps if hasattr(self.service, name) else cloudpickle.dumps
            return bytes(dumps((True, self.method(name)(*arguments))))
        except (UserError, AttributeError) as error:
            return pickle.dumps((False, error))
        except Exception:
            return pickle.dumps((False, RuntimeError(f"In a worker:\n{traceback.format_exc()}")))


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # nothing is ever written: this returns when the parent is gone
    os._exit(1)


def main(spin_seconds: float, connection: int, memory: int, lifeline: int, *sides: int) -> None:
    # A terminal or Slurm signals every process. The parent must save before the workers go.
    for number in ENDING_SIGNALS:
        signal.signal(number, lambda *_: None)
    for descriptor in (connection, memory, lifeline, *sides):
        os.set_inheritable(descriptor, False)  # a simulator's process must not hold them open
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
    channel = Channel(connection, spin_seconds)
    server = WorkerServer(channel, *sides)
    try:
        while True:
            server.service.work_until_command()
            channel.ready(None)
            channel.connection.send_bytes(server.answer(channel.connection.recv_bytes()))
    except (EOFError, ConnectionError):
        if hasattr(server, "shard"):
            server.shard.close()


if __name__ == "__main__":
    main(float(sys.argv[1]), *map(int, sys.argv[2:]))
