"""Collect lockstep's rollouts, bit for bit, with processes that meet only once in each."""

from functools import partial
from time import perf_counter

import numpy as np

from briskrl.envs.contract import EnvFailure
from briskrl.envs.pool import Pool
from briskrl.envs.shard import Shard
from briskrl.envs.worker import Worker
from briskrl.interfaces import Actor, MobileActor, PortableActor
from briskrl.sampling.lockstep import LockstepSampler
from briskrl.sampling.worker_collector import (
    CollectorConfig,
    CollectorService,
    CollectRequest,
    CollectResult,
    ShardCollector,
)

# Of collecting in lockstep, before the workers are given the actor. That takes a fraction of a
# second, which a short run would not win back.
_SECONDS_IN_LOCKSTEP = 0.5
Results = dict[range, CollectResult]  # by the environments' indices


class WorkerSideSampler(LockstepSampler):
    """Each process plays its share with a copy of the actor, and the unrolls are joined in order.

    The weights, the noise and what may be replayed are fixed before a rollout, and an episode's spec
    depends only on its own environment. If the actor cannot be split, it is played in lockstep.
    """

    envs: Pool
    _seconds_in_lockstep = 0.0  # since the actor last changed
    _version = 0  # of the actor
    _copies: dict[range, PortableActor] | None = None  # they follow the agent's weights
    _local_collector: ShardCollector | None = None
    _are_schedulers_in_step = False  # the collectors' branches with the run's own

    def redraw_tasks(self) -> None:
        super().redraw_tasks()
        self._are_schedulers_in_step = False

    def _play(self, actor: Actor, noise: np.ndarray) -> None:
        if isinstance(actor, MobileActor) and self._is_worth_splitting(actor):
            with self.envs.shares() as (local, workers):
                shares = [each.indices for each in (local, *workers) if each]
                if all(actor.can_split(len(envs)) for envs in shares):
                    self._steps_done, self._unroll.endings = 0, []
                    if self._copies is None:
                        self._start_collectors(actor, local, workers)
                    self._join(self._collect_shares(local, workers, noise))
                    self._are_schedulers_in_step = True
                    return
        started = perf_counter()
        super()._play(actor, noise)
        self._seconds_in_lockstep += perf_counter() - started
        self._are_schedulers_in_step = False

    def _is_worth_splitting(self, actor: MobileActor) -> bool:
        if actor.version != self._version:
            self._version, self._copies, self._seconds_in_lockstep = actor.version, None, 0.0
            self._are_schedulers_in_step = False
        return self._seconds_in_lockstep >= _SECONDS_IN_LOCKSTEP and self.scheduler.is_independent

    def _start_collectors(
        self, actor: MobileActor, local: Shard | None, workers: list[Worker]
    ) -> None:
        copies = self._copies = {}

        def config_for(envs: range) -> CollectorConfig:
            portable, follower = actor.portable(len(envs)), actor.portable(len(envs))
            assert portable is not None and follower is not None
            copies[envs] = follower
            sizes = self.rollouts.steps, self.rollouts.states.shape[-1]
            return CollectorConfig(self.envs.layout, *sizes, portable, self.scheduler.branch(0))

        for worker in workers:
            worker.ask("start_service", CollectorService, config_for(worker.indices))
        if local:
            config = config_for(local.indices)
            self._local_collector = ShardCollector(config, local, self.envs.buffers)
        for worker in workers:
            worker.receive()

    def _collect_shares(
        self, local: Shard | None, workers: list[Worker], noise: np.ndarray
    ) -> Results:
        """Return every share's result, or those that have come once one has an error."""
        copies, replays = self._copies, self.scheduler.frozen_replays()
        assert copies is not None
        states = self.rollouts.states.numpy()[0]

        def request_for(envs: range) -> CollectRequest:
            columns = self._unroll.columns(envs)
            return CollectRequest(
                copies[envs].weights(),
                noise=noise[:, columns],
                starts=self._unroll.starts[-1, columns],
                states=states[columns],
                assignments={}
                if self._are_schedulers_in_step
                else self.scheduler.assignments(envs),
                mixture=self.scheduler.mixture,
                replays=replays,
                cuts=self._cuts,
            )

        for worker in workers:
            worker.ask_service("collect", request_for(worker.indices))
        results: Results = {}
        self.env_seconds = 0.0
        if local and self._local_collector:
            has_failed = partial(self._receive, workers, results, waits=False)
            own = self._local_collector.collect(request_for(local.indices), has_failed)
            results[local.indices], self.env_seconds = own, own.env_seconds
        started = perf_counter()
        self._receive(workers, results, waits=True)
        self.env_seconds += perf_counter() - started
        return results

    def _receive(self, workers: list[Worker], results: Results, waits: bool) -> bool:
        """Add the workers' results, up to one with an error. Return whether there is such a one."""
        for worker in workers:
            if any(result.error for result in results.values()):
                break
            if worker.indices not in results and (waits or worker.has_answer()):
                try:
                    results[worker.indices] = worker.receive()
                except EnvFailure as failure:  # it died, and its unroll with it
                    first = self._tracker.clocks.max() * self.envs.num_envs
                    frames = f"{first} to {first + self.rollouts.size - 1}"
                    failure.where = f" (in frames {frames}; set env_timeout to be told which)"
                    raise
        return any(result.error for result in results.values())

    def _join(self, results: Results) -> None:
        """Store the shares, in the order that lockstep gives. If one has an error, raise it."""
        values, states = self.rollouts.values.numpy(), self.rollouts.states.numpy()
        for envs, result in results.items():
            columns = self._unroll.columns(envs)
            values[:-1, columns], states[:, columns] = result.values, result.states
            self._unroll.insert(result.unroll)
            self._unroll.endings += result.unroll.endings
            self.scheduler.adopt(result.assignments)
        self._unroll.endings.sort(key=lambda end: (end.step, end.is_cut, end.env))
        for result in results.values():
            if result.error:
                self._steps_done = result.steps_done
                raise result.error
