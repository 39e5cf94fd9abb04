"""Worker-side inference: one process plays its share of a rollout, with a copy of the actor."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from briskrl.envs.contract import Buffers
from briskrl.envs.services import Service, WorkerContext
from briskrl.envs.shard import Shard
from briskrl.errors import UserError
from briskrl.interfaces import PortableActor
from briskrl.sampling.collector import Collector, Cuts, Scheduling
from briskrl.sampling.ending_order import BoardLayout, EndingBoard, ShareScheduler
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.sampling.unroll import Unroll
from briskrl.spaces.layout import Layout
from briskrl.spaces.noise import Noise

_POLL_SECONDS = 0.1  # between checks of whether the share is still wanted


class CollectorConfig(NamedTuple):
    layout: Layout
    state_size: int
    noise: Noise
    actor: PortableActor
    board: BoardLayout


class CollectRequest(NamedTuple):
    """All that a process needs, beside its environments, to play its share of one rollout."""

    weights: np.ndarray
    noise: np.ndarray
    starts: np.ndarray
    states: np.ndarray
    scheduler: EpisodeScheduler  # a forecast
    cuts: Cuts


class CollectResult(NamedTuple):
    unroll: Unroll
    values: np.ndarray  # (steps, envs), if the actor computes them
    states: np.ndarray  # (steps + 1, envs, state_size)
    steps_done: int
    error: UserError | None  # of the next step
    env_seconds: float


class ShardCollector:
    """A collector with an unroll and an actor of its own."""

    def __init__(
        self, config: CollectorConfig, shard: Shard, buffers: Buffers, memory: int
    ) -> None:
        self._actor, self._shard, self._buffers = config.actor, shard, buffers
        self._board = EndingBoard(memory, config.board)
        self._unroll = Unroll.allocate(config.layout, config.board.steps, shard.indices)
        self._arrays = self._unroll.acting_arrays(config.state_size, config.noise)
        self._collector: Collector | None = None
        self._act = config.actor.acting_on(self._arrays)

    def collect(self, request: CollectRequest, is_cancelled: Callable[[], bool]) -> CollectResult:
        """Play to the rollout's end, to an error, or until the rest is no longer wanted."""
        shard, unroll = self._shard, self._unroll
        self._actor.load(request.weights)
        values, states = self._arrays["values"], self._arrays["states"]
        self._arrays["noise"][:], unroll.starts[-1] = request.noise, request.starts
        states[0] = request.states
        scheduler: Scheduling = request.scheduler
        is_ordered = not request.scheduler.is_independent
        if is_ordered:
            scheduler = ShareScheduler(
                request.scheduler, self._board, unroll, self._buffers, is_cancelled
            )
            shard.before_reset = scheduler.before_reset
        collector = self._collector = self._collector or Collector(
            shard, self._buffers, scheduler, unroll
        )
        collector.scheduler = scheduler
        steps_done = self._board.steps_done[shard.indices.start : shard.indices.stop]
        error, next_poll = None, _POLL_SECONDS
        try:
            for _ in collector.play(self._act, request.cuts):
                if is_ordered:
                    steps_done.fill(collector.step)
                if collector.env_seconds > next_poll:
                    next_poll = collector.env_seconds + _POLL_SECONDS
                    if is_cancelled():
                        break
        except UserError as raised:
            error = raised
        finally:
            shard.before_reset, steps_done[:] = None, unroll.steps
        return CollectResult(unroll, values, states, collector.step, error, collector.env_seconds)


class CollectorService(Service):
    """A `ShardCollector` in a worker."""

    def __init__(self, context: WorkerContext, config: CollectorConfig) -> None:
        self._collector = ShardCollector(config, context.shard, context.buffers, context.memory)
        self._commands = context.commands

    def collect(self, request: CollectRequest) -> CollectResult:
        """It ends early if a further command comes, or the parent hangs up."""
        return self._collector.collect(request, is_cancelled=self._commands.poll)
