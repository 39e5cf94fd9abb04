"""A worker process: `python -m briskrl.envs.worker_main`. It serves one shard to its parent."""

import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import cloudpickle

from briskrl.envs.channel import INPUTS, STEP, Channel, Pulse
from briskrl.envs.contract import HostRefused
from briskrl.envs.journal import Journal
from briskrl.envs.loaded_code import Code, loaded_code
from briskrl.envs.remote_buffers import Outputs
from briskrl.envs.restarts import Supervision
from briskrl.envs.services import Server
from briskrl.envs.shard import Shard
from briskrl.envs.shared_memory import workers_file
from briskrl.envs.supervised import SupervisedShard
from briskrl.errors import ENDING_SIGNALS, UserError
from briskrl.seeding import GlobalGenerators, derive_seed


class WorkerServer(Server):
    """Answers the commands that the parent sends."""

    def __init__(self, channel: Channel, unrolls: int, requests: int) -> None:
        self.commands = channel.connection
        self.unrolls, self.requests = Connection(unrolls), Connection(requests)
        self._journal: Journal | None = None

    def build(
        self,
        factory: bytes,
        indices: range,
        seed: int,
        threads: int,
        rules: Supervision,
        generation: int,
    ) -> Code:
        """On another machine, return the code that it has taken."""
        try:
            unpickled = pickle.loads(factory)
        except (ImportError, AttributeError) as error:
            if not rules.is_remote:
                raise
            raise HostRefused(indices, f"it lacks the environment's code ({error}).") from None
        GlobalGenerators().seed(derive_seed(seed, "worker", indices.start) + generation)
        self.pulse = Pulse(self.commands, rules.beat_seconds)
        if not (rules.recovers or rules.timeout):
            self.shard = Shard(unpickled, indices, seed, threads=threads)
            return {}
        shard = SupervisedShard(unpickled, indices, seed, threads, rules, self.pulse, generation)
        self.shard, self._journal = shard, shard.journal if rules.recovers else None
        return loaded_code() if rules.is_remote else {}

    def answer(self, message: bytes) -> bytes:
        """Return whether it succeeded, the result, the journal's changes, and any outputs."""
        own, dumps = None, pickle.dumps
        try:
            if message[:1] == INPUTS:
                inputs, message = pickle.loads(message[1:])
                if not self.service.plays_unasked:
                    own = self.buffers.rows(self.shard.indices)
                    inputs.write(own)
            if message == STEP:
                result = endings = self.shard.step(self.actions)
                if not (endings or self._journal):
                    return STEP
            else:
                name, arguments = pickle.loads(message)
                dumps = dumps if hasattr(self.service, name) else cloudpickle.dumps
                result, endings = self.method(name)(*arguments), None
            journal = None if self.service.plays_unasked else self._journal
            changes = journal and journal.pop_changes()
            outputs = own and Outputs.of(own, self.shard.indices, endings)
            return bytes(dumps((True, result, changes, outputs)))
        except (UserError, AttributeError) as error:
            return pickle.dumps((False, error, None, None))
        except Exception:
            unexpected = RuntimeError(f"In a worker:\n{traceback.format_exc()}")
            return pickle.dumps((False, unexpected, None, None))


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
    workers_file.set(memory)
    channel = Channel(Connection(connection), spin_seconds)
    server = WorkerServer(channel, *sides)
    with suppress(EOFError, ConnectionError):
        while True:
            server.service.work_until_command()
            channel.ready(None)
            channel.connection.send_bytes(server.answer(channel.connection.recv_bytes()))
    if hasattr(server, "shard"):
        server.shard.close()


if __name__ == "__main__":
    main(float(sys.argv[1]), *map(int, sys.argv[2:]))
