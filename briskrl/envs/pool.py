"""Single environments, stepped together in this process, in workers, or in both."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import cloudpickle
import numpy as np

from briskrl.cores import allowed_cores, usable_cores
from briskrl.envs.channel import STEP, anonymous_file, shared_buffers
from briskrl.envs.contract import UNSEEDED, Buffers, Ending, EnvFailure, Envs, Indices
from briskrl.envs.make import EnvFactory
from briskrl.envs.shard import Shard
from briskrl.envs.worker import Worker
from briskrl.errors import UserError, notify
from briskrl.seeding import derive_seed
from briskrl.spaces.layout import Encoding, Layout


@dataclass(frozen=True)
class WorkerConfig:
    """Who steps the environments."""

    workers: int = 0
    parent_steps: bool = True  # whether this process takes a share
    timeout: float | None = None
    restarts: int = 0
    pinned: bool = False


class Pool(Envs):
    """Splits the environments into runs of neighbours, one run per process.

    Args:
        first: environment 0, if it has been built already and this process is to step it.
    """

    def __init__(
        self,
        factory: EnvFactory,
        num_envs: int,
        seed: int,
        encoding: Encoding,
        worker_config: WorkerConfig,
        first: Any = None,
    ) -> None:
        self.num_envs, self._seed, self._worker_config = num_envs, seed, worker_config
        self._restarts_left = worker_config.restarts
        self._may_have_state, self._task_has_state = True, False
        self._lock = threading.Lock()  # a callback may call while a pass plays in another thread
        self._local: Shard | None = None
        self._workers: list[Worker] = []
        self._variants: dict[int, Any] = {}  # for a worker that is restarted
        self._memory = anonymous_file() if worker_config.workers else None
        try:
            self._start(factory, first)
            traits = self._call(0, "traits", timed=False)
            self.seeds_each, self.seeding_is_costly = True, traits.seeding_is_costly
            self.layout = Layout(
                traits.observation_space, traits.action_space, encoding, traits.offers_masks
            )
            self._attach()
        except BaseException:
            self.close()
            raise

    def _start(self, factory: EnvFactory, first: Any) -> None:
        workers, parent_steps = self._worker_config.workers, self._worker_config.parent_steps
        processes = workers + parent_steps
        bounds = [self.num_envs * number // processes for number in range(processes + 1)]
        shares = [range(start, stop) for start, stop in pairwise(bounds)]
        places = ["this process"] * parent_steps + [f"{workers} worker{'s' * (workers > 1)}"]
        self.description = " and ".join(places if workers else places[:1])
        if workers:
            try:
                self._factory = cloudpickle.dumps(factory)
            except Exception as error:
                raise UserError(
                    f"The environment's factory cannot be sent to a worker ({error})."
                    " Give env=module:name, or set num_workers=0."
                ) from error
        for position, share in enumerate(shares[parent_steps:]):
            self._workers.append(self._launch(position, share))
        if parent_steps:
            self._local = Shard(factory, shares[0], self._seed, first)
        for worker in self._workers:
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
        if self._memory is None:
            self.buffers = Buffers.allocate(self.layout, self.num_envs)
        else:
            self.buffers = shared_buffers(self._memory, self.layout, self.num_envs)
        for worker in self._workers:
            worker.ask("attach", self.layout, self.num_envs)
            worker.receive(timed=False)
        if self._local:
            self._local.attach(self.layout, self.buffers)
        if self._local and not self._workers:
            vars(self)["step"] = self._local.step  # a call less on every frame

    def step(self, actions: np.ndarray) -> list[Ending]:
        local, everyone = self._local, slice(0, self.num_envs)
        with self._lock:
            self.send(actions, everyone)
            endings = local.step(actions[: local.indices.stop]) if local else []
            return endings + self.receive(everyone)

    def lend_workers(self) -> tuple[list[Worker], int]:
        """Return the workers and the shared file, if workers step every environment."""
        return ([], -1) if self._local or self._memory is None else (self._workers, self._memory)

    @property
    def can_run_apart(self) -> bool:
        """Whether there are workers, and none of their steps has to be watched."""
        return bool(self._workers) and not (
            self._worker_config.timeout or self._worker_config.restarts
        )

    @contextmanager
    def shares(self) -> Iterator[tuple[Shard | None, list[Worker]]]:
        """Lend this process's shard and the workers, which no other thread asks meanwhile."""
        with self._lock:
            yield self._local, self._workers

    def can_alternate(self, boundary: int) -> bool:
        """Whether `send` and `receive` can serve those before the boundary and the rest in turn."""
        return not self._local and any(each.indices.stop == boundary for each in self._workers)

    def send(self, actions: np.ndarray, envs: slice) -> None:
        """Set the workers of these environments stepping."""
        self.buffers.actions[envs] = actions
        for worker in self._workers:
            if envs.start <= worker.indices.start < envs.stop:
                worker.send(STEP)

    def receive(self, envs: slice) -> list[Ending]:
        endings: list[Ending] = []
        for position, worker in enumerate(self._workers):
            if not envs.start <= worker.indices.start < envs.stop:
                continue
            try:
                endings += worker.receive()
            except EnvFailure as failure:
                if not self._restarts_left:
                    raise
                endings += self._restart(position, failure)
        return endings

    def _restart(self, position: int, failure: EnvFailure) -> list[Ending]:
        """Replace a worker. Its environments start afresh, and their episodes so far are void."""
        self._restarts_left -= 1
        notify(
            f"{failure}\nRestarting that worker; {self._restarts_left} more restarts allowed.",
            any_rank=True,
        )
        old = self._workers.pop(position)
        old.join()
        new = self._launch(position, old.indices)
        self._workers.insert(position, new)
        new.receive(timed=False)
        seeds = self.buffers.seeds[new.indices]
        if (seeds == UNSEEDED).any():  # a new environment's generator has never been seeded
            self.buffers.seeds[new.indices] = [
                derive_seed(self._seed, "restart", self._restarts_left, i) for i in new.indices
            ]
        tasks: list[Any] = [("define_task", *each) for each in self._variants.items()]
        for command in [
            ("attach", self.layout, self.num_envs),
            *tasks,
            ("reset", list(new.indices)),
        ]:
            new.ask(*command)
            new.receive(timed=False)
        self.buffers.rewards[new.indices] = 0
        return [Ending(index, True, {}, void=True) for index in new.indices]

    def _everywhere(
        self, name: str, argument: Callable[[range], Any] | None, timed: bool = True
    ) -> list[Any]:
        """Call a method of each shard, side by side, with an argument made from its indices.

        A shard whose argument is None is left alone.
        """

        def arguments(indices: range) -> tuple[Any, ...]:
            return () if argument is None else (argument(indices),)

        asked = [
            each for each in self._workers if not argument or argument(each.indices) is not None
        ]
        with self._lock:
            for worker in asked:
                worker.ask(name, *arguments(worker.indices))
            results = []
            if self._local and (not argument or argument(self._local.indices) is not None):
                results.append(getattr(self._local, name)(*arguments(self._local.indices)))
            return results + [worker.receive(timed) for worker in asked]

    def _call(self, index: int, name: str, *arguments: Any, timed: bool = True) -> Any:
        """Call a method of the shard that holds an environment."""
        if self._local and index in self._local.indices:
            return getattr(self._local, name)(*arguments)
        worker = next(worker for worker in self._workers if index in worker.indices)
        with self._lock:
            worker.ask(name, *arguments)
            return worker.receive(timed)

    def reset(self, indices: Indices = None) -> None:
        chosen = self.selected(indices)
        self._everywhere("reset", lambda share: [i for i in chosen if i in share] or None)

    def replay(self, actions: Sequence[np.ndarray | None]) -> list[bool]:
        parts = self._everywhere("replay", lambda s: actions[s.start : s.stop], timed=False)
        return [going for part in parts for going in part]

    def define_task(self, number: int, variant: Any) -> None:
        self._variants[number] = variant
        for worker in self._workers:
            worker.ask("define_task", number, variant)
        offers = [self._local.define_task(number, variant)] if self._local else []
        offers += [worker.receive(timed=False) for worker in self._workers]
        self._task_has_state |= any(offers)

    def own_states(self) -> list[Any]:
        # To ask is to wait for the slowest worker's step.
        if not (self._may_have_state or self._task_has_state):
            return super().own_states()
        states = [state for part in self._everywhere("own_states", None) for state in part]
        self._may_have_state = any(states)
        return states

    def restore_own_states(self, states: list[Any]) -> None:
        self._everywhere("restore_own_states", lambda s: states[s.start : s.stop])

    def get_attr(self, name: str, indices: Indices = None) -> list[Any]:
        return [self._call(index, "get_attr", index, name) for index in self.selected(indices)]

    def set_attr(self, name: str, value: Any, indices: Indices = None) -> None:
        self._may_have_state = True
        for index in self.selected(indices):
            self._call(index, "set_attr", index, name, value)

    def env_method(
        self, name: str, *args: Any, indices: Indices = None, **kwargs: Any
    ) -> list[Any]:
        chosen = self.selected(indices)
        return [self._call(index, "env_method", index, name, args, kwargs) for index in chosen]

    def close(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        dismissed = time.monotonic()
        while self._workers:
            self._workers.pop().join(dismissed)
        if self._memory is not None:
            os.close(self._memory)
            self._memory = None
        if self._local:
            self._local.close()
