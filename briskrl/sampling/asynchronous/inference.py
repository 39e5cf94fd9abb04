"""Act for whichever workers are ready, in a thread of the learner's process."""

import select
import threading
import time
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from briskrl.envs.worker import Worker
from briskrl.spaces.observations import Fields
from briskrl.storage.weights import copy_agent


class InferenceServer:
    """Has a copy of the agent, since the learner changes its own all through an update.

    Attributes:
        error: what ended the thread, for the learner to raise.
    """

    def __init__(
        self,
        agent: Any,
        workers: list[Worker],
        observations: Fields,
        batch: tuple[int, int],
        timeout: float,
    ) -> None:
        self._agent, self._observations = copy_agent(agent).eval(), observations
        self._workers = {worker.requests.fileno(): worker for worker in workers}
        (self._least, self._most), self._timeout = batch, timeout
        self._lock, self._version, self._is_closed = threading.Lock(), 0, False
        self._sizes: list[int] = []
        self.error: Exception | None = None
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def publish(self, agent: Any, version: int) -> None:
        with self._lock:
            self._agent.load_state_dict(agent.state_dict())
            self._version = version

    def pop_metrics(self) -> dict[str, float]:
        sizes, self._sizes = self._sizes, []
        return {"async/batch": sum(sizes) / len(sizes)} if sizes else {}

    def _serve(self) -> None:
        poll, waiting, deadline = select.poll(), list[tuple[Worker, Any]](), 0.0
        for descriptor in self._workers:
            poll.register(descriptor, select.POLLIN)
        try:
            while not self._is_closed:
                counts = np.cumsum([len(worker.indices) for worker, _ in waiting])
                if waiting and (counts[-1] >= self._least or time.monotonic() >= deadline):
                    taken = max(1, int((counts <= self._most).sum()))
                    self._act(waiting[:taken])
                    del waiting[:taken]
                patience = max(0, deadline - time.monotonic()) if waiting else 0.05
                for descriptor, _ in poll.poll(1000 * patience):
                    deadline = deadline if waiting else time.monotonic() + self._timeout
                    worker = self._workers[descriptor]
                    try:
                        waiting.append((worker, worker.requests.recv()))
                    except (EOFError, ConnectionError):  # the sampler names a worker that died
                        poll.unregister(descriptor)
        except Exception as error:
            self.error = error
        for worker in self._workers.values():  # so that none waits for an answer for ever
            worker.requests.close()

    @torch.no_grad()
    def _act(self, requests: list[tuple[Worker, Any]]) -> None:
        rows = [index for worker, _ in requests for index in worker.indices]
        device = next(self._agent.parameters()).device
        observations = {
            name: torch.from_numpy(field[rows]).to(device)
            for name, field in self._observations.items()
        }
        states, starts, noise = (
            torch.from_numpy(np.concatenate(each)).to(device)
            for each in zip(*(request for _, request in requests), strict=True)
        )
        with self._lock:
            policy, _, states = self._agent(observations, states, starts)
            actions, version = policy.sample(noise), self._version
            results = [each.cpu().numpy() for each in (actions, policy.log_prob(actions), states)]
        self._sizes.append(len(rows))
        start = 0
        for worker, _ in requests:
            share = slice(start, start := start + len(worker.indices))
            with suppress(ConnectionError):
                worker.requests.send((version, *(each[share] for each in results)))

    def close(self) -> None:
        self._is_closed = True
        self._thread.join(timeout=2)
