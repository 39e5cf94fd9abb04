"""The worker's side: step the environments without being asked, and send each unroll."""

import pickle
import queue
import select
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from briskrl.envs.contract import EnvFailure
from briskrl.envs.services import Server, Service
from briskrl.envs.shared_memory import Shared
from briskrl.errors import UserError
from briskrl.interfaces import PortableActor
from briskrl.sampling.asynchronous.messages import (
    ActReply,
    ActRequest,
    AsyncConfig,
    LaggedUnroll,
    Receipt,
    SharedWeights,
    Weights,
)
from briskrl.sampling.collector import ActionsNotFinite, Collector, cuts_after
from briskrl.sampling.unroll import Unroll
from briskrl.seeding import derive_seed
from briskrl.spaces.noise import NoiseProcess


class AsyncWorker(Service):
    """Runs a collector for as long as there is room in the queue."""

    plays_unasked = True

    def __init__(self, server: Server, config: AsyncConfig) -> None:
        self._server, self._config, self._scheduler = server, config, config.scheduler
        self._unroll = unroll = Unroll.allocate(config.layout, config.steps, server.shard.indices)
        unroll.starts[-1] = config.starts
        self._arrays = unroll.acting_arrays(config.states.shape[-1], config.noise)
        self._arrays["states"][-1] = config.states
        self._newest = 0  # of the weights that have been sent
        self.use_actor(config.actor, config.shared, config.weights)
        self._oldest_version = -1  # of the weights that have acted in this unroll
        self._room, self._paused = config.queue, 0.0
        self._has_failed = False
        self._steps = self._play()
        # A large unroll blocks its sender until it is read, and commands must still be answered.
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._send, daemon=True).start()

    def use_actor(
        self, actor: PortableActor | None, shared: Shared[SharedWeights], weights: Weights | None
    ) -> None:
        """Act with this from now on, or without one ask the learner's process."""
        self._actor, self._shared, self._version = actor, shared.arrays, -1
        if actor:
            self._act_here = actor.acting_on(self._arrays)
        if weights:
            self._take_weights(weights)

    def _take_weights(self, sent: Weights) -> None:
        """Those of an earlier actor may still be on their way."""
        if sent.version >= self._newest:
            self._shared.version[0] = self._newest = sent.version
            self._shared.weights[:] = sent.weights

    def _send(self) -> None:
        with suppress(OSError):
            while True:
                self._server.unrolls.send_bytes(self._outbox.get())

    def work_until_command(self) -> None:
        commands, poll = self._server.commands.fileno(), select.poll()
        for descriptor in (commands, self._server.unrolls.fileno()):
            poll.register(descriptor, select.POLLIN)
        while True:
            if self._room and not self._has_failed:
                ready = dict(poll.poll(0))
            else:
                self._server.pulse.rest()
                started = time.perf_counter()
                ready = dict(poll.poll())
                self._paused += time.perf_counter() - started
            if commands in ready:
                return
            if ready:
                message = self._server.unrolls.recv()
                if isinstance(message, Weights):
                    self._take_weights(message)
                else:
                    self._take_receipt(message)
                continue
            try:
                next(self._steps)
            except UserError as error:
                self._outbox.put(pickle.dumps(self._explain(error)))
                self._has_failed = True

    def _take_receipt(self, receipt: Receipt) -> None:
        self._room += 1
        self._scheduler.replays = receipt.replays
        if receipt.mixture != self._scheduler.mixture:
            self._scheduler.set_mixture(receipt.mixture)
            self._scheduler.redraw_tasks(self._unroll.envs, self._server.buffers)

    def _play(self) -> Iterator[None]:
        """Make one unroll after another. It pauses at each step, and after each unroll."""
        server, config = self._server, self._config
        scheduler, unroll = self._scheduler, self._unroll
        collector = Collector(server.shard, server.buffers, scheduler, unroll)
        seed = derive_seed(scheduler.run_seed, "actions", config.position, *scheduler.drawn)
        process = NoiseProcess(config.noise, np.random.default_rng(seed), len(unroll.envs))
        cuts = config.cuts
        noise, states = self._arrays["noise"], self._arrays["states"]
        while True:
            noise[:] = process.draw(unroll.steps)
            states[0] = states[-1]
            yield from collector.play(self._act, cuts)
            cuts = cuts_after(unroll, cuts)
            message = LaggedUnroll(
                unroll,
                version=self._oldest_version,
                first_states=states[0],
                last_states=states[-1],
                assignments=scheduler.assignments(unroll.envs),
                paused=self._paused,
            )
            self._outbox.put(pickle.dumps(message))
            self._room, self._paused = self._room - 1, 0.0
            yield

    def _act(self, step: int) -> np.ndarray | None:
        if self._actor:
            if (version := self._shared.version.item()) != self._version:
                self._version = version
                self._actor.load(self._shared.weights)
            actions = self._act_here(step)
        else:
            actions = self._ask_learner(step)
        if step == 0:
            self._oldest_version = self._version
        return actions

    def _ask_learner(self, step: int) -> np.ndarray | None:
        unroll, connection = self._unroll, self._server.requests
        noise, states = self._arrays["noise"], self._arrays["states"]
        seen = (
            {k: x[step] for k, x in unroll.observations.items()} if self._config.weights else None
        )
        connection.send(ActRequest(states[step], unroll.starts[step], noise[step], seen))
        reply: ActReply = connection.recv()
        self._version, states[step + 1] = reply.version, reply.states
        unroll.actions[step], unroll.log_probs[step] = reply.actions, reply.log_probs
        return unroll.actions[step] if np.isfinite(reply.log_probs).all() else None

    def _explain(self, error: UserError) -> UserError:
        if isinstance(error, EnvFailure):
            seed = self._scheduler.playing[error.envs[0]].seed
            error.where = "" if seed is None else f"seed {seed}, "
        if isinstance(error, ActionsNotFinite):
            for env in self._unroll.envs:
                fields = self._server.buffers.observations.values()
                if not all(np.isfinite(field[env]).all() for field in fields):
                    return EnvFailure([env], "the observation is not finite.")
        return error
