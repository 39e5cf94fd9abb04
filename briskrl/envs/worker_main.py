"""A worker process: `python -m briskrl.envs.worker_main`. It serves one shard to its parent."""

import os
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from briskrl.envs.channel import STEP, Channel, shared_buffers
from briskrl.envs.contract import Buffers, EnvFailure
from briskrl.envs.shard import Shard
from briskrl.envs.viewer import show
from briskrl.sampling.asynchronous.actor import Actor
from briskrl.sampling.asynchronous.messages import Brief
from briskrl.sampling.runner import Kit, Runner, Start, Tape
from briskrl.seeding import GlobalGenerators, derive_seed
from briskrl.spaces.layout import Layout


class Server:
    """Answers the parent's commands. Those that it does not know go to the shard."""

    shard: Shard
    buffers: Buffers

    def __init__(self, channel: Channel, memory: int, sides: tuple[int, ...]) -> None:
        self._channel, self._memory, self._sides = channel, memory, sides
        self.actor: Actor | None = None

    def build(self, factory: bytes, indices: range, seed: int) -> None:
        unpickled = pickle.loads(factory)
        GlobalGenerators().seed(derive_seed(seed, "worker", indices.start))
        self.shard = Shard(unpickled, indices, seed)

    def attach(self, layout: Layout, count: int) -> None:
        buffers = shared_buffers(self._memory, layout, count)
        self.shard.attach(layout, buffers)
        self._layout = layout
        self.buffers = buffers.rows(slice(self.shard.indices.start, self.shard.indices.stop))

    def start_acting(self, brief: Brief) -> None:
        """From now on, step between commands without being asked to."""
        places = self.shard, self._layout, self.buffers, self._memory
        self.actor = Actor(brief, *places, *map(Connection, self._sides))

    def prepare_runner(self, kit: Kit) -> None:
        self._runner = Runner(self.shard, self.buffers, kit)

    def run(self, start: Start) -> Tape:
        """Play a whole rollout, unless a further message comes or the parent hangs up."""
        return self._runner.play(start, self._channel.connection.poll)

    show = staticmethod(show)

    def answer(self, message: bytes) -> bytes:
        try:
            if message == STEP:
                endings = self.shard.step(self.buffers.actions)
                return pickle.dumps((True, endings)) if endings else STEP
            name, arguments = pickle.loads(message)
            method = getattr(self, name, None) or getattr(self.shard, name)
            return bytes(cloudpickle.dumps((True, method(*arguments))))
        except (EnvFailure, AttributeError) as error:
            return pickle.dumps((False, error))
        except Exception:
            return pickle.dumps((False, RuntimeError(f"In a worker:\n{traceback.format_exc()}")))


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # nothing is ever written: this returns when the parent is gone
    os._exit(1)


def main(spin_seconds: float, connection: int, memory: int, lifeline: int, *sides: int) -> None:
    # A terminal or Slurm signals every process. The parent must save before the workers go.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    for descriptor in (connection, memory, lifeline, *sides):
        os.set_inheritable(descriptor, False)  # a simulator's process must not hold them open
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
    channel = Channel(connection, spin_seconds)
    server = Server(channel, memory, sides)
    try:
        while True:
            if server.actor:
                server.actor.act_until_readable(connection)
            channel.ready(None)
            channel.connection.send_bytes(server.answer(channel.connection.recv_bytes()))
    except (EOFError, ConnectionError):
        shard: Any = getattr(server, "shard", None)
        if shard:
            shard.close()


if __name__ == "__main__":
    main(float(sys.argv[1]), *map(int, sys.argv[2:]))
