"""Single environments, stepped together in this process, in workers, or in both."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from briskrl.envs.channel import STEP
from briskrl.envs.contract import (
    UNSEEDED,
    Allocator,
    Buffers,
    Ending,
    Envs,
    Indices,
    OwnState,
)
from briskrl.envs.crew import Crew, WorkerConfig
from briskrl.envs.make import EnvFactory
from briskrl.envs.pace import Pace
from briskrl.envs.restarts import Restarts
from briskrl.envs.services import Server
from briskrl.envs.shard import Shard
from briskrl.envs.shared_memory import Arrays, Shared
from briskrl.envs.worker import Worker
from briskrl.envs.wrapping import GymEnv
from briskrl.episodes import Score
from briskrl.errors import counted
from briskrl.spaces.layout import Encoding
from briskrl.state import is_storable

Arguments = tuple[object, ...]


class WorkerReplaced(Exception):
    """A worker was lost in a command of its service. The new one has no service yet."""


class Pool(Envs):
    """Splits the environments into shards of consecutive indices, one for each process.

    Args:
        first: environment 0, if it has been built already and this process is to step it.

    Attributes:
        shares: each shard's indices, in order.
        local, workers: what runs the shards. If this process has one, it is the first.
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
        restarts: Restarts | None = None,
    ) -> None:
        self.num_envs, self._seed, self._worker_config = num_envs, seed, worker_config
        self.rules, self.crew = worker_config.rules, Crew(worker_config, seed, restarts)
        self.workers, self.lock = self.crew.workers, self.crew.lock
        self.local: Server | None = None
        self._may_have_state, self._task_has_state = True, False
        self._variants: dict[int, EnvFactory] = {}  # for a worker that is restarted
        self._last_states: list[OwnState | None] = []  # likewise
        # Likewise, by the index, the name, and whether it was set after the first reset.
        self._attributes: dict[tuple[int, str, bool], object] = {}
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
            where = " on the cluster" if self.rules.is_remote else ""
            places.append(counted(workers, "worker") + where)
        self.description = " and ".join(places)
        if (threads := min(self._worker_config.threads, max(map(len, self.shares)))) > 1:
            self.description += f", on {threads} threads{' each' if processes > 1 else ''}"
        self.are_all_in_workers = not parent_steps
        self.can_alternate = self.are_all_in_workers and self.num_envs // 2 in bounds[1:-1]
        self.crew.start(factory, self.shares[1:] if parent_steps else self.shares)
        if parent_steps:
            local = Server()
            local.shard = Shard(
                factory, self.shares[0], self._seed, first, self._worker_config.threads
            )
            self.local = local
        self.crew.wait_until_built()

    def _attach(self) -> None:
        allocate = partial(Buffers.allocate, self.layout, self.num_envs)
        if self.local and not self.workers:
            self.buffers = allocate()
            self.local.attach(self.layout, self.buffers)
            vars(self)["step"] = self.local.shard.step  # skips our `step`: one call less per frame
            return
        shared = self.share_arrays(allocate)
        self.buffers = shared.arrays
        self.call_shards("attach", lambda _: (self.layout, shared), timed=False)
        for worker in self.workers:
            self._mirror(worker)
        self.crew.set_up = partial(self._set_up, shared)

    def _set_up(self, shared: Shared[Buffers], new: Worker) -> None:
        new.call("attach", self.layout, shared)
        for number, variant in self._variants.items():
            new.call("define_task", number, variant)
        self._repeat_set_attr(new, has_begun=False)
        if any(states := self._last_states[new.indices.start : new.indices.stop]):
            new.call("restore_own_states", states)
        self._repeat_set_attr(new, has_begun=True)
        self._mirror(new)

    def _repeat_set_attr(self, new: Worker, has_begun: bool) -> None:
        for (index, name, had_begun), value in self._attributes.items():
            if index in new.indices and had_begun == has_begun:
                new.call("set_attr", index, name, value, has_begun)

    def _mirror(self, worker: Worker) -> None:
        if self.rules.is_remote:
            worker.buffers = self.buffers.rows(worker.indices)

    def share_arrays(self, build: Callable[[Allocator], Arrays]) -> Shared[Arrays]:
        assert self.crew.memory is not None
        return Shared(self.crew.memory, build)

    def step(self, actions: np.ndarray) -> list[Ending]:
        local, everyone = self.local, slice(0, self.num_envs)
        with self.lock:
            self.send(actions, everyone)
            endings = local.shard.step(actions[: self.shares[0].stop]) if local else []
            return endings + self.receive(everyone)

    @property
    def allows_worker_side_inference(self) -> bool:
        return bool(self.workers) and self._worker_config.may_act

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
        for position, worker in enumerate(self.workers):
            if envs.start <= worker.indices.start < envs.stop:
                endings += self.crew.answer(position, _ask_to_step, timed=True, step=0)
        return endings

    def call_shards(
        self, name: str, arguments: Callable[[range], Arguments | None], timed: bool = True
    ) -> list[Any]:
        """Run a command for each shard, side by side, and return the results in order of index.

        Args:
            arguments: takes a shard's indices, and returns its arguments, or None to skip it.
        """
        return self._call_all(name, arguments, timed, Worker.ask, Worker.ask)

    def call_services(self, name: str, arguments: Callable[[range], Arguments | None]) -> list[Any]:
        """As `call_shards`. It raises `WorkerReplaced` if a service must be started again."""
        return self._call_all(name, arguments, False, Worker.ask_service, _give_up)

    def _call_all(
        self,
        name: str,
        arguments: Callable[[range], Arguments | None],
        timed: bool,
        ask: Callable[..., None],
        ask_again: Callable[..., None],
    ) -> list[Any]:
        with self.lock:
            asked = {}
            for position, worker in enumerate(self.workers):
                if (own := arguments(worker.indices)) is not None:
                    ask(worker, name, *own)
                    asked[position] = lambda new, own=own: ask_again(new, name, *own)
            results = []
            if self.local and (own := arguments(self.shares[0])) is not None:
                results.append(self.local.method(name)(*own))
            return results + [self.crew.answer(each, asked[each], timed) for each in asked]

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
        if self.rules.recovers:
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
        kept = copy.deepcopy(value) if self.rules.recovers else None
        for index in self.selected(indices):
            self._call(index, "set_attr", index, name, value, self._has_begun)
            self._attributes[index, name, self._has_begun] = kept
        if not is_storable(value):
            self._note_change(f"the {type(value).__name__} that set_attr gave as {name}")

    def pace(self) -> Pace:
        """Time the steps of a pool of one environment."""
        self.buffers.seeds[:] = UNSEEDED
        self.reset()
        pace: Pace = self._call(0, "pace", timed=False)
        return pace

    def warnings_elsewhere(self) -> list[str]:
        return [] if self.local else list(self._call(0, "warnings_so_far"))

    def _env_method(
        self, indices: list[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Any]:
        return [self._call(index, "env_method", index, name, args, kwargs) for index in indices]

    def close(self) -> None:
        self.crew.close()
        if self.local:
            self.local.shard.close()


def _ask_to_step(worker: Worker) -> None:
    worker.send(STEP)


def _give_up(*_: object) -> None:
    raise WorkerReplaced
