"""Collect lockstep's rollouts, bit for bit, with processes that meet only once in each."""

from functools import partial
from time import perf_counter

import numpy as np

from briskrl.envs.contract import EnvFailure
from briskrl.envs.pool import Pool
from briskrl.envs.shard import Shard
from briskrl.envs.worker import Worker
from briskrl.interfaces import Actor, PortableActor
from briskrl.sampling.lockstep import LockstepSampler
from briskrl.sampling.worker_collector import (
    CollectorConfig,
    CollectorService,
    CollectRequest,
    CollectResult,
    ShardCollector,
)

# Of collecting in lockstep, before the workers load the kernels. That takes about a second, which a
# short run would not win back.
_SECONDS_IN_LOCKSTEP = 0.5
Results = dict[range, CollectResult]  # by the environments' indices


class WorkerSideSampler(LockstepSampler):
    """Each process plays its share with a copy of the actor, and the unrolls are joined in order.

    The weights and the noise are fixed before a rollout, and with one task and no replays an
    episode's spec depends only on its own environment. Any other rollout is played in lockstep.
    """

    envs: Pool
    _seconds_in_lockstep = 0.0
    _portable: PortableActor | None = None  # follows the agent's weights
    _local_collector: ShardCollector | None = None
    _are_schedulers_in_step = False  # the collectors' branches with the run's own

    def redraw_tasks(self) -> None:
        super().redraw_tasks()
        self._are_schedulers_in_step = False

    def _play(self, actor: Actor, noise: np.ndarray) -> None:
        can_split = actor.is_split_invariant and self.scheduler.is_independent
        if not can_split or self._seconds_in_lockstep < _SECONDS_IN_LOCKSTEP:
            started = perf_counter()
            super()._play(actor, noise)
            self._seconds_in_lockstep += perf_counter() - started
            self._are_schedulers_in_step = False
            return
        self._steps_done, self._unroll.endings = 0, []
        with self.envs.shares() as (local, workers):
            if self._portable is None:
                self._start_collectors(actor, local, workers)
            results = self._collect_shares(local, workers, noise)
        self._join(results)
        self._are_schedulers_in_step = True

    def _start_collectors(self, actor: Actor, local: Shard | None, workers: list[Worker]) -> None:
        def config_for(envs: range) -> CollectorConfig:
            portable = actor.portable(len(envs))
            assert portable is not None
            steps, scheduler = self.rollouts.steps, self.scheduler.branch(0)
            return CollectorConfig(self.envs.layout, steps, portable, scheduler)

        for worker in workers:
            worker.ask("start_service", CollectorService, config_for(worker.indices))
        if local:
            config = config_for(local.indices)
            self._local_collector = ShardCollector(config, local, self.envs.buffers)
        for worker in workers:
            worker.receive()
        self._portable = actor.portable(1)

    def _collect_shares(
        self, local: Shard | None, workers: list[Worker], noise: np.ndarray
    ) -> Results:
        """Return every share's result, or those that have come once one has an error."""
        assert self._portable is not None
        weights = self._portable.weights()

        def request_for(envs: range) -> CollectRequest:
            columns = self._unroll.columns(envs)
            return CollectRequest(
                weights,
                noise=noise[:, columns],
                starts=self._unroll.starts[-1, columns],
                assignments={}
                if self._are_schedulers_in_step
                else self.scheduler.assignments(envs),
                mixture=self.scheduler.mixture,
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
        for result in results.values():
            self._unroll.insert(result.unroll)
            self._unroll.endings += result.unroll.endings
            self.scheduler.adopt(result.assignments)
        for _ in self._unroll.endings:  # as lockstep has, so that later draws are the same
            self.scheduler.draw_task()
        self._unroll.endings.sort(key=lambda end: (end.step, end.is_cut, end.env))
        for result in results.values():
            if result.error:
                self._steps_done = result.steps_done
                raise result.error
