"""Search the games of one process. Workers import this, so it must not import torch."""

from typing import TYPE_CHECKING

import numpy as np

from briskrl.envs.contract import blaming
from briskrl.envs.games.env import GameAsEnv
from briskrl.envs.games.search import Evaluate, Evaluation, Search, SearchResult, SearchSettings
from briskrl.envs.games.seats import Seats
from briskrl.envs.services import Server, Service
from briskrl.spaces.parts import Fields

if TYPE_CHECKING:
    from briskrl.backends.tape.chunked import PortableChunked


class ShardSearch(Service):
    """With a network it searches by itself. Without, its leaves go to the learner.

    Args:
        evaluate: the network, in the learner's process.
        copy: the network, in a worker.
    """

    _search: Search

    def __init__(
        self,
        server: Server,
        seats: Seats,
        settings: SearchSettings,
        evaluate: Evaluate | None,
        copy: "PortableChunked | None",
    ) -> None:
        self._shard, self._seats, self._settings = server.shard, seats, settings
        self._evaluate = evaluate or self._evaluate_with_copy
        if copy:
            from briskrl.backends.tape.chunked import Chunked

            self._tape, self._chunked = copy.tape, Chunked(copy.inputs, copy.results)
            self._play = copy.tape.playing_on(copy.inputs | copy.results)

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

    def load_weights(self, weights: np.ndarray) -> None:
        self._tape.load(weights)

    def search(self, noise: np.ndarray) -> SearchResult:
        leaves = self.begin_search(noise)
        while leaves is not None:
            leaves = self.advance_search(*self._evaluate(leaves))
        return self.search_result()

    def _evaluate_with_copy(self, leaves: Fields) -> Evaluation:
        results = self._chunked(self._play, leaves)
        assert results is not None  # it has no limits to decline by
        return results["priors"], results["values"]
