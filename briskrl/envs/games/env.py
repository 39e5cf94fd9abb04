"""A game as one Gymnasium environment, which observes a `GameRecord`'s row and takes all actions.

So a game is its seed, its task and its joint actions. Pools, workers, tasks, replays and the viewer
serve it as they serve any environment.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from briskrl.envs.games.contract import View, is_openspiel
from briskrl.envs.games.openspiel import OpenSpielGame
from briskrl.envs.games.pettingzoo import adapt_pettingzoo
from briskrl.envs.games.record import GameRecord
from briskrl.envs.games.traits import GameTraits, check_cloning, examine
from briskrl.envs.infos import merger, note_step_infos
from briskrl.episodes import Info
from briskrl.errors import UserError
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.values import as_array


class GameOptions(NamedTuple):
    """The settings that `GameAsEnv` needs.

    Attributes:
        is_borrowed: whether the user has built the game, and so closes it.
    """

    shows_state: bool = False
    max_episode_steps: int | None = None
    success_rule: str = "last"
    is_borrowed: bool = False
    step_infos: Sequence[str] = ()
    env_conventions: bool = True
    from_spaces: bool = False


class GameAsEnv(gymnasium.Env[np.ndarray, Any]):
    """Its reward is the first seat's. Its last info is `results`."""

    def __init__(self, built: object, options: GameOptions) -> None:
        self._options, reseeds = options, options.env_conventions
        self.game = (
            OpenSpielGame(built, reseeds) if is_openspiel(built) else adapt_pettingzoo(built)
        )
        self.env = self.game if is_openspiel(built) else built  # copies may share an OpenSpiel game
        self.render_mode = getattr(built, "render_mode", None)
        self.metadata = {"render_fps": 2} | dict(getattr(built, "metadata", None) or {})
        state_size = 0
        if options.shows_state:
            self.game.reset(0, None)
            state_size = as_array(self.game.state()).size
        self.record = record = GameRecord(self.game, state_size, options.step_infos)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (record.size,), np.float32)
        self.action_space = record.action_space
        self._blank, self._row = record.blank(), record.blank()
        self._merge_info = merger(options.success_rule)
        self._mask_entries = np.r_[tuple(seat.mask for seat in record.seats)]

    def traits(self) -> GameTraits:
        """It plays a few games, so it must be reset afterwards."""
        return examine(self.game, self.record, self._options.env_conventions)

    def check_cloning(self) -> bool:
        """As `traits`, it must be reset afterwards."""
        check_cloning(self.game, self.record)
        return True

    def openspiel_state(self) -> Any:
        if not isinstance(self.game, OpenSpielGame):
            raise UserError("An opponent's function can take `state` only in an OpenSpiel game.")
        return self.game.position()

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[np.ndarray, Info]:
        count = len(self.game.agents)
        self.game.reset(seed, options)
        if self.game.is_over:
            raise UserError("the game is over as soon as it has been reset.")
        self._row[:] = self._blank
        self.returns, self._moves, self._steps = [0.0] * count, [0] * count, 0
        self._infos: list[Info] = [{} for _ in range(count)]
        self._show(is_cut=False)
        return self._row, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Info]:
        game, record = self.game, self.record
        actions = {}
        for seat in game.acting:
            actions[seat] = action if record.has_one_slot else action[record.seats[seat].slot]
            self._moves[seat] += 1
        game.step(actions)
        self._steps += 1
        is_cut = self._steps == self._options.max_episode_steps and not game.is_over
        self._show(is_cut)
        info = self.results() if game.is_over or is_cut else {}
        return self._row, game.rewards[0], game.is_over, is_cut, info

    def _show(self, is_cut: bool) -> None:
        """Write what the last reset or step led to into the row. `is_cut` is our time limit."""
        game, record, row = self.game, self.record, self._row
        row[record.status] = 0
        for seat, reward in enumerate(game.rewards):
            if reward:
                self.returns[seat] += reward
                row[record.rewards.start + seat] = reward
        for seat, (terminated, view) in game.ended.items():
            self._end(seat, terminated, view)
        if is_cut:
            for seat in range(len(game.agents)):
                if seat not in game.ended:
                    self._end(seat, False, game.view(seat))
        else:
            for seat in game.acting:
                view = game.view(seat)
                assert view is not None
                record.write(row, seat, view)
                row[record.acting.start + seat] = 1
        for seat, info in game.infos.items():
            if info:
                self._merge_info(self._infos[seat], info)
        if record.extras:
            extras = {key: row[entries] for key, entries in record.extras.items()}
            for seat, moves in enumerate(self._moves):  # before a move, its info is the reset's
                info = (game.infos.get(seat) or {}) if moves else {}
                note_step_infos(extras, seat, self._infos[seat], info)
        if self._options.shows_state and (not game.is_over or row[record.truncated].any()):
            row[record.state] = as_array(game.state()).ravel()

    def _end(self, seat: int, terminated: bool, view: View | None) -> None:
        """After a termination the last view need not be valid. The one before stands for it."""
        record, row = self.record, self._row
        row[(record.terminated if terminated else record.truncated).start + seat] = 1
        if view is None:
            return
        if not terminated:
            record.write(row, seat, view)
            if not row[record.seats[seat].mask].any():  # as for a player who is waiting
                row[record.seats[seat].mask] = 1
            return
        own = row[record.seats[seat].entries]
        before = own.copy()
        try:
            record.write(row, seat, (view[0], None))
            is_valid = math.isfinite(own @ own)
        except UserError:
            is_valid = False
        if not is_valid:
            own[:] = before

    def action_masks(self) -> np.ndarray:
        if self.record.is_turn_based and self.record.has_one_slot:
            return np.greater(self._row[self.record.seats[self.game.acting[0]].mask], 0)
        if len(self.game.acting) == len(self.record.seats) and not self.record.is_turn_based:
            return np.greater(self._row[self._mask_entries], 0)
        mask = np.ones(self.record.mask_size, bool)
        for number in self.game.acting:
            seat = self.record.seats[number]
            mask[seat.mask_columns] = self._row[seat.mask] > 0
        return mask

    def results(self) -> Info:
        """Return, for each seat that has taken part, its return, moves and infos so far."""
        for info in self._infos:
            info.pop(MASK_KEY, None)
        return {
            str(seat): {"return": total, "moves": self._moves[seat], "info": self._infos[seat]}
            for seat, total in enumerate(self.returns)
            if total or self._moves[seat]
        }

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        if not self._options.is_borrowed:
            self.game.close()
