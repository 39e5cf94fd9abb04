"""Which player has each seat of each game, and the players' recurrent states."""

from collections.abc import Mapping

import numpy as np

from briskrl.envs.contract import Envs
from briskrl.games.players import Draw, Player, Turn
from briskrl.state import State

OURS = -1  # in `Table.seating`, for the policies that are being trained


class Table:
    """Asks the players for their moves. A player is known by an integer key.

    Attributes:
        seating: (games, seats), the key of each one's player.
    """

    def __init__(self, envs: Envs, seats: int, memory_size: int) -> None:
        self._envs = envs
        self.seating = np.full((envs.num_envs, seats), OURS)
        self._memory = np.zeros((envs.num_envs, seats, memory_size), np.float32)
        self._is_fresh = np.ones(self.seating.shape, bool)

    def seat(self, game: int, side: np.ndarray | None = None, opponent: int = OURS) -> None:
        """Begin a game in which we have that side; without an opponent, every seat."""
        self.seating[game] = opponent
        if side is not None:
            self.seating[game, side] = OURS
        self._memory[game], self._is_fresh[game] = 0, True

    def forget(self, has_ended: np.ndarray) -> None:
        """These agents have finished. If one joins again, it starts afresh."""
        self._memory[has_ended], self._is_fresh[has_ended] = 0, True

    def play(
        self, players: Mapping[int, Player], is_acting: np.ndarray, draw: Draw, actions: np.ndarray
    ) -> None:
        """Have each player make all its moves of this step."""
        games, seats = np.nonzero(is_acting)
        keys = self.seating[games, seats]
        for key in sorted(set(keys.tolist())):
            is_own = keys == key
            own = games[is_own], seats[is_own]
            players[key].play(Turn(self._envs, *own, self._memory, self._is_fresh, draw, actions))
        self._is_fresh[games, seats] = False

    def state_dict(self) -> State:
        return {"seating": self.seating, "memory": self._memory, "is_fresh": self._is_fresh}

    def load_state_dict(self, state: State) -> None:
        self.seating[:], self._is_fresh[:] = state["seating"], state["is_fresh"]
        self._memory[:] = state["memory"]
