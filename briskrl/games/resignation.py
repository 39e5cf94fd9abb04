"""The value below which a player resigns.

As in AlphaGo Zero (Silver et al. 2017, Nature 550), a tenth of the games are played to the end
regardless. The threshold is the highest at which under 5% of their resignations would be wrong.
"""

import math
from collections import deque

import numpy as np

from briskrl.state import State

PLAYED_OUT, MOST_WRONG = 0.1, 0.05
_GAMES = 200  # the newest of those that were played out
_SAFETY = 2  # wrong resignations that are added to the count, since the next games will differ


class Resignation:
    """Values are in units of a win. A player resigns if its search's value is below `threshold`."""

    def __init__(self) -> None:
        self.threshold = -math.inf
        # Of each game: the lowest value of either player, and of a player who did not lose.
        self._games: deque[tuple[float, float]] = deque(maxlen=_GAMES)

    def record(self, lowest: np.ndarray, lead: float) -> bool | None:
        """Take a game that was played out. Return whether a resignation in it would have been
        wrong, or None if there would have been none.

        Args:
            lowest: each player's lowest value in it.
            lead: the first player's, at the end.
        """
        has_not_lost = [lead >= 0, lead <= 0]
        either, unbeaten = float(lowest.min()), float(lowest[has_not_lost].min())
        self._games.append((either, unbeaten))
        return unbeaten < self.threshold if either < self.threshold else None

    def adapt(self) -> None:
        either, unbeaten = np.sort(np.array(self._games).reshape(-1, 2), axis=0).T
        candidates = np.append(unbeaten[unbeaten < 0], 0)  # nobody who is ahead resigns
        resigned, wrong = (np.searchsorted(each, candidates) for each in (either, unbeaten))
        is_safe = wrong + _SAFETY < MOST_WRONG * resigned
        self.threshold = float(candidates[is_safe].max(initial=-math.inf))

    def state_dict(self) -> State:
        return {"games": self._games}

    def load_state_dict(self, state: State) -> None:
        self._games = state["games"]
        self.adapt()
