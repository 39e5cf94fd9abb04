"""Single environments, stepped together in this process, in workers, or in both."""

import copy
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import cloudpickle
import numpy as np

from briskrl.cores import allowed_cores, usable_cores
from briskrl.envs.channel import STEP
from briskrl.envs.contract import (
    UNSEEDED,
    Allocator,
    Buffers,
    Ending,
    EnvFailure,
    Envs,
    Indices,
    OwnState,
    WorkerLost,
)
from briskrl.envs.make import EnvFactory
from briskrl.envs.services import Server
from briskrl.envs.shard import Shard
from briskrl.envs.shared_memory import Arrays, Shared, anonymous_file
from briskrl.envs.worker import Worker
from briskrl.envs.wrapping import GymEnv
from briskrl.episodes import Score
from briskrl.errors import UserError, counted, notify
from briskrl.seeding import derive_seed
from briskrl.spaces.layout import Encoding
from briskrl.state import is_storable

Arguments = tuple[object, ...]


@dataclass(frozen=True)
class WorkerConfig:
    """How many processes step the environments, and how the workers are supervised."""

    workers: int = 0
    parent_steps: bool = True  # whether this process takes a share
    timeout: float | None = None
    restarts: int = 0
    pinned: bool = False


class Pool(Envs):
    """Splits the environments into shards of consecutive indices, one for each process.

    Args:
        first: environment 0, if it has been built already and this process is to step it.

    Attributes:
        shares: each shard's indices, in order.
        local, workers: what runs the shards. If this process has one, it is the first.
        lock: held for a command, as a callback may call while a pass plays in another thread.
        recover: replaces a lost worker, or raises. The asynchronous sampler sets it, since its
            workers step by themselves, and so any command may find one dead.
    """

    seeds_each = True

    def __init__(
        self,
        factory: EnvFactory,
        num_envs: int,
        seed: int,
        encoding: Encoding,
        worker_config: WorkerConfig,
        first: object = None,
    ) -> None:
        self.num_envs, self._seed, self._worker_config = num_envs, seed, worker_config
        self.restarts_left = worker_config.restarts
        self._may_have_state, self._task_has_state = True, False
        self.lock = threading.RLock()
        self.local: Server | None = None
        self.workers: list[Worker] = []
        self._variants: dict[int, EnvFactory] = {}  # for a worker that is restarted
        self._attributes: list[dict[str, object]] = [{} for _ in range(num_envs)]  # likewise
        self._last_states: list[OwnState | None] = []  # likewise
        self.recover: Callable[[Worker, EnvFailure], None] | None = None
        self._memory = anonymous_file() if worker_config.workers else None
        try:
            self._start(factory, first)
            traits = self._call(0, "traits", encoding, timed=False)
            self.layout, self.identity, self.seeding_is_costly = traits
            self._attach()
        except BaseException:
            self.close()
            raise

    def _start(self, factory: EnvFactory, first: object) -> None:
        workers, parent_steps = self._worker_config.workers, self._worker_config.parent_steps
        processes = workers + 1 if parent_steps else workers
        bounds = [self.num_envs * number // processes for number in range(processes + 1)]
        self.shares = [range(start, stop) for start, stop in pairwise(bounds)]
        places = ["this process"] if parent_steps else []
        if workers:
            places.append(counted(workers, "worker"))
        self.description = " and ".join(places)
        self.are_all_in_workers = not parent_steps
        self.can_alternate = self.are_all_in_workers and self.num_envs // 2 in bounds[1:-1]
        if workers:
            try:
                self._factory = cloudpickle.dumps(factory)
            except Exception as error:
                raise UserError(
                    f"The environment's factory cannot be sent to a worker ({error})."
                    " Give env=module:name, or set num_workers=0."
                ) from error
        for position, share in enumerate(self.shares[1:] if parent_steps else self.shares):
            self.workers.append(self._launch(position, share))
        if parent_steps:
            local = Server()
            local.shard = Shard(factory, self.shares[0], self._seed, first)
            self.local = local
        for worker in self.workers:
            worker.receive(timed=False)

    def _launch(self, position: int, share: range) -> Worker:
        assert self._memory is not None
        worker_config, cores = self._worker_config, allowed_cores()
        pinned = worker_config.pinned and hasattr(os, "sched_setaffinity")
        core = cores[-1 - position % len(cores)] if pinned else None
        parent_spins = worker_config.workers < usable_cores()
        worker = Worker(share, self._memory, worker_config.timeout, parent_spins, core)
        worker.ask("build", self._factory, share, self._seed)
        return worker

    def _attach(self) -> None:
        allocate = partial(Buffers.allocate, self.layout, self.num_envs)
        if self.local and not self.workers:
            self.buffers = allocate()
            self.local.attach(self.layout, self.buffers)
            vars(self)["step"] = self.local.shard.step  # skips our `step`: one call less per frame
            return
        self._shared_buffers = self.share_arrays(allocate)
        self.buffers = self._shared_buffers.arrays
        self.call_shards("attach", lambda _: (self.layout, self._shared_buffers), timed=False)

    def share_arrays(self, build: Callable[[Allocator], Arrays]) -> Shared[Arrays]:
        assert self._memory is not None
        return Shared(self._memory, build)

    def step(self, actions: np.ndarray) -> list[Ending]:
        local, everyone = self.local, slice(0, self.num_envs)
        with self.lock:
            self.send(actions, everyone)
            endings = local.shard.step(actions[: self.shares[0].stop]) if local else []
            return endings + self.receive(everyone)

    @property
    def allows_worker_side_inference(self) -> bool:
        """Whether there are workers, and no timeout or restart needs us to follow each step."""
        return bool(self.workers) and not (
            self._worker_config.timeout or self._worker_config.restarts
        )

    @property
    def first_env(self) -> GymEnv | None:
        """Environment 0, if it is in this process."""
        return self.local.shard.envs[0] if self.local else None

    def send(self, actions: np.ndarray, envs: slice) -> None:
        """Set the workers of these environments stepping."""
        self.buffers.actions[envs] = actions
        for worker in self.workers:
            if envs.start <= worker.indices.start < envs.stop:
                worker.send(STEP)

    def receive(self, envs: slice) -> list[Ending]:
        endings: list[Ending] = []
        for worker in list(self.workers):
            if not envs.start <= worker.indices.start < envs.stop:
                continue
            try:
                endings += worker.receive()
            except EnvFailure as failure:
                if not self.restarts_left:
                    raise
                endings += self._restart(worker, failure)
        return endings

    def _restart(self, worker: Worker, failure: EnvFailure) -> list[Ending]:
        """Replace a worker. Its environments start afresh, and their episodes so far are void."""
        new = self.replace_worker(worker, failure)
        seeds = self.buffers.seeds[new.indices]
        if (seeds == UNSEEDED).any():  # a new environment's generator has never been seeded
            self.buffers.seeds[new.indices] = [
                derive_seed(self._seed, "restart", self.restarts_left, i) for i in new.indices
            ]
        new.call("reset", list(new.indices))
        self.buffers.rewards[new.indices] = 0
        return [Ending(index, terminated=True, info={}, void=True) for index in new.indices]

    def replace_worker(self, worker: Worker, failure: EnvFailure) -> Worker:
        """Use up a restart, and return the new worker. Its environments have not been reset."""
        self.restarts_left -= 1
        notify(
            f"{failure}\nRestarting that worker; {self.restarts_left} more restarts allowed.",
            any_rank=True,
        )
        with self.lock:
            position = self.workers.index(worker)
            self.workers.pop(position).join()
            new = self._launch(position, worker.indices)
            self.workers.insert(position, new)
            new.receive(timed=False)
            new.call("attach", self.layout, self._shared_buffers)
            for number, variant in self._variants.items():
                new.call("define_task", number, variant)
            if any(states := self._last_states[new.indices.start : new.indices.stop]):
                new.call("restore_own_states", states)
            for index in new.indices:
                for name, value in self._attributes[index].items():
                    new.call("set_attr", index, name, value)
        return new

    def call_shards(
        self,
        name: str,
        arguments: Callable[[range], Arguments | None],
        timed: bool = True,
        ask: Callable[..., None] = Worker.ask,
    ) -> list[Any]:
        """Run a command for each shard, side by side, and return the results in order of index.

        Args:
            arguments: takes a shard's indices, and returns its arguments, or None to skip it.
            ask: how it is sent to a worker.
        """
        with self.lock:
            asked = {}
            for position, worker in enumerate(self.workers):
                if (own := arguments(worker.indices)) is not None:
                    ask(worker, name, *own)
                    asked[position] = own
            results = []
            if self.local and (own := arguments(self.shares[0])) is not None:
                results.append(self.local.method(name)(*own))
            return results + [self._answer(each, name, asked[each], timed) for each in asked]

    def _answer(self, position: int, name: str, arguments: Arguments, timed: bool) -> Any:
        """Return a worker's answer to a command, or if it is lost, that of its replacement."""
        while True:
            try:
                return self.workers[position].receive(timed)
            except WorkerLost as failure:
                if self.recover is None:
                    raise
                self.recover(self.workers[position], failure)
                self.workers[position].ask(name, *arguments)

    def _call(self, index: int, name: str, *arguments: object, timed: bool = True) -> Any:
        """Call a method of the shard that holds an environment."""
        if self.local and index in self.shares[0]:
            return self.local.method(name)(*arguments)
        (result,) = self.call_shards(name, lambda s: arguments if index in s else None, timed)
        return result

    def reset(self, indices: Indices = None) -> None:
        chosen, self._has_begun = self.selected(indices), True

        def arguments(share: range) -> Arguments | None:
            own = [index for index in chosen if index in share]
            return (own,) if own else None

        self.call_shards("reset", arguments)

    def replay(self, actions: Sequence[np.ndarray | None]) -> list[bool]:
        parts = self.call_shards("replay", lambda s: (actions[s.start : s.stop],), timed=False)
        return [going for part in parts for going in part]

    def define_task(self, number: int, variant: EnvFactory) -> None:
        self._variants[number] = variant
        offers = self.call_shards("define_task", lambda _: (number, variant), timed=False)
        self._task_has_state |= any(offers)

    def own_states(self) -> list[OwnState | None]:
        # Avoid asking if possible, since that waits for the slowest worker's step.
        if not (self._may_have_state or self._task_has_state):
            return super().own_states()
        states = [state for part in self.call_shards("own_states", lambda _: ()) for state in part]
        self._may_have_state = any(states)
        if self.restarts_left:
            self._last_states = copy.deepcopy(states)
        return states

    def restore_own_states(self, states: list[OwnState | None]) -> None:
        self._last_states, self._has_begun = states, True
        self.call_shards("restore_own_states", lambda s: (states[s.start : s.stop],))

    def score_so_far(self, index: int) -> Score | None:
        score: Score | None = self._call(index, "score_so_far", index)
        return score

    def get_attr(self, name: str, indices: Indices = None) -> list[Any]:
        return [self._call(index, "get_attr", index, name) for index in self.selected(indices)]

    def set_attr(self, name: str, value: object, indices: Indices = None) -> None:
        self._may_have_state = True
        kept = copy.deepcopy(value) if self.restarts_left else None
        for index in self.selected(indices):
            self._call(index, "set_attr", index, name, value)
            self._attributes[index][name] = kept
        if not is_storable(value):
            self._note_change(f"the {type(value).__name__} that set_attr gave as {name}")

    def warnings_elsewhere(self) -> list[str]:
        return [] if self.local else list(self._call(0, "warnings_so_far"))

    def _env_method(
        self, indices: list[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Any]:
        return [self._call(index, "env_method", index, name, args, kwargs) for index in indices]

    def close(self) -> None:
        for worker in self.workers:
            worker.dismiss()
        dismissed = time.monotonic()
        while self.workers:
            self.workers.pop().join(dismissed)
        if self._memory is not None:
            os.close(self._memory)
            self._memory = None
        if self.local:
            self.local.shard.close()
