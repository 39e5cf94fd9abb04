"""An actor, in a worker: it steps its environments, and sends each unroll to the learner."""

import pickle
import queue
import select
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from briskrl.envs.contract import Buffers, Ending, EnvFailure
from briskrl.envs.shard import Shard
from briskrl.errors import UserError
from briskrl.sampling.asynchronous.messages import Board, Brief, Orders, Unroll
from briskrl.sampling.episodes import NOT_FINITE, Ended, Episode, EpisodeSpec
from briskrl.seeding import derive_seed
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import Fields


class OwnPolicy:
    """Acts in this process, with the fused kernels and the newest shared weights."""

    def __init__(self, actor: Any, board: Board, arrays: Fields, noise: np.ndarray) -> None:
        self._actor, self._act = actor, actor.acting_on(arrays, noise)
        self._board, self.version = board, -1

    def act(self, step: int, states: np.ndarray) -> bool:
        if (version := self._board.version.item()) != self.version:
            self.version = version
            self._actor.load(self._board.weights)
        return bool(self._act(step))


class LearnersPolicy:
    """Asks the learner's process, which reads the observations from the shared buffers."""

    def __init__(self, connection: Connection, arrays: Fields, noise: np.ndarray) -> None:
        self._connection, self._arrays, self._noise, self.version = connection, arrays, noise, -1

    def act(self, step: int, states: np.ndarray) -> bool:
        arrays = self._arrays
        self._connection.send((states, arrays["starts"][step], self._noise[step]))
        answer = self._connection.recv()
        self.version, arrays["actions"][step], arrays["log_probs"][step], states[:] = answer
        return bool(np.isfinite(arrays["log_probs"][step]).all())


