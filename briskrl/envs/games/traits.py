"""What a few random games show: whether there are masks, and whether the agents are opposed."""

import math
from typing import NamedTuple

import numpy as np

from briskrl.envs.games.contract import Game
from briskrl.envs.games.pettingzoo import TurnBasedGame
from briskrl.envs.games.record import GameRecord
from briskrl.errors import UserError

_GAMES, _MOST_STEPS = 8, 200  # of each game
_MOST_MOVES = 20_000  # of all games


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


class _RandomGames:
    """Each seat's return and moves in each game so far."""

    def __init__(self, game: Game, record: GameRecord, checks_rewards: bool) -> None:
        self._checks_rewards = checks_rewards
        self._game, self._record, self._generator = game, record, np.random.default_rng(0)
        self.returns, self.moves = list[np.ndarray](), list[np.ndarray]()
        self.offers_masks = False

    def play(self) -> None:
        game = self._game
        game.reset(len(self.returns), None)
        returns, moves = np.array(game.rewards), np.zeros(len(game.agents))
        if isinstance(game, TurnBasedGame):
            game.stated = list(game.rewards)
        for _ in range(_MOST_STEPS):
            if game.is_over:
                break
            moves[game.acting] += 1
            self.offers_masks |= _step_at_random(game, self._record, self._generator)
            returns += game.rewards
        if isinstance(game, TurnBasedGame):
            if game.is_over and self._checks_rewards:
                game.check_rewards()
            game.stated = None
        self.returns.append(returns)
        self.moves.append(moves)

    def have_constant_sum(self) -> bool:
        while len(self.returns) < _GAMES:
            self.play()
            if not math.isclose(self.returns[-1].sum(), self.returns[0].sum(), abs_tol=1e-6):
                return False
        # Where random play earns nothing, two who take turns are taken for opponents.
        game = self._game
        is_duel = game.is_turn_based and len(game.agents) == 2 and not np.any(self.returns)
        return is_duel or bool(np.ptp(self.returns, axis=1).any())

    def show_a_conflict(self) -> bool:
        """Whether some seat's return falls as the others' rises, by more than chance would give."""
        seats = len(self._game.agents)
        for count in (_GAMES * 2**n for n in range(7)):
            if seats < 2 or count * np.sum(self.moves) > _MOST_MOVES * len(self.moves):
                break
            while len(self.returns) < count:
                self.play()
            least = self._least_correlation()
            if least < -min(0.98, (2.5 + math.sqrt(2 * math.log(seats))) / math.sqrt(count)):
                return True
            if least > (0.7 if count < 8 * _GAMES else -0.1):  # go on only if there are signs
                break
        return False

    def _least_correlation(self) -> float:
        """A bonus for each move favours no one, so the part that moves explain is taken out."""
        returns, moves = (np.array(x) - np.mean(x, axis=0) for x in (self.returns, self.moves))
        lengths = moves.sum(axis=1, keepdims=True)
        own = returns - lengths @ np.linalg.lstsq(lengths, returns)[0]
        others = own.sum(axis=1, keepdims=True) - own
        sizes = np.linalg.norm(own, axis=0) * np.linalg.norm(others, axis=0)
        varies = sizes > 1e-9 * max(float(np.square(returns).sum()), 1e-20)
        correlations = (own * others).sum(axis=0)[varies] / sizes[varies]
        return float(correlations.min()) if varies.any() else 0.0


def examine(game: Game, record: GameRecord, follows_conventions: bool = True) -> GameTraits:
    games = _RandomGames(game, record, follows_conventions)
    games.play()
    is_competitive = games.have_constant_sum() if game.is_zero_sum is None else game.is_zero_sum
    is_competitive = is_competitive or (follows_conventions and games.show_a_conflict())
    obstacle = _search_obstacle(game, record)
    return GameTraits(record, games.offers_masks, is_competitive, game.largest_return, obstacle)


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
        if not row[seat.mask].any() and len(row[seat.mask]):
            raise UserError(f"{seat.name}'s action mask leaves no legal action, and it must act.")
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
