"""How a pool's commands reach a shard, and how a sampler runs code of its own beside one."""

from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from briskrl.envs.channel import Pulse
from briskrl.envs.contract import Buffers
from briskrl.envs.pace import Pace, measure_pace
from briskrl.envs.shard import Shard
from briskrl.envs.shared_memory import Shared
from briskrl.errors import warnings_so_far
from briskrl.spaces.layout import Layout


class Service:
    """What the command `start_service` builds. Its methods become commands too."""

    plays_unasked = False  # then the shard's buffers are its own, and no command follows them

    def work_until_command(self) -> None:
        """In a worker, do whatever needs no command, and return once one is waiting."""


class Server:
    """Runs the commands for one shard, in the trainer's process or in a worker."""

    shard: Shard
    buffers: Buffers  # of all environments
    service = Service()
    # Only a worker has these.
    commands: Connection  # a service may only look whether one is waiting
    pulse: Pulse
    unrolls: Connection  # the other ends of `Worker.unrolls` and `Worker.requests`
    requests: Connection

    def method(self, name: str) -> Callable[..., Any]:
        """A command names a method of the service, of the server or of the shard."""
        found = getattr(self.service, name, None) or getattr(self, name, None)
        return found or getattr(self.shard, name)

    def attach(self, layout: Layout, buffers: Buffers | Shared[Buffers]) -> None:
        self.layout = layout
        self.buffers = buffers.arrays if isinstance(buffers, Shared) else buffers
        self.actions = self.buffers.actions[self.shard.indices.start : self.shard.indices.stop]
        self.shard.attach(layout, self.buffers)

    def start_service(self, build: Callable[..., Service], *arguments: object) -> None:
        self.service = build(self, *arguments)

    def pace(self) -> Pace:
        return measure_pace(self.shard, self.layout, self.buffers)

    warnings_so_far = staticmethod(warnings_so_far)
