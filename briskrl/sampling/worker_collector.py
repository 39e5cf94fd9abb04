"""Worker-side inference: one process plays its share of a rollout, with a copy of the actor."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from briskrl.envs.services import Server, Service
from briskrl.envs.shared_memory import Shared
from briskrl.errors import UserError
from briskrl.interfaces import PortableActor
from briskrl.sampling.collector import Collector, Cuts, Scheduling
from briskrl.sampling.ending_order import EndingBoard, ShareScheduler
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.sampling.unroll import Unroll
from briskrl.spaces.layout import Layout
from briskrl.spaces.noise import Noise

_POLL_SECONDS = 0.1  # between checks of whether the share is still wanted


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


class ShardCollector(Service):
    """A collector with an unroll and an actor of its own."""

    def __init__(
        self,
        server: Server,
        layout: Layout,
        state_size: int,
        noise: Noise,
        actor: PortableActor,
        board: Shared[EndingBoard],
    ) -> None:
        self._server, self._actor, self._board = server, actor, board.arrays
        self._unroll = Unroll.allocate(layout, len(self._board.endings), server.shard.indices)
        self._arrays = self._unroll.acting_arrays(state_size, noise)
        self._collector: Collector | None = None
        self._act = actor.acting_on(self._arrays)

    def collect(
        self, request: CollectRequest, is_cancelled: Callable[[], bool] | None = None
    ) -> CollectResult:
        """Play to the rollout's end, to an error, or until the rest is no longer wanted.

        In a worker, that is when a further command comes, or the parent hangs up.
        """
        is_cancelled = is_cancelled or self._is_asked_again
        shard, buffers, unroll = self._server.shard, self._server.buffers, self._unroll
        self._actor.load(request.weights)
        values, states = self._arrays["values"], self._arrays["states"]
        self._arrays["noise"][:], unroll.starts[-1] = request.noise, request.starts
        states[0] = request.states
        scheduler: Scheduling = request.scheduler
        is_ordered = not request.scheduler.is_independent
        if is_ordered:
            scheduler = ShareScheduler(
                request.scheduler, self._board, unroll, buffers, is_cancelled
            )
            shard.before_reset = scheduler.before_reset
        collector = self._collector = self._collector or Collector(
            shard, buffers, scheduler, unroll
        )
        collector.scheduler = scheduler
        steps_done = self._board.steps_done[shard.indices.start : shard.indices.stop]
        error, next_poll = None, _POLL_SECONDS
        try:
            for _ in collector.play(self._act, request.cuts):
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

    def _is_asked_again(self) -> bool:
        self._server.pulse.beat()  # it may be waiting for a worker that is being restarted
        return self._server.commands.poll()
