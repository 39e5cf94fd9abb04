"""Search the games of one process. Workers import this, so it must not import torch."""

from typing import TYPE_CHECKING

import numpy as np

from briskrl.envs.games.env import GameAsEnv
from briskrl.envs.games.search import Evaluate, Evaluation, Search, SearchResult, SearchSettings
from briskrl.envs.games.seats import Seats
from briskrl.envs.services import Service, WorkerContext
from briskrl.envs.shard import Shard, blaming
from briskrl.spaces.observations import Fields

if TYPE_CHECKING:
    from briskrl.backends.tape.chunked import PortableChunked


class ShardSearch(Service):
    """With a copy of the network it searches by itself. Without, its leaves go to the learner."""

    _search: Search

    def __init__(self, shard: Shard, seats: Seats, settings: SearchSettings) -> None:
        self._shard, self._seats, self._settings = shard, seats, settings

    def begin_search(self, noise: np.ndarray) -> Fields | None:
        games = [env.game for env in self._shard.envs if isinstance(env, GameAsEnv)]
        with blaming(self._shard.indices[0], "in a search"):
            rules, positions = [x.rules() for x in games], [x.position() for x in games]
            self._search = Search(rules, positions, self._seats, self._settings, noise)
        return self._search.leaves

    def advance_search(self, priors: np.ndarray, values: np.ndarray) -> Fields | None:
        with blaming(self._shard.indices[0], "in a search"):
            return self._search.advance(priors, values)

    def search_result(self) -> SearchResult:
        return self._search.result()

    def adopt_network(self, network: "PortableChunked") -> None:
        from briskrl.backends.tape.chunked import Chunked

        self._tape, self._chunked = network.tape, Chunked(network.inputs, network.results)
        self._play = network.tape.playing_on(network.inputs | network.results)

    def load_weights(self, weights: np.ndarray) -> None:
        self._tape.load(weights)

    def search(self, noise: np.ndarray, evaluate: Evaluate | None = None) -> SearchResult:
        leaves = self.begin_search(noise)
        while leaves is not None:
            leaves = self.advance_search(*(evaluate or self._evaluate)(leaves))
        return self.search_result()

    def _evaluate(self, leaves: Fields) -> Evaluation:
        results = self._chunked(self._play, leaves)
        assert results is not None  # it has no limits to decline by
        return results["priors"], results["values"]


def serve(context: WorkerContext, seats: Seats, settings: SearchSettings) -> ShardSearch:
    return ShardSearch(context.shard, seats, settings)
