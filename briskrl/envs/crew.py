"""A pool's workers: start them, wait for their answers, and replace those that are lost."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cloudpickle

from briskrl.cores import usable_cores
from briskrl.envs.contract import EnvFailure, HostLost, HostRefused, WorkerLost
from briskrl.envs.hosts import Cluster, ThisMachine
from briskrl.envs.journal import Journal
from briskrl.envs.make import EnvFactory
from briskrl.envs.restarts import Loss, Restarts, Supervision
from briskrl.envs.shared_memory import anonymous_file
from briskrl.envs.worker import Worker
from briskrl.errors import UserError

Ask = Callable[[Worker], None]


@dataclass(frozen=True)
class WorkerConfig:
    """How many processes step the environments, where, and how the workers are supervised."""

    workers: int = 0
    parent_steps: bool = True  # whether this process takes a share
    pinned: bool = False
    threads: int = 0  # in each process
    may_act: bool = True  # whether a copy of the actor in each worker could be worth its memory
    rules: Supervision = field(default_factory=Supervision)
    cluster: Cluster | None = None


class Crew:
    """A worker keeps its position, and its environments, when it is replaced.

    Attributes:
        memory: the descriptor of the file that holds the shared buffers.
        lock: held for a command, as a callback may call while a pass plays in another thread.
        set_up: takes a new worker, which has built its environments, as far as the pool has come.
        recover: replaces a lost worker in place of `replace`. The asynchronous sampler sets it,
            since its workers step by themselves, and leave no journal to go on from.
    """

    def __init__(self, config: WorkerConfig, seed: int, restarts: Restarts | None) -> None:
        self._config, self._seed = config, seed
        self.restarts = restarts or Restarts(config.rules.restarts)
        self._hosts = (
            config.cluster.hosts() if config.cluster else ThisMachine(config.workers, config.pinned)
        )
        self.workers: list[Worker] = []
        self.memory = anonymous_file() if config.workers else None
        self.lock = threading.RLock()
        self.set_up: Callable[[Worker], None] | None = None
        self.recover: Callable[[Worker, WorkerLost], None] | None = None
        self._is_built, self._generation = False, 0
        self._reconnecting: set[int] = set()  # the workers whose faults are of a counted restart

    def start(self, factory: EnvFactory, shares: Sequence[range]) -> None:
        """Set the workers building. `wait_until_built` must follow."""
        try:
            self._factory = cloudpickle.dumps(factory) if shares else b""
        except Exception as error:
            raise UserError(
                f"The environment's factory cannot be sent to a worker ({error})."
                " Give env=module:name, or set num_workers=0."
            ) from error
        for position, share in enumerate(shares):
            self.workers.append(self._launch(position, share, Journal.of(share)))
            self._ask_to_build(self.workers[-1])

    def wait_until_built(self) -> None:
        for position, worker in enumerate(self.workers):
            code = self.answer(position, self._ask_to_build, timed=False)
            self._hosts.vet(position, worker.indices, code)
        self._is_built = True

    def _launch(self, position: int, share: range, journal: Journal) -> Worker:
        assert self.memory is not None
        rules, process = self._config.rules, self._hosts.start(position, self.memory)
        parent_spins = self._config.workers < usable_cores() and not rules.is_remote
        return Worker(
            share, process, rules, journal, partial(self._note_fault, position), parent_spins
        )

    def _ask_to_build(self, worker: Worker) -> None:
        settings = self._seed, self._config.threads, self._config.rules, self._generation
        worker.ask("build", self._factory, worker.indices, *settings)

    def _note_fault(self, position: int, failure: EnvFailure) -> None:
        if position not in self._reconnecting:
            self.restarts.use(failure)

    def answer(self, position: int, ask: Ask, timed: bool, step: int | None = None) -> Any:
        """Return a worker's answer, or `ask` its replacement. `step` is as for `replace`."""
        loss = None
        while True:
            try:
                answer = self.workers[position].receive(timed)
            except WorkerLost as failure:
                if self.recover:
                    self.recover(self.workers[position], failure)
                else:
                    loss = self.replace(position, failure, loss, step)
                    self._reconnecting.add(position)
                ask(self.workers[position])
            else:
                self._reconnecting.discard(position)
                return answer

    def replace(
        self, position: int, failure: WorkerLost, loss: Loss | None = None, step: int | None = None
    ) -> Loss:
        """Start another in a lost worker's place, with its episodes as far as they can be replayed.

        Args:
            loss: what this has returned for an earlier failure in the same command.
            step: of that command, at which the worker was lost, if that is known.
        """
        loss = loss or Loss(self._config.rules, self.restarts)
        with self.lock:
            while True:
                if isinstance(failure, HostRefused) and not self._is_built:
                    raise failure
                loss.get_over(failure, step)
                if not isinstance(failure, HostLost):
                    self._reconnecting.add(position)
                try:
                    loss.replayed = self._restart(position)
                    return loss
                except WorkerLost as again:
                    failure, step, loss.replayed = again, None, None
                finally:
                    self._reconnecting.discard(position)

    def _restart(self, position: int) -> int | None:
        """Return what the new worker's `take_over` does."""
        old, self._generation = self.workers[position], self._generation + 1
        old.join()
        new = self.workers[position] = self._launch(position, old.indices, old.journal)
        if self._is_built:
            self._ask_to_build(new)
            self._hosts.vet(position, new.indices, new.receive(timed=False))
        if self.set_up is None:
            return None
        self.set_up(new)
        replayed: int | None = new.call("take_over", new.journal.histories)
        return replayed

    def rebalance(self) -> None:
        """Move a shard to a worker that has joined the cluster, if its episodes can be replayed."""
        if self.recover or (position := self._hosts.misplaced()) is None:
            return
        if all(
            each.actions is not None for each in self.workers[position].journal.histories.values()
        ):
            with self.lock:
                try:
                    self._restart(position)
                except WorkerLost as failure:
                    self.replace(position, failure)

    def close(self) -> None:
        for worker in self.workers:
            worker.dismiss()
        dismissed = time.monotonic()
        while self.workers:
            self.workers.pop().join(dismissed)
        if self.memory is not None:
            os.close(self.memory)
            self.memory = None
