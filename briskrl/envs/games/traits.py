"""What a few random games show: whether there are masks, and whether the agents are opposed."""

import math
from typing import NamedTuple

import numpy as np

from briskrl.envs.games.contract import Game
from briskrl.envs.games.pettingzoo import TurnBasedGame
from briskrl.envs.games.record import GameRecord
from briskrl.errors import UserError

_GAMES, _MOST_STEPS = 8, 200  # of each game


class GameTraits(NamedTuple):
    """What `examine` has found out about a game.

    Attributes:
        is_competitive: whether one agent's gain is the others' loss.
        search_obstacle: why the game cannot be searched, if there is a reason.
    """

    record: GameRecord
    offers_masks: bool
    is_competitive: bool
    largest_return: float
    search_obstacle: str | None
    warning: str | None


def examine(game: Game, record: GameRecord) -> GameTraits:
    generator, returns, offers_masks = np.random.default_rng(0), list[np.ndarray](), False
    is_constant, warning = True, None
    while is_constant and len(returns) < (_GAMES if game.is_zero_sum is None else 1):
        game.reset(len(returns), None)
        returns.append(np.array(game.rewards))
        if isinstance(game, TurnBasedGame):
            game.stated = list(game.rewards)
        for _ in range(_MOST_STEPS):
            if game.is_over:
                break
            offers_masks |= _step_at_random(game, record, generator)
            returns[-1] += game.rewards
        if isinstance(game, TurnBasedGame):
            warning = warning or (game.about_rewards() if game.is_over else None)
            game.stated = None
        is_constant = math.isclose(returns[-1].sum(), returns[0].sum(), abs_tol=1e-6)

    is_competitive = game.is_zero_sum
    if is_competitive is None:
        # Where random play earns nothing, two who take turns are taken for opponents.
        is_duel = game.is_turn_based and len(game.agents) == 2 and not np.any(returns)
        is_competitive = is_constant and (is_duel or bool(np.ptp(returns, axis=1).any()))
    obstacle = _search_obstacle(game, record)
    return GameTraits(record, offers_masks, is_competitive, game.largest_return, obstacle, warning)


def _step_at_random(game: Game, record: GameRecord, generator: np.random.Generator) -> bool:
    """Return whether a mask was given."""
    row, actions, has_mask = record.blank(), {}, False
    for number in game.acting:
        seat, view = record.seats[number], game.view(number)
        assert view is not None
        record.write(row, number, view)
        has_mask |= view[1] is not None
        if not (row[seat.mask] >= 0).all():
            raise UserError(
                f"{seat.name}'s action mask is {view[1]}. It needs 1 where legal, and 0 elsewhere."
            )
        drawn = seat.actions.draw_at_random(generator, 1, row[None, seat.mask] != 0)
        actions[number] = seat.actions.decode(drawn)[0]
    game.step(actions)
    return has_mask


def _search_obstacle(game: Game, record: GameRecord) -> str | None:
    if len(game.agents) != 2:
        return f"{game.name} cannot be searched, since it has {len(game.agents)} players."
    try:
        game.rules()
    except UserError as error:
        return str(error)
    if any(seat.actions.width != 1 or seat.actions.continuous for seat in record.seats):
        return f"{game.name} cannot be searched, since a move is not one Discrete choice."
    return None


def check_cloning(game: Game, record: GameRecord) -> None:
    """Play each move of a game in a copy too. Raise if the copy and the original disagree."""
    rules, generator = game.rules(), np.random.default_rng(0)

    def seen(view: object, seat: int) -> np.ndarray:
        row = record.blank()
        assert isinstance(view, tuple)
        record.write(row, seat, view)
        return row

    game.reset(0, None)
    for _ in range(_MOST_STEPS):
        (seat,) = game.acting
        row, actions = seen(game.view(seat), seat), record.seats[seat].actions
        drawn = actions.draw_at_random(generator, 1, row[None, record.seats[seat].mask] != 0)
        try:
            foreseen = rules.play(game.position(), int(drawn.item()))
        except Exception as error:
            raise _not_cloned(game, f"that raises {error!r}") from None
        if not np.array_equal(row, seen(game.view(seat), seat)):
            raise _not_cloned(game, "a move in the copy changes the original")
        game.step({seat: actions.decode(drawn)[0]})
        if game.is_over and rules.mover(foreseen) < 0:
            return
        if [mover := rules.mover(foreseen)] != game.acting or not np.array_equal(
            seen(rules.view(foreseen, mover), mover), seen(game.view(mover), mover)
        ):
            raise _not_cloned(game, "the same move leads elsewhere in the copy")


def _not_cloned(game: Game, why: str) -> UserError:
    return UserError(
        f"A search must copy {game.name}'s positions, and {why}. Give the game a method clone()"
        " that returns a copy, and no chance moves."
    )
