"""Monte Carlo tree search with PUCT (Silver et al. 2018, Science 362), for many games at once.

A simulation descends from the root by the move with the highest

    Q(move) + exploration * prior(move) * sqrt(1 + the node's visits) / (1 + the move's visits)

until it reaches a new position. The network's value of that is added to every move on the way. A
move that has not been tried has its node's own value as Q. Workers run this, so it needs no torch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from briskrl.envs.games.contract import OVER, Rules
from briskrl.envs.games.seats import Seats
from briskrl.spaces.parts import Fields

Evaluation = tuple[np.ndarray, np.ndarray]  # the priors, and the values for whoever is to move
Evaluate = Callable[[Fields], Evaluation]
BYTES_PER_MOVE = 32  # of each node


class SearchSettings(NamedTuple):
    """The constants of the search. `exploration` is the one in the formula above.

    Attributes:
        largest_return: values are divided by it, so that a win is 1.
        noise_share: how much of a root's prior is any noise.
    """

    simulations: int
    exploration: float
    largest_return: float = 1.0
    noise_share: float = 0.0


class SearchResult(NamedTuple):
    visits: np.ndarray  # (games, moves)
    values: np.ndarray  # (games,): the mean over the simulations, for whoever is to move


class Search:
    """The trees lie in flat arrays, in which game g's root is node g * (simulations + 1).

    Each simulation finds one leaf in every tree, so that the network gets them as a batch. Use
    `run`, or call `advance` until the leaves that it returns are None.

    Args:
        seats: both players'.
        noise: (games, moves) gamma variates. Over the legal moves they become a Dirichlet draw.
    """

    def __init__(
        self,
        rules: Sequence[Rules],
        positions: Sequence[Any],
        seats: Seats,
        settings: SearchSettings,
        noise: np.ndarray | None = None,
    ) -> None:
        self._rules, self._seats, self._settings, self._noise = rules, seats, settings, noise
        count, self._span = len(positions), settings.simulations + 1
        nodes, moves = count * self._span, seats.layout.actions.logits
        self._roots = np.arange(count) * self._span
        self._positions: list[Any] = [None] * nodes
        self._rows = np.tile(seats.record.blank(), (count, 1))
        # By node. Values are the first seat's, and count from the game's start.
        self._signs, self._values = np.zeros(nodes), np.zeros(nodes)  # the sign is the mover's
        self._best = np.zeros(nodes, np.int64)  # the move that the next simulation takes
        self._next = np.full(nodes, -1)  # the node that it leads to, if that exists
        # By node and move.
        self._priors = np.zeros((nodes, moves))  # minus infinity where illegal
        self._visits, self._sums = np.zeros((nodes, moves)), np.zeros((nodes, moves))
        self._children = np.full((nodes, moves), -1)
        self._simulation = 0
        self._path = np.zeros(0, np.int64)  # the nodes that the present simulations have passed
        self.leaves: Fields | None = self._add(positions)

    def run(self, evaluate: Evaluate) -> SearchResult:
        while self.leaves is not None:
            self.advance(*evaluate(self.leaves))
        return self.result()

    def result(self) -> SearchResult:
        roots, visits = self._roots, self._visits[self._roots]
        values = self._sums[roots].sum(axis=1) / visits.sum(axis=1) - self._root_leads
        return SearchResult(visits, self._signs[roots] * values)

    def _add(self, positions: Sequence[Any]) -> Fields:
        """Make a node of each game's position, unless the game ends there. Return their inputs."""
        record, rows, first = self._seats.record, self._rows, self._simulation
        leads, games, movers = [], [], []
        for game, (rules, position) in enumerate(zip(self._rules, positions, strict=True)):
            leads.append(rules.lead(position))
            if (mover := rules.mover(position)) != OVER:
                record.write(rows[game], mover, rules.view(position, mover))
                self._positions[game * self._span + first] = position
                games.append(game)
                movers.append(mover)
        self._outcomes, self._going = np.array(leads), np.array(games, np.int64)
        places = np.array(movers, np.int64)
        self._signs[self._roots[self._going] + first] = 1 - 2 * places
        return self._seats.read_some(rows, self._going, places)

    def advance(self, priors: np.ndarray, values: np.ndarray) -> Fields | None:
        """Take the network's view of `leaves`, and return the next ones."""
        assert self.leaves is not None
        going, path = self._going, self._path
        new, legal = self._roots[going] + self._simulation, self.leaves.get("mask", True)
        if not self._simulation:
            self._root_leads = self._outcomes.copy()
            if self._noise is not None:
                noise, share = (self._noise + 1e-300) * legal, self._settings.noise_share
                priors = (1 - share) * priors + share * noise / noise.sum(axis=1, keepdims=True)
        self._priors[new] = np.where(legal, priors, -np.inf)
        self._outcomes[going] += self._signs[new] * values
        self._values[new] = self._outcomes[going]
        if self._simulation:
            parents = self._parents[going]
            self._children[parents, self._best[parents]] = new
            taken = path, self._best[path]
            self._visits[taken] += 1
            self._sums[taken] += self._outcomes[path // self._span]
        self._choose(np.concatenate([path, new]))
        self._simulation += 1
        self.leaves = self._descend() if self._simulation < self._span else None
        return self.leaves

    def _choose(self, nodes: np.ndarray) -> None:
        """A node's best move changes only when a simulation passes it, so it is found then."""
        settings, visits = self._settings, self._visits[nodes]
        means = self._sums[nodes] / np.maximum(visits, 1)
        means = np.where(visits > 0, means, self._values[nodes, None])
        weights = settings.exploration * np.sqrt(1 + visits.sum(axis=1, keepdims=True))
        scores = means * (self._signs[nodes, None] / settings.largest_return)
        scores += weights * self._priors[nodes] / (1 + visits)
        best = self._best[nodes] = scores.argmax(axis=1)
        self._next[nodes] = self._children[nodes, best]

    def _descend(self) -> Fields:
        levels = [self._roots]
        while len(levels[-1]):
            following = self._next[levels[-1]]
            levels.append(following[following >= 0])
        self._path = np.concatenate(levels)
        self._parents = np.sort(self._path[self._next[self._path] < 0])  # one in each game
        steps = zip(
            self._rules, self._parents.tolist(), self._best[self._parents].tolist(), strict=True
        )
        return self._add([rules.play(self._positions[node], move) for rules, node, move in steps])