class Actor:
    def __init__(
        self,
        brief: Brief,
        shard: Shard,
        layout: Layout,
        buffers: Buffers,
        memory: int,
        unrolls: Connection,
        requests: Connection,
    ) -> None:
        self._brief, self._shard, self._layout, self._buffers = brief, shard, layout, buffers
        self._connection, self._board = unrolls, Board(memory, *brief.board)
        self._dealer, self._places, self._states = brief.dealer, brief.places, brief.states
        self._room, self._paused = brief.queue, 0.0
        steps, count = brief.steps, len(shard.indices)
        self._arrays = layout.observations.allocate(steps + 1, count) | {
            "starts": np.zeros((steps + 1, count), bool),
            "actions": np.zeros((steps, count, layout.actions.width), np.float32),
            "log_probs": np.zeros((steps, count), np.float32),
            "rewards": np.zeros((steps, count)),
            "terminated": np.zeros((steps, count), bool),
            "truncated": np.zeros((steps, count), bool),
        }
        self._arrays["starts"][-1] = brief.starts
        self._noise = np.zeros_like(self._arrays["actions"])
        seed = derive_seed(self._dealer.run_seed, "actions", brief.number, *self._dealer.dealt)
        self._generator = np.random.default_rng(seed)
        self._policy = (
            OwnPolicy(brief.actor, self._board, self._arrays, self._noise)
            if brief.actor
            else LearnersPolicy(requests, self._arrays, self._noise)
        )
        self._steps = self._play()
        # A large unroll blocks its sender until it is read, and commands must still be answered.
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._send, daemon=True).start()

    def _send(self) -> None:
        with suppress(OSError):
            while True:
                self._connection.send_bytes(self._outbox.get())

    def act_until_readable(self, commands: int) -> None:
        """Step for as long as there is room in the queue and no command to answer."""
        poll = select.poll()
        for descriptor in (commands, self._connection.fileno()):
            poll.register(descriptor, select.POLLIN)
        while True:
            started = time.perf_counter()
            ready = dict(poll.poll(0 if self._room > 0 else None))
            self._paused += 0 if self._room > 0 else time.perf_counter() - started
            if commands in ready:
                return
            if ready:
                self._obey(self._connection.recv())
                continue
            try:
                next(self._steps)
            except UserError as error:
                self._outbox.put(pickle.dumps(error))
                self._room = -self._brief.queue  # whatever orders still come, it never steps again

    def _obey(self, orders: Orders) -> None:
        self._room += 1
        self._dealer.buffer = orders if orders.probability else None
        if orders.shares != self._dealer.shares:
            self._dealer.set_mixture(orders.shares)
            for row, place in enumerate(self._places):
                if not place.next.replayed:
                    self._hand(row, place.next._replace(task=self._dealer.draw_task()))

    def _hand(self, row: int, ticket: EpisodeSpec) -> None:
        self._places[row].next = ticket
        self._buffers.set_next(row, ticket.seed, ticket.task)

    def _play(self) -> Iterator[None]:
        """Make one unroll after another, and yield after each step."""
        arrays, steps, pulse = self._arrays, self._brief.steps, self._board.step_began
        fields = [(arrays[name], now) for name, now in self._buffers.observations.items()]
        while True:
            arrays["starts"][0] = arrays["starts"][-1]
            arrays["starts"][1:] = arrays["terminated"][:] = arrays["truncated"][:] = False
            self._noise[:] = self._layout.actions.draw_noise(
                self._generator, *self._noise.shape[:2]
            )
            states = np.stack([self._states] * 2)
            unroll = Unroll(self._shard.indices.start, 0, arrays, states, {}, [], self._places, 0)
            self._firsts = [0] * len(self._places)  # each episode's first step in this unroll
            for stored, now in fields:
                stored[0] = now
            for step in range(steps):
                if not self._policy.act(step, self._states):
                    raise self._not_finite()
                unroll.version = unroll.version if step else self._policy.version
                pulse[self._brief.number] = time.monotonic()
                endings = self._step(arrays["actions"][step])
                pulse[self._brief.number] = 0
                arrays["rewards"][step] = self._buffers.rewards
                for ending in endings:
                    self._end(unroll, step, ending)
                for stored, now in fields:
                    stored[step + 1] = now
                if step + 1 == steps:
                    self._finish(unroll)
                yield

    def _step(self, actions: np.ndarray) -> list[Ending]:
        try:
            return self._shard.step(actions)
        except EnvFailure as failure:
            seed = self._places[failure.envs[0] - self._shard.indices.start].playing.seed
            failure.where = "" if seed is None else f"seed {seed}, "
            raise

    def _not_finite(self) -> UserError:
        for field in self._buffers.observations.values():
            for row in np.argwhere(~np.isfinite(field))[:1, 0]:
                return EnvFailure([self._shard.indices[row]], "the observation is not finite.")
        return UserError(NOT_FINITE)

    def _account(self, row: int, stop: int) -> None:
        place, first = self._places[row], self._firsts[row]
        place.length += stop - first
        place.return_ += float(self._arrays["rewards"][first:stop, row].sum())
        self._firsts[row] = stop

    def _end(self, unroll: Unroll, step: int, ending: Ending) -> None:
        row = ending.env - self._shard.indices.start
        self._account(row, step + 1)
        place = self._places[row]
        ticket, success = place.playing, self._brief.judge(ending.info, place.return_)
        facts = place.return_, place.length, success, ending.info, ticket.task, ticket.replayed
        unroll.ended.append(Ended(step, row, ticket, Episode(ticket.seed, *facts)))
        self._arrays["terminated" if ending.terminated else "truncated"][step, row] = True
        self._arrays["starts"][step + 1, row] = True
        if not ending.terminated:
            unroll.finals[step, row] = self._buffers.copy_final(row)
        place.playing, place.length, place.return_ = place.next, 0, 0.0
        self._hand(row, self._dealer.deal(ending.env))
        place.dealt = self._dealer.dealt[ending.env]

    def _finish(self, unroll: Unroll) -> None:
        for row in range(len(self._places)):
            self._account(row, self._brief.steps)
        unroll.states[1], unroll.paused = self._states, self._paused
        self._outbox.put(pickle.dumps(unroll))
        self._room, self._paused = self._room - 1, 0.0
