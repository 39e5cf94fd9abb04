"""Act for whichever workers are ready, in a thread of the learner's process."""

import select
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

from briskrl.acting import Acting
from briskrl.agents import Agent
from briskrl.envs.pool import Pool
from briskrl.envs.worker import Worker
from briskrl.sampling.asynchronous.messages import ActReply, ActRequest
from briskrl.storage.weights import copy_agent

_IDLE_SECONDS = 0.05  # between checks of whether to stop


class InferenceServer:
    """Has a copy of the agent, since the learner changes its own all through an update.

    Args:
        min_batch, timeout: it waits this many seconds for that many environments.

    Attributes:
        error: what ended the thread, for the learner to raise.
    """

    def __init__(
        self, agent: Agent, pool: Pool, min_batch: int, max_batch: int, timeout: float
    ) -> None:
        self._agent, self._pool = copy_agent(agent).eval(), pool
        self._acting = Acting(self._agent)
        self._min_batch, self._max_batch, self._timeout = min_batch, max_batch, timeout
        self._lock, self._version = threading.Lock(), 0
        self._waiting: dict[Worker, ActRequest] = {}  # oldest first
        self._sizes: list[int] = []
        self.error: Exception | None = None
        self._start()

    def _start(self) -> None:
        self._is_stopping = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop serving for a block, in which the pool may replace a worker."""
        self._is_stopping = True
        self._thread.join()
        yield
        workers = self._pool.workers
        self._waiting = {each: self._waiting[each] for each in self._waiting if each in workers}
        self._start()

    def publish(self, agent: Agent, version: int) -> None:
        with self._lock:
            self._agent.load_state_dict(agent.state_dict())
            self._version = version

    def pop_metrics(self) -> dict[str, float]:
        sizes, self._sizes = self._sizes, []
        return {"async/batch": sum(sizes) / len(sizes)} if sizes else {}

    def _serve(self) -> None:
        try:
            self._answer_until_stopped()
        except Exception as error:
            self.error = error
            self._hang_up()

    def _answer_until_stopped(self) -> None:
        workers = {worker.requests.fileno(): worker for worker in self._pool.workers}
        poll, waiting, deadline = select.poll(), self._waiting, 0.0
        for descriptor in workers:
            poll.register(descriptor, select.POLLIN)
        while not self._is_stopping:
            counts = np.cumsum([len(worker.indices) for worker in waiting])
            if waiting and (counts[-1] >= self._min_batch or time.monotonic() >= deadline):
                taken = max(1, int((counts <= self._max_batch).sum()))
                self._act({worker: waiting.pop(worker) for worker in list(waiting)[:taken]})
            patience = max(0, deadline - time.monotonic()) if waiting else _IDLE_SECONDS
            for descriptor, _ in poll.poll(1000 * patience):
                if not waiting:
                    deadline = time.monotonic() + self._timeout
                try:
                    waiting[workers[descriptor]] = workers[descriptor].requests.recv()
                except (EOFError, OSError):  # the sampler names a worker that died
                    poll.unregister(descriptor)

    @torch.no_grad()
    def _act(self, requests: dict[Worker, ActRequest]) -> None:
        rows = [index for worker in requests for index in worker.indices]
        observations = {k: field[rows] for k, field in self._pool.buffers.observations.items()}
        *arrays, sent = zip(*requests.values(), strict=True)
        states, starts, noise = map(np.concatenate, arrays)
        if sent[0]:
            observations = {name: np.concatenate([each[name] for each in sent]) for name in sent[0]}
        with self._lock:
            decision, version = (
                self._acting.decide(observations, states, starts, noise),
                self._version,
            )
            results = decision.actions, decision.policy.log_prob(decision.actions), decision.state
        actions, log_probs, states = (each.cpu().numpy() for each in results)
        self._sizes.append(len(rows))
        start = 0
        for worker in requests:
            share = slice(start, start + len(worker.indices))
            start = share.stop
            reply = ActReply(version, actions[share], log_probs[share], states[share])
            with suppress(ConnectionError):
                worker.requests.send(reply)

    def _hang_up(self) -> None:
        """So that no worker waits for an answer for ever."""
        for worker in self._pool.workers:
            worker.requests.close()

    def close(self) -> None:
        self._is_stopping = True
        self._thread.join(timeout=2)
        self._hang_up()
