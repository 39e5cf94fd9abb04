"""Collect lockstep's rollouts, bit for bit, with processes that synchronise once per rollout."""

from collections.abc import Callable
from functools import cached_property, partial
from time import perf_counter

import numpy as np

from briskrl.envs.contract import EnvFailure, WorkerLost
from briskrl.envs.pool import Pool
from briskrl.envs.restarts import Loss
from briskrl.envs.shared_memory import Shared
from briskrl.envs.worker import Worker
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

    @cached_property
    def _copies(self) -> dict[Worker | None, PortableActor]:
        """By the worker that has its twin, or None for this process. They follow the agent."""
        return {}

    @cached_property
    def _board(self) -> Shared[EndingBoard]:
        return self.envs.share_arrays(partial(EndingBoard, self.rollouts.steps, self.envs.num_envs))

    def _play(self, actor: Actor, noise: np.ndarray) -> None:
        if isinstance(actor, MobileActor) and self._can_split(actor):
            self._steps_done, self._unroll.endings = 0, []
            with self.envs.lock:
                self._start_collectors(actor)
                self._join(self._collect_shares(actor, noise))
            return
        started = perf_counter()
        super()._play(actor, noise)
        self._seconds_in_lockstep += perf_counter() - started

    def _can_split(self, actor: MobileActor) -> bool:
        if actor.version != self._version:
            self._version, self._seconds_in_lockstep = actor.version, 0.0
            self._copies.clear()
        rules = self.envs.rules
        if self._seconds_in_lockstep < _SECONDS_IN_LOCKSTEP and not rules.is_remote:
            return False
        # Endings are put in order through shared memory, where a lost worker's must come again.
        is_repeatable = rules.is_deterministic or self.envs.identity.is_stock
        has_board = not rules.is_remote and (is_repeatable or not rules.recovers)
        if not (has_board or self.scheduler.is_independent):
            return False
        self._forecast = self.scheduler.forecast()
        return self._forecast is not None and all(map(actor.can_split, map(len, self.envs.shares)))

    def _start_collectors(self, actor: MobileActor) -> None:
        """Give each process that has none a collector, with a copy of the actor."""
        pool, copies, state_size = self.envs, self._copies, self.rollouts.states.shape[-1]
        while new := [envs for envs, owner in self._owners().items() if owner not in copies]:
            common = ShardCollector, pool.layout, state_size, self._noise
            arguments = {envs: (*common, actor.portable(len(envs)), self._board) for envs in new}
            pool.call_shards("start_service", arguments.get, timed=False)
            owners = self._owners()
            for envs in new:
                follower = actor.portable(len(envs))
                assert follower is not None
                copies[owners[envs]] = follower
            for gone in copies.keys() - set(owners.values()):
                del copies[gone]

    def _owners(self) -> dict[range, Worker | None]:
        return dict.fromkeys(self.envs.shares) | {each.indices: each for each in self.envs.workers}

    def _collect_shares(self, actor: MobileActor, noise: np.ndarray) -> Results:
        """Return every share's result, or those that have come once one has an error."""
        pool, forecast, states = self.envs, self._forecast, self.rollouts.states.numpy()[0]
        assert forecast is not None
        self._board.arrays.clear()
        losses: dict[int, Loss] = {}

        def request_for(envs: range, owner: Worker | None) -> CollectRequest:
            columns = self._unroll.columns(envs)
            return CollectRequest(
                self._copies[owner].weights(),
                noise=noise[:, columns],
                starts=self._unroll.starts[-1, columns],
                states=states[columns],
                scheduler=forecast,
                cuts=self._cuts,
            )

        def collect_again(position: int, failure: WorkerLost) -> None:
            losses[position] = self._replace(position, failure, losses.get(position))
            self._start_collectors(actor)
            new = pool.workers[position]
            new.ask_service("collect", request_for(new.indices, new))

        for worker in pool.workers:
            worker.ask_service("collect", request_for(worker.indices, worker))
        results: Results = {}
        receive, self.env_seconds = partial(self._receive, results, collect_again), 0.0
        if local := pool.local:
            envs = local.shard.indices
            results[envs] = local.method("collect")(request_for(envs, None), partial(receive, 0))
            self.env_seconds = results[envs].env_seconds
        started = perf_counter()
        while len(results) < len(pool.shares) and not receive(_POLL_SECONDS):
            pass  # each in turn, since one may be waiting for another that has died
        self.env_seconds += perf_counter() - started
        return results

    def _receive(
        self, results: Results, collect_again: Callable[[int, WorkerLost], None], patience: float
    ) -> bool:
        """Add the workers' results, up to one with an error. Return whether there is such a one."""
        for position, worker in enumerate(self.envs.workers):
            if any(result.error for result in results.values()):
                break
            if worker.indices in results:
                continue
            try:
                try:
                    if worker.has_answer(patience):
                        results[worker.indices] = worker.receive()
                    else:
                        patience = 0
                except WorkerLost as failure:  # and its unroll with it
                    collect_again(position, failure)
            except EnvFailure as failure:
                steps_done = self._board.arrays.steps_done
                frame = (self._tracker.clocks + steps_done)[failure.envs[0]] * self.envs.num_envs
                known = "in the rollout from " if self.envs.rules.is_remote else ""
                failure.where = f" ({known}frame {frame + failure.envs[0]})"
                steps_done[:] = self.rollouts.steps
                raise
        return any(result.error for result in results.values())

    def _replace(self, position: int, failure: WorkerLost, loss: Loss | None) -> Loss:
        """Bring a lost worker's environments back to the start of the rollout."""
        pool, indices = self.envs, self.envs.workers[position].indices
        for env in indices:
            pool.buffers.set_next(env, *self.scheduler.upcoming[env][:2])
        step = None if pool.rules.is_remote else self._board.arrays.steps_done.item(indices.start)
        return pool.crew.replace(position, failure, loss, step)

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
