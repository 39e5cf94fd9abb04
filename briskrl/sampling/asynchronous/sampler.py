"""The learner's side: fill the storage with whichever unrolls have come.

A dropped unroll's episodes are logged, but its steps are not trained on, counted as frames or seen
by the reward normaliser. A new task reaches a worker with the reply to its next unroll. On a
resume, each environment goes on from the last unroll that the learner took.
"""

import random
import time
from collections import deque
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from statistics import fmean

import numpy as np
import torch

from briskrl.agents import Agent, noise_layout_of
from briskrl.envs.contract import EnvFailure, WorkerLost
from briskrl.envs.journal import Journal
from briskrl.envs.pool import Pool
from briskrl.envs.worker import Worker
from briskrl.episodes import Episode, SuccessCriterion
from briskrl.errors import UserError, notify
from briskrl.interfaces import Actor, MobileActor, PortableActor
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.asynchronous.inference import InferenceServer
from briskrl.sampling.asynchronous.messages import (
    AsyncConfig,
    LaggedUnroll,
    Receipt,
    SharedWeights,
    Weights,
)
from briskrl.sampling.asynchronous.worker import AsyncWorker
from briskrl.sampling.base import BaseSampler
from briskrl.sampling.checks import first_non_finite
from briskrl.sampling.scheduler import EpisodeScheduler, Replays
from briskrl.seeding import derive_seed
from briskrl.spaces.parts import Fields

_MOST_CHANGES = 20  # of the actor's code, before acting moves here. Each needs a trace and memory
_MOST_WEIGHTS_IN_WORKERS = 500_000  # of both networks
_REPLAYS_DRAWN = 16  # from the failure buffer, for each receipt


@dataclass(frozen=True)
class ActorSettings:
    actors_inference: str
    actors_min_batch: int
    actors_max_batch: int
    actors_timeout: float
    actors_queue: int
    actors_max_lag: int


