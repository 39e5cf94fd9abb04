"""Worker-side inference: one process plays its share of a rollout, with a copy of the actor."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from briskrl.envs.contract import Buffers
from briskrl.envs.services import Service, WorkerContext
from briskrl.envs.shard import Shard
from briskrl.errors import UserError
from briskrl.interfaces import PortableActor
from briskrl.sampling.collector import Collector, Cuts
from briskrl.sampling.scheduler import Assignment, EpisodeScheduler, Mixture, Replays
from briskrl.sampling.unroll import Unroll
from briskrl.spaces.layout import Layout

_POLL_SECONDS = 0.1  # between checks of whether the share is still wanted


class CollectorConfig(NamedTuple):
    layout: Layout
    steps: int
    state_size: int
    actor: PortableActor
    scheduler: EpisodeScheduler  # a branch, which draws the specs that the run's own would


class CollectRequest(NamedTuple):
    """What a share of one rollout follows from, beside its environments."""

    weights: np.ndarray
    noise: np.ndarray
    starts: np.ndarray
    states: np.ndarray
    assignments: dict[int, Assignment]  # those that the collector's scheduler does not have yet
    mixture: Mixture
    replays: Replays | None
    cuts: Cuts


class CollectResult(NamedTuple):
    unroll: Unroll
    values: np.ndarray  # (steps, envs), if the actor computes them
    states: np.ndarray  # (steps + 1, envs, state_size)
    assignments: dict[int, Assignment]  # of the environments in which an episode has ended
    steps_done: int
    error: UserError | None  # of the next step
    env_seconds: float


class ShardCollector:
    """A collector with an unroll and an actor of its own."""

    def __init__(self, config: CollectorConfig, shard: Shard, buffers: Buffers) -> None:
        self._actor, self._scheduler = config.actor, config.scheduler
        unroll = Unroll.allocate(config.layout, config.steps, shard.indices)
        self._collector = Collector(shard, buffers, config.scheduler, unroll)
        self._arrays = unroll.acting_arrays(config.state_size)
        self._act = config.actor.acting_on(self._arrays)

    def collect(self, request: CollectRequest, is_cancelled: Callable[[], bool]) -> CollectResult:
        """Play to the rollout's end, to an error, or until the rest is no longer wanted."""
        collector, unroll = self._collector, self._collector.unroll
        self._actor.load(request.weights)
        values, states = self._arrays["values"], self._arrays["states"]
        self._arrays["noise"][:], unroll.starts[-1] = request.noise, request.starts
        states[0], self._scheduler.replays = request.states, request.replays
        self._scheduler.adopt(request.assignments)
        self._scheduler.set_mixture(request.mixture)
        error, next_poll = None, _POLL_SECONDS
        try:
            for _ in collector.play(self._act, request.cuts):
                if collector.env_seconds > next_poll:
                    next_poll = collector.env_seconds + _POLL_SECONDS
                    if is_cancelled():
                        break
        except UserError as raised:
            error = raised
        assignments = self._scheduler.assignments({ending.env for ending in unroll.endings})
        return CollectResult(
            unroll, values, states, assignments, collector.step, error, collector.env_seconds
        )


class CollectorService(Service):
    """A `ShardCollector` in a worker."""

    def __init__(self, context: WorkerContext, config: CollectorConfig) -> None:
        self._collector = ShardCollector(config, context.shard, context.buffers)
        self._commands = context.commands

    def collect(self, request: CollectRequest) -> CollectResult:
        """It ends early if a further command comes, or the parent hangs up."""
        return self._collector.collect(request, is_cancelled=self._commands.poll)
