"""Collect lockstep's rollouts, bit for bit, with processes that synchronise once per rollout."""

from functools import cached_property, partial
from time import perf_counter

import numpy as np

from briskrl.envs.contract import EnvFailure
from briskrl.envs.pool import Arguments, Pool
from briskrl.envs.shared_memory import Shared
from briskrl.interfaces import Actor, MobileActor, PortableActor
from briskrl.sampling.ending_order import EndingBoard
from briskrl.sampling.lockstep import LockstepSampler
from briskrl.sampling.worker_collector import CollectRequest, CollectResult, ShardCollector

# How long to collect in lockstep before the workers are given the actor. Handing it over takes a
# fraction of a second, which a short run would not win back.
_SECONDS_IN_LOCKSTEP = 0.5
_POLL_SECONDS = 0.1
Results = dict[range, CollectResult]  # by the environments' indices


class WorkerSideSampler(LockstepSampler):
    """Each process plays its share with a copy of the actor, and the unrolls are joined in order.

    The weights, the noise and the scheduler's draws are fixed before a rollout. If the actor cannot
    be split, or the draws cannot be foreseen, it is played in lockstep.
    """

    envs: Pool
    _seconds_in_lockstep = 0.0  # since the actor last changed
    _version = 0  # of the actor
    _copies: dict[range, PortableActor] | None = None  # they follow the agent's weights

    @cached_property
    def _board(self) -> Shared[EndingBoard]:
        return self.envs.share_arrays(partial(EndingBoard, self.rollouts.steps, self.envs.num_envs))

    def _play(self, actor: Actor, noise: np.ndarray) -> None:
        if isinstance(actor, MobileActor) and self._can_split(actor):
            self._steps_done, self._unroll.endings = 0, []
            with self.envs.lock:
                if self._copies is None:
                    self._start_collectors(actor)
                self._join(self._collect_shares(noise))
            return
        started = perf_counter()
        super()._play(actor, noise)
        self._seconds_in_lockstep += perf_counter() - started

    def _can_split(self, actor: MobileActor) -> bool:
        if actor.version != self._version:
            self._version, self._copies, self._seconds_in_lockstep = actor.version, None, 0.0
        if self._seconds_in_lockstep < _SECONDS_IN_LOCKSTEP:
            return False
        self._forecast = self.scheduler.forecast()
        return self._forecast is not None and all(map(actor.can_split, map(len, self.envs.shares)))

    def _start_collectors(self, actor: MobileActor) -> None:
        copies: dict[range, PortableActor] = {}
        self._copies, state_size = copies, self.rollouts.states.shape[-1]

        def arguments(envs: range) -> Arguments:
            portable, follower = actor.portable(len(envs)), actor.portable(len(envs))
            assert portable is not None and follower is not None
            copies[envs] = follower
            return ShardCollector, self.envs.layout, state_size, self._noise, portable, self._board

        self.envs.call_shards("start_service", arguments)

    def _collect_shares(self, noise: np.ndarray) -> Results:
        """Return every share's result, or those that have come once one has an error."""
        copies, forecast = self._copies, self._forecast
        assert copies is not None and forecast is not None
        self._board.arrays.clear()
        states = self.rollouts.states.numpy()[0]

        def request_for(envs: range) -> CollectRequest:
            columns = self._unroll.columns(envs)
            return CollectRequest(
                copies[envs].weights(),
                noise=noise[:, columns],
                starts=self._unroll.starts[-1, columns],
                states=states[columns],
                scheduler=forecast,
                cuts=self._cuts,
            )

        for worker in self.envs.workers:
            worker.ask_service("collect", request_for(worker.indices))
        results: Results = {}
        self.env_seconds = 0.0
        if local := self.envs.local:
            envs, has_failed = local.shard.indices, partial(self._receive, results, patience=0)
            results[envs] = local.method("collect")(request_for(envs), has_failed)
            self.env_seconds = results[envs].env_seconds
        started = perf_counter()
        while len(results) < len(copies) and not self._receive(results, _POLL_SECONDS):
            pass  # each in turn, since one may be waiting for another that has died
        self.env_seconds += perf_counter() - started
        return results

    def _receive(self, results: Results, patience: float) -> bool:
        """Add the workers' results, up to one with an error. Return whether there is such a one."""
        for worker in self.envs.workers:
            if any(result.error for result in results.values()):
                break
            if worker.indices not in results and worker.has_answer(patience):
                try:
                    results[worker.indices] = worker.receive()
                except EnvFailure as failure:  # it died, and its unroll with it
                    self._board.arrays.steps_done[:] = self.rollouts.steps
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
        self._unroll.endings.sort(key=lambda end: (end.step, end.is_cut, end.env))
        for ending in self._unroll.endings:
            self.scheduler.advance(ending.env, self.envs.buffers)
        for result in results.values():
            if result.error:
                self._steps_done = result.steps_done
                raise result.error
