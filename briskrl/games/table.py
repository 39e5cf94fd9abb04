"""Who sits where in each game, and each agent's episode once a game is over."""

import math
from collections.abc import Mapping
from statistics import fmean

import numpy as np

from briskrl.envs.contract import Envs
from briskrl.episodes import Episode, Info, SuccessCriterion
from briskrl.games.lineup import Lineup
from briskrl.games.players import Draw, Player, Turn
from briskrl.state import State

OURS = -1  # in `Table.seating`, for the policies that are being trained


class Table:
    """Attributes:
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


def outcome_of(results: Info, is_ours: list[bool]) -> str | None:
    """Compare our agents' mean return with the others'. `results` is `GameAsEnv.results`."""
    returns: dict[bool, list[float]] = {True: [], False: []}
    for seat, result in results.items():
        returns[is_ours[int(seat)]].append(result["return"])
    if not returns[True]:
        return None
    ours, theirs = fmean(returns[True]), fmean(returns[False] or [0])
    if math.isclose(ours, theirs, abs_tol=1e-9):
        return "draw"
    return "win" if ours > theirs else "loss"


def episodes_of(
    game: Episode,
    lineup: Lineup,
    criterion: SuccessCriterion,
    is_ours: list[bool],
    opponent: str | None,
) -> list[Episode]:
    """Split a game, whose info is `GameAsEnv.results`, into an episode for each of our agents."""
    outcome = outcome_of(game.info, is_ours) if opponent else None
    ours = {int(seat): result for seat, result in game.info.items() if is_ours[int(seat)]}
    return [
        Episode(
            seed=game.seed,
            return_=result["return"],
            length=result["moves"],
            success=criterion(result["info"], result["return"]) and game.finished,
            info=result["info"],
            task_number=game.task_number,
            replayed=game.replayed,
            finished=game.finished,
            actions=game.actions,
            agent=lineup.record.agents[seat],
            policy=lineup.policy_of(seat),
            opponent=opponent,
            outcome=outcome,
            weight=1 / len(ours),
        )
        for seat, result in ours.items()
    ]