class AsyncSampler(BaseSampler):
    """A column of the storage is an unroll of any environment, so a fast one may fill several.

    Episodes begin, and come back on a resume, in lockstep. The first `collect` frees the workers.
    Its state describes each environment at the end of its last unroll that was taken.
    """

    envs: Pool

    def __init__(
        self,
        envs: Pool,
        rollouts: RolloutStorage,
        scheduler: EpisodeScheduler,
        criterion: SuccessCriterion,
        stagger_steps: int,
        agent: Agent,
        settings: ActorSettings,
    ) -> None:
        super().__init__(
            envs, rollouts, scheduler, criterion, stagger_steps, noise_layout_of(agent)
        )
        rollouts.is_lagged = True
        self._agent, self._settings = agent, settings
        self._observations = envs.layout.observations.allocate(envs.num_envs)
        self._states = np.zeros(rollouts.states.shape[1:], np.float32)
        self._queue: deque[tuple[Worker, LaggedUnroll]] = deque()
        self._episodes: list[Episode] = []  # that have ended since the last `collect` returned
        self._version = 0  # of the weights: the number of rollouts so far
        self._replay_generator = random.Random(derive_seed(scheduler.run_seed, "replays"))
        self._is_launched = False
        self._server: InferenceServer | None = None
        self._actor: MobileActor | None = None  # while it acts in the workers
        self._changes_left = _MOST_CHANGES

    def start(self) -> None:
        super().start()
        self._copy_observations(range(self.envs.num_envs))
        self._states[:] = self.rollouts.states[-1].cpu().numpy()

    def _copy_observations(self, envs: range) -> None:
        for name, field in self._observations.items():
            field[envs] = self.envs.buffers.observations[name][envs]

    def _position(self) -> tuple[Fields, torch.Tensor]:
        return self._observations, torch.from_numpy(self._states)

    # The workers

    def _launch(self, actor: Actor) -> None:
        settings = self._settings
        size = sum(parameter.numel() for parameter in self._agent.parameters())
        is_large = settings.actors_inference == "auto" and size > _MOST_WEIGHTS_IN_WORKERS
        may_move = not is_large and settings.actors_inference != "central"
        self._actor = actor if may_move and isinstance(actor, MobileActor) else None
        self._place_actor()
        self._announce()
        self._start_workers(list(self.envs.workers))
        self.envs.crew.recover, self._is_launched = self._restart, True

    def _announce(self) -> None:
        notify(f"the policy acts in {'the workers' if self._actor else 'dynamic batches, here'}.")

    def _copy_for(self, worker: Worker) -> PortableActor | None:
        return self._actor.portable(len(worker.indices)) if self._actor else None

    def _place_actor(self) -> None:
        """Publish the actor as it is now: in fresh shared memory, or else to a server."""
        settings, pool = self._settings, self.envs
        if self._actor:
            self._actor.follow_changes()
            self._actor_version = self._actor.version
        copies = [self._copy_for(worker) for worker in pool.workers]
        weights = {each.weights().tobytes() if each else None for each in copies}
        self._portable = copies[0] if len(weights) == 1 else None  # all must read one array
        size = len(self._portable.weights()) if self._portable else 0
        self._shared = pool.share_arrays(partial(SharedWeights, size))
        if self._portable is None:
            self._actor = None
            self._server = InferenceServer(
                self._agent,
                pool,
                min_batch=settings.actors_min_batch,
                max_batch=settings.actors_max_batch,
                timeout=settings.actors_timeout,
            )
        self._publish()

    def _follow_actor(self, actor: MobileActor) -> None:
        """If what the actor does has changed, and not just its weights, replace its copies."""
        actor.follow_changes()
        if actor.version == self._actor_version:
            return
        self._changes_left -= 1
        if not self._changes_left:
            self._actor = None
        self._place_actor()
        if not self._actor:
            self._announce()
        for worker in list(self.envs.workers):
            worker.ask_service("use_actor", self._copy_for(worker), self._shared, self._weights())
            self._wait_for(worker)

    def _start_workers(self, workers: list[Worker]) -> None:
        cuts = self._pending_cuts()
        for worker in workers:
            envs, position = worker.indices, self.envs.workers.index(worker)
            config = AsyncConfig(
                layout=self.envs.layout,
                noise=self._noise,
                steps=self.rollouts.steps,
                queue=self._settings.actors_queue,
                position=position,
                scheduler=self.scheduler.branch(position),
                cuts={env: step for env, step in cuts.items() if env in envs},
                starts=self._tracker.lengths[envs] == 0,
                states=self._states[envs],
                shared=self._shared,
                actor=self._copy_for(worker),
                weights=self._weights(),
            )
            worker.ask("start_service", AsyncWorker, config)
        for worker in workers:
            self._wait_for(worker)

    def _wait_for(self, worker: Worker) -> None:
        try:
            worker.receive(timed=False)
        except WorkerLost as failure:
            self._restart(worker, failure)

    def _weights(self) -> Weights | None:
        is_remote = self.envs.rules.is_remote
        return Weights(self._version, self._shared.arrays.weights) if is_remote else None

    def _restart(self, worker: Worker, failure: WorkerLost) -> None:
        """Replace a worker that has failed, or raise if no restart is left.

        The episodes in its waiting unrolls are reported, and those in progress are dropped.
        """
        pool, position = self.envs, self.envs.workers.index(worker)
        self._locate(failure, 0)
        for sender, waiting in list(self._queue):
            if sender is worker:
                self._record(waiting)
        self._queue = deque(entry for entry in self._queue if entry[0] is not worker)
        for env in worker.indices:
            # Past any seed of the unrolls that were lost, of which one may be the cause.
            self.scheduler.drawn[env] += self.rollouts.steps * self._settings.actors_queue
        worker.journal = Journal.of(worker.indices)
        pool.crew.recover = None  # until it has its service, the new one is as in lockstep
        with self._server.paused() if self._server else nullcontext():
            pool.crew.replace(position, failure)
            self._begin(worker.indices)
        pool.crew.recover = self._restart
        self._copy_observations(worker.indices)
        self._start_workers([pool.workers[position]])
        for each in pool.workers:
            each.excuse_silence()

    def _publish(self) -> None:
        if self._server:
            self._server.publish(self._agent, self._version)
        elif self._portable:
            self._shared.arrays.weights[:] = self._portable.weights()
            self._shared.arrays.version[0] = self._version

    def _send_weights(self) -> None:
        if self._portable and (weights := self._weights()):
            for worker in self.envs.workers:
                with suppress(ConnectionError):  # `_receive` reports it
                    worker.unrolls.send(weights)

    def _receive(self, patience: float) -> None:
        """Queue the unrolls that have come, and see to what has gone wrong on the other side."""
        started = time.perf_counter()
        ready = wait([worker.unrolls for worker in self.envs.workers], patience)
        self.env_seconds += time.perf_counter() - started
        if self._server and self._server.error:
            raise self._server.error
        for worker in list(self.envs.workers):
            try:
                worker.has_answer()  # it reads the worker's notes, and raises if that is lost
                if worker.unrolls in ready:
                    self._read(worker)
            except WorkerLost as failure:
                self._restart(worker, failure)
            except EnvFailure as failure:
                raise self._locate(failure, 0) from None

    def _read(self, worker: Worker) -> None:
        try:
            message: LaggedUnroll | UserError = worker.unrolls.recv()
        except (EOFError, OSError):
            message = worker.died()
        if not isinstance(message, LaggedUnroll):
            raise message
        self._queue.append((worker, message))

    def _send_receipt(self, worker: Worker) -> None:
        source, replays = self.scheduler.replays, None
        if source is not None and source.probability > 0:
            drawn = [source.draw(self._replay_generator) for _ in range(_REPLAYS_DRAWN)]
            replays = Replays(source.probability, drawn)
        with suppress(ConnectionError):  # `_receive` reports it
            worker.unrolls.send(Receipt(self.scheduler.mixture, replays))

    def redraw_tasks(self) -> None:
        """Each worker does this itself, when the receipt for its next unroll brings the change."""

    def close(self) -> None:
        self.envs.crew.recover = None
        if self._server:
            self._server.close()

    # The rollout

    def collect(self, actor: Actor) -> list[Episode]:
        if not self._is_launched:
            self._launch(actor)
        elif self._actor:
            self._follow_actor(self._actor)
        self._publish()
        self._send_weights()
        self._tracker.forget_finished()
        self.env_seconds, self.ended_at = 0.0, {}
        self._receive(0)
        depth, count = len(self._queue), self.envs.num_envs
        kept: list[LaggedUnroll] = []
        filled, dropped, paused = 0, 0, []
        while filled < count:
            while not self._queue:
                self._receive(0.2)
            worker, lagged = self._queue.popleft()
            envs = lagged.unroll.envs
            is_stale = self._version - lagged.version > self._settings.actors_max_lag
            if is_stale or len(envs) <= count - filled:
                self._send_receipt(worker)
                paused.append(lagged.paused)
            else:  # the rest of its columns wait for the next rollout
                self._queue.appendleft((worker, lagged.select(envs[count - filled :])))
                lagged = lagged.select(envs[: count - filled])
            episodes = self._record(lagged)
            if is_stale:
                dropped += len(envs)
                continue
            for (step, column), episode in episodes.items():
                self.ended_at[step, filled + column] = episode
            kept.append(lagged)
            filled += len(lagged.unroll.envs)
        self._store(kept)

        self.metrics = {
            "async/lag": fmean(self._version - each.version for each in kept),
            "async/queue": depth,
            "async/dropped": dropped / (dropped + count),
            "async/learner_wait": self.env_seconds,
        }
        if paused:
            self.metrics["async/actor_wait"] = fmean(paused)
        if self._server:
            self.metrics |= self._server.pop_metrics()
        self._version += 1
        ended, self._episodes = self._episodes, []
        return ended

    def _record(self, lagged: LaggedUnroll) -> dict[tuple[int, int], Episode]:
        """Move the record of these environments on to the unroll's end."""
        envs = lagged.unroll.envs
        self.scheduler.adopt(lagged.assignments)
        self._states[envs] = lagged.last_states
        for name, field in self._observations.items():
            field[envs] = lagged.unroll.observations[name][-1]
        episodes = self._tracker.record(lagged.unroll)
        self._episodes += episodes.values()
        return episodes

    def _store(self, kept: list[LaggedUnroll]) -> None:
        rollouts, unrolls = self.rollouts, [each.unroll for each in kept]
        rollouts.env_ids = np.concatenate([unroll.envs for unroll in unrolls])
        for name, field in rollouts.observations.items():
            joined = np.concatenate([unroll.observations[name] for unroll in unrolls], axis=1)
            field.copy_(torch.from_numpy(joined))
        for name in ("starts", "actions", "log_probs", "rewards", "terminated", "truncated"):
            joined = np.concatenate([getattr(unroll, name) for unroll in unrolls], axis=1)
            getattr(rollouts, name).copy_(torch.from_numpy(joined))
        for key in unrolls[0].extras:
            rollouts.extras[key] = np.hstack([unroll.extras[key] for unroll in unrolls])
        states = np.concatenate([each.first_states for each in kept])
        rollouts.states[0].copy_(torch.from_numpy(states))
        rollouts.void[:] = np.hstack([unroll.void for unroll in unrolls])

        arrays = {**rollouts.observations, "reward": rollouts.rewards}
        if fault := first_non_finite(rollouts.layout.observations, arrays):
            env = int(rollouts.env_ids[fault.column])
            raise self._locate(EnvFailure([env], fault.cause), fault.step)
        endings, first_column = [], 0
        for unroll in unrolls:
            endings += [(first_column + end.env - unroll.envs.start, end) for end in unroll.endings]
            first_column += len(unroll.envs)
        self._store_finals(endings)

    def _locate(self, failure: EnvFailure, step: int) -> EnvFailure:
        """Frames have no fixed order here, so it gives the environment's own count of steps."""
        failure.where = f" ({failure.where}after its step {self._tracker.clocks[failure.envs[0]]})"
        return failure
