"""Search every game of a pool: each in the process that holds it."""

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from briskrl.agents import Agent
from briskrl.backends.engine import BackendOptions
from briskrl.backends.inference import Inference
from briskrl.envs.games.search import Evaluation, SearchResult, SearchSettings
from briskrl.envs.games.seats import Seats
from briskrl.envs.pool import Pool, WorkerReplaced
from briskrl.envs.worker import Worker
from briskrl.games.search_rollouts import evaluating
from briskrl.games.search_service import ShardSearch
from briskrl.spaces.parts import Fields

if TYPE_CHECKING:
    from briskrl.backends.tape.chunked import PortableChunked

BATCH = 16  # leaves that the tape takes at a time, wherever it is played


class Searchers:
    """Runs the searches of all processes.

    If the fused backend can run the whole network, each worker gets a copy. Otherwise the workers
    send their leaves here, to be evaluated as one batch.
    """

    def __init__(
        self,
        envs: Pool,
        agent: Agent,
        seats: Seats,
        settings: SearchSettings,
        options: BackendOptions,
    ) -> None:
        self._envs, self._seats, self._settings = envs, seats, settings
        self._network = Inference(agent, options, evaluating, envs.num_envs, BATCH)
        self._copy: PortableChunked | None = None  # it follows the agent's weights
        self._version: object = None
        self._served: list[Worker] | None = None  # the workers when the searches were set up
        self._is_current = False  # whether they have the agent's weights

    def refresh(self) -> None:
        """Follow the agent, after an update."""
        self._network.refresh()
        if self._network.version is not self._version:
            self._version, self._served = self._network.version, None
            self._copy = self._network.portable()
        self._is_current = False

    def _serve(self) -> None:
        """Set up each process's search if need be, and send the workers the present weights."""
        envs, copy = self._envs, self._copy
        own = envs.shares[0] if envs.local else None
        if self._served != envs.workers:
            common = ShardSearch, self._seats, self._settings
            here, elsewhere = (*common, self._evaluate, None), (*common, None, copy)
            envs.call_shards(
                "start_service", lambda s: here if s == own else elsewhere, timed=False
            )
            self._served = list(envs.workers)
        if copy:
            envs.call_services(
                "load_weights", lambda s: None if s == own else (copy.tape.weights(),)
            )
        self._is_current = True

    def _evaluate(self, leaves: Fields) -> Evaluation:
        results = self._network(leaves)
        return results["priors"], results["values"]

    def search(self, noise: np.ndarray) -> SearchResult:
        while True:
            with suppress(WorkerReplaced):  # its games are back, so the search can be repeated
                return self._search(noise)

    def _search(self, noise: np.ndarray) -> SearchResult:
        if self._served != self._envs.workers or not self._is_current:
            self._serve()
        if self._copy or not self._envs.workers:
            results = self._envs.call_services("search", lambda s: (noise[s.start : s.stop],))
        else:
            results = self._search_together(noise)
        return SearchResult(*map(np.concatenate, zip(*results, strict=True)))

    def _search_together(self, noise: np.ndarray) -> list[SearchResult]:
        found = self._envs.call_services("begin_search", lambda s: (noise[s.start : s.stop],))
        for _ in range(self._settings.simulations + 1):
            leaves = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
            bounds = np.cumsum([len(next(iter(each.values()))) for each in found])[:-1]
            priors, values = (np.split(each, bounds) for each in self._evaluate(leaves))
            evaluations = dict(
                zip(self._envs.shares, zip(priors, values, strict=True), strict=True)
            )
            found = self._envs.call_services("advance_search", evaluations.get)
        return self._envs.call_services("search_result", lambda _: ())
