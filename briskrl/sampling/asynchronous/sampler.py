"""The learner's side: fill the storage with whichever unrolls have come."""

import mmap
import os
import random
import select
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch

from briskrl.backends.contract import Backend
from briskrl.envs.contract import EnvFailure
from briskrl.envs.pool import Pool
from briskrl.envs.worker import Worker
from briskrl.errors import UserError, notify
from briskrl.sampling.asynchronous.inference import InferenceServer
from briskrl.sampling.asynchronous.ledger import Ledger
from briskrl.sampling.asynchronous.messages import Board, Brief, Orders, Unroll
from briskrl.sampling.checks import first_non_finite
from briskrl.sampling.episodes import Episode
from briskrl.sampling.lockstep import LockstepSampler
from briskrl.seeding import derive_seed

_MOST_WEIGHTS_IN_WORKERS = 500_000  # of both networks
_REPLAYS_DRAWN = 16
Columns = tuple[Unroll, slice]


@dataclass(frozen=True)
class ActorSettings:
    actors_inference: str
    actors_min_batch: int
    actors_max_batch: int
    actors_timeout: float
    actors_queue: int
    actors_max_lag: int
    env_timeout: float | None
    gamma: float


class AsyncSampler(LockstepSampler):
    """A column of the storage is an unroll of any environment, so a fast one may fill several.

    Episodes begin, and come back on a resume, in lockstep. The first `collect` frees the workers.
    """

    def __init__(self, *arguments: Any, agent: Any, settings: ActorSettings) -> None:
        super().__init__(*arguments)
        self._agent, self._settings = agent, settings
        envs = self.envs
        self._workers, self._memory = envs.lend_workers() if isinstance(envs, Pool) else ([], -1)
        if not self._workers:
            raise UserError(f"sampler=async needs workers, and not {envs.description}.")
        self._queue: deque[tuple[Worker, Unroll, int]] = deque()  # with the columns taken so far
        self._ledger: Ledger | None = None
        self._server: InferenceServer | None = None
        self._version, self._draws = 0, random.Random(derive_seed(self.dealer.run_seed, "replays"))

    def _launch(self, backend: Any) -> Ledger:
        settings, dealer = self._settings, self.dealer
        ledger = Ledger(super().state_dict(), self.envs.buffers.observations, settings.gamma)
        can_act = backend.name == "fused" and not self._agent.state_size
        if settings.actors_inference == "workers" and not can_act:
            raise UserError("actors.inference=workers needs the fused back end, and no memory.")
        is_small = can_act and len(backend.gradient) <= _MOST_WEIGHTS_IN_WORKERS
        in_workers = {"auto": is_small, "workers": True, "central": False}[
            settings.actors_inference
        ]
        notify(f"the policy acts in {'the workers' if in_workers else 'dynamic batches, here'}.")
        self._actor = backend.portable_actor(1) if in_workers else None
        granule = mmap.ALLOCATIONGRANULARITY
        offset = -(-os.fstat(self._memory).st_size // granule) * granule
        board = offset, len(self._workers), len(self._actor.weights()) if self._actor else 0
        self._board = Board(self._memory, *board)
        if not in_workers:
            batch = settings.actors_min_batch, settings.actors_max_batch
            readable = self._agent, self._workers, self.envs.buffers.observations
            self._server = InferenceServer(*readable, batch, settings.actors_timeout)
        self._publish()
        self._poll = select.poll()
        self._senders = {worker.unrolls.fileno(): worker for worker in self._workers}
        for number, worker in enumerate(self._workers):
            envs = slice(worker.indices.start, worker.indices.stop)
            brief = Brief(
                *(self.rollouts.steps, settings.actors_queue, number, dealer.branch(number)),
                *(self._judge, ledger.places[envs], ledger.starts[envs], ledger.states[envs]),
                board=board,
                actor=backend.portable_actor(len(worker.indices)) if in_workers else None,
            )
            worker.ask("start_acting", brief)
            self._poll.register(worker.unrolls, select.POLLIN)
        for worker in self._workers:
            worker.receive(timed=False)
        return ledger

    def _publish(self) -> None:
        if self._server:
            self._server.publish(self._agent, self._version)
        elif self._actor:
            self._board.weights[:] = self._actor.weights()
            self._board.version[0] = self._version

    def retask(self) -> None:
        """Each worker does this itself, when the answer to its next unroll brings the change."""

    def collect(self, backend: Backend) -> list[Episode]:
        self._ledger = ledger = self._ledger or self._launch(backend)
        self._publish()
        self.env_seconds = 0.0
        self._receive(0)
        depth, missing = len(self._queue), self.envs.num_envs
        kept: list[Columns] = []
        carried, episodes, dropped, paused = [], [], 0, []
        while missing:
            while not self._queue:
                self._receive(0.2)
            worker, unroll, first = self._queue.popleft()
            is_stale = self._version - unroll.version > self._settings.actors_max_lag
            stop = len(unroll.places) if is_stale else min(len(unroll.places), first + missing)
            if stop < len(unroll.places):
                self._queue.appendleft((worker, unroll, stop))
            else:
                self._answer(worker)
                paused.append(unroll.paused)
            before = ledger.enter(unroll, first, stop)
            episodes += [e.episode for e in unroll.ended if e.episode and first <= e.env < stop]
            if is_stale:
                dropped += stop - first
            else:
                kept.append((unroll, slice(first, stop)))
                carried.append(before)
                missing -= stop - first
        self._fill(kept, np.concatenate(carried), backend)
        lags = [self._version - unroll.version for unroll, _ in kept]
        self.metrics = {
            "async/lag": fmean(lags),
            "async/queue": depth,
            "async/dropped": dropped / (dropped + self.envs.num_envs),
            "async/learner_wait": self.env_seconds,
            **({"async/actor_wait": fmean(paused)} if paused else {}),
            **(self._server.pop_metrics() if self._server else {}),
        }
        self._version += 1
        return episodes

    def _receive(self, patience: float) -> None:
        """Queue the unrolls that have come, and raise what has gone wrong on the other side."""
        started = time.perf_counter()
        ready = self._poll.poll(1000 * patience)
        self.env_seconds += time.perf_counter() - started
        if self._server and self._server.error:
            raise self._server.error
        for descriptor, _ in ready:
            worker = self._senders[descriptor]
            try:
                message = worker.unrolls.recv()
            except (EOFError, OSError):
                raise self._dated(worker.died()) from None
            if isinstance(message, Exception):
                raise self._dated(message) if isinstance(message, EnvFailure) else message
            self._queue.append((worker, message, 0))
        timeout = self._settings.env_timeout
        for worker, began in zip(self._workers, self._board.step_began.tolist(), strict=True):
            waited = time.monotonic() - began if began else 0
            if waited > 1 and worker.process.poll() is not None:  # a child holds its socket
                raise self._dated(worker.died())
            if timeout and waited > timeout:
                raise self._dated(worker.hung())

    def _dated(self, failure: EnvFailure) -> EnvFailure:
        assert self._ledger is not None
        failure.where = f" ({failure.where}after its step {self._ledger.clocks[failure.envs[0]]})"
        return failure

    def _answer(self, worker: Worker) -> None:
        buffer = self.dealer.buffer
        probability = buffer.probability if buffer else 0.0
        replays = [buffer.draw(self._draws) for _ in range(_REPLAYS_DRAWN * (probability > 0))]
        with suppress(ConnectionError):  # `_receive` reports it
            worker.unrolls.send(Orders(self.dealer.shares, probability, replays))

    def _fill(self, kept: list[Columns], carried: np.ndarray, backend: Backend) -> None:
        """Store the columns, and go over them with the learner's weights."""
        rollouts, finals = self.rollouts, {}
        self._sources, self._ended = [], []
        for unroll, columns in kept:
            shift, taken = len(self._sources) - columns.start, range(columns.start, columns.stop)
            self._sources += [unroll.first_env + column for column in taken]
            self._ended += [e._replace(env=e.env + shift) for e in unroll.ended if e.env in taken]
            for (step, column), final in unroll.finals.items():
                if column in taken:
                    finals[step * rollouts.num_envs + column + shift] = final
        joined = {
            name: np.concatenate([unroll.arrays[name][:, columns] for unroll, columns in kept], 1)
            for name in kept[0][0].arrays
        }
        fields = {name: joined[name] for name in rollouts.observations}
        last = dict(zip(fields, map(np.stack, zip(*finals.values(), strict=True)), strict=False))
        self._check_columns(fields | {"reward": joined["rewards"]}, self._sources)
        ends = [self._sources[row % rollouts.num_envs] for row in finals]
        self._check_columns({name: field[None] for name, field in last.items()}, ends)

        for name, array in joined.items():
            target = rollouts.observations[name] if name in fields else getattr(rollouts, name)
            target.copy_(torch.from_numpy(array))
        states = np.concatenate([unroll.states[0, columns] for unroll, columns in kept])
        rollouts.states[0].copy_(torch.from_numpy(states))
        rollouts.carried.copy_(torch.from_numpy(carried))
        acted = rollouts.log_probs.clone()
        backend.revisit()
        backend.evaluate(last, np.array(list(finals), np.int64))
        rollouts.log_rhos = rollouts.log_probs - acted

    def _check_columns(self, arrays: dict[str, np.ndarray], envs: list[int]) -> None:
        if fault := first_non_finite(self.rollouts.layout.observations, arrays):
            raise self._dated(EnvFailure([envs[fault[1].envs[0]]], fault[1].cause))

    def state_dict(self) -> dict[str, Any]:
        """Describe each environment at the end of its last unroll that was taken."""
        state = super().state_dict()
        return self._ledger.update(state) if self._ledger else state

    def close(self) -> None:
        if self._server:
            self._server.close()
