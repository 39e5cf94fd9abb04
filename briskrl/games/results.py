"""Turn a finished game into its outcome, and an episode for each of our agents."""

import math
from dataclasses import replace
from statistics import fmean

from briskrl.episodes import Episode, Info, SuccessCriterion
from briskrl.games.lineup import Lineup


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
        replace(
            game,
            return_=result["return"],
            length=result["moves"],
            success=criterion(result["info"], result["return"]) and game.finished,
            info=result["info"],
            agent=lineup.record.agents[seat],
            policy=lineup.policy_of(seat),
            opponent=opponent,
            outcome=outcome,
            weight=1 / len(ours),
        )
        for seat, result in ours.items()
    ]
