"""All that a game shows after a step, as one row of floats; and all its actions, as another.

    0, 1 | acting | terminated | truncated | rewards | state | each seat's view | extras

The flags, the rewards and each key of `step_infos` have an entry for each seat. A view is a mask
and an observation, and stays until the seat has a new one.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from briskrl.envs.games.contract import Game, View
from briskrl.errors import UserError
from briskrl.spaces.actions import ActionLayout
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.parts import name_of
from briskrl.spaces.tree import Path, Space, assemble, choices, comparison_key, leaves, pick
from briskrl.spaces.values import as_array

ZERO, ONE = 0, 1  # the entries of a row that always hold 0 and 1, to build one-hot inputs from
_LARGEST_WHOLE = 2**24  # up to which a float32 holds every integer


class Leaf(NamedTuple):
    path: Path
    space: Space
    entries: slice


class SeatRecord(NamedTuple):
    """Where one seat's observation, mask and action lie in the rows.

    Attributes:
        slot: the part of the joint action that it fills. Agents that take turns can share one.
        action_columns, mask_columns: that part's, in the joint action's row and mask.
    """

    name: str
    observation_space: Space
    actions: ActionLayout
    leaves: list[Leaf]
    mask: slice
    entries: slice  # of the mask and the observation together
    slot: int
    action_columns: np.ndarray
    mask_columns: slice


class GameRecord:
    """Where everything lies in those two rows."""

    def __init__(self, game: Game, state_size: int = 0, step_infos: Sequence[str] = ()) -> None:
        count, self.size = len(game.agents), 2
        self.acting, self.terminated, self.truncated, self.rewards = map(self._take, [count] * 4)
        self.status = slice(self.acting.start, self.rewards.stop)
        self.state = self._take(state_size)
        self.agents, self.is_turn_based = game.agents, game.is_turn_based

        kinds = [comparison_key(space, is_action=True) for space in game.action_spaces]
        owners = [kinds.index(kind) if game.is_turn_based else n for n, kind in enumerate(kinds)]
        firsts = sorted(set(owners))
        slot_of = {owner: slot for slot, owner in enumerate(firsts)}
        slots = [ActionLayout(game.action_spaces[seat]) for seat in firsts]
        self.has_one_slot = len(slots) == 1
        self.action_space: Space = (
            slots[0].space if self.has_one_slot else spaces.Tuple([each.space for each in slots])
        )
        self.mask_size = sum(each.logits for each in slots)
        # In a row, every slot's choices come before any continuous value.
        sizes = [(len(each.categories), each.continuous, each.logits) for each in slots]
        starts = np.cumsum([(0, 0, 0), *sizes], axis=0)
        starts[:, 1] += starts[-1, 0]
        self.seats = [
            self._seat(name, space, slots[slot_of[owner]], slot_of[owner], starts)
            for name, space, owner in zip(game.agents, game.observation_spaces, owners, strict=True)
        ]
        self.without_extras = slice(self.size)
        self.extras = {key: self._take(count) for key in step_infos}

    def _take(self, count: int) -> slice:
        self.size += count
        return slice(self.size - count, self.size)

    def _seat(
        self, name: str, space: Space, actions: ActionLayout, slot: int, starts: np.ndarray
    ) -> SeatRecord:
        mask, found = self._take(actions.logits), []
        for path, leaf in leaves(space):
            counts, lowest = choices(leaf) or (np.zeros(1), 0)
            is_numeric = leaf.shape is not None and np.dtype(leaf.dtype).kind in "biuf"
            if not is_numeric or (np.abs(lowest) + counts).max() > _LARGEST_WHOLE:
                raise UserError(
                    f"{name} observes a {leaf}. In a game, an observation can be made of Box,"
                    " MultiBinary, and Discrete or MultiDiscrete up to 2^24, in any Tuple or Dict."
                )
            size = math.prod(leaf.shape or ())
            is_mask = path == (MASK_KEY,) and size == actions.logits
            found.append(Leaf(path, leaf, mask if is_mask else self._take(size)))
        head, value, logit = starts[slot].tolist()
        columns = np.r_[head : head + len(actions.categories), value : value + actions.continuous]
        logits = slice(logit, logit + actions.logits)
        return SeatRecord(
            name, space, actions, found, mask, slice(mask.start, self.size), slot, columns, logits
        )

    def blank(self) -> np.ndarray:
        """Return a row in which nobody acts, and every view is valid."""
        row = np.zeros(self.size, np.float32)
        row[ONE] = 1
        for seat in self.seats:
            row[seat.mask] = 1
            for leaf in seat.leaves:
                if found := choices(leaf.space):
                    row[leaf.entries] = found[1]
        return row

    def write(self, row: np.ndarray, number: int, view: View) -> None:
        seat, (observation, mask) = self.seats[number], view
        for path, space, entries in seat.leaves:
            if entries is not seat.mask:
                try:
                    row[entries] = _flat(pick(observation, path), entries.stop - entries.start)
                except (KeyError, IndexError, TypeError, ValueError) as error:
                    name = name_of(path)
                    raise UserError(f"{seat.name}'s {name} does not fit {space}: {error}") from None
        if seat.actions.logits:
            row[seat.mask] = 1 if mask is None else self._mask(seat, mask)

    def _mask(self, seat: SeatRecord, mask: Any) -> Any:
        if type(mask) in (tuple, list) and hasattr(mask[0], "__len__"):  # a piece for each head
            mask = np.concatenate([as_array(piece).ravel() for piece in mask])
        try:
            return _flat(mask, seat.actions.logits)
        except ValueError as error:
            problem = f"{seat.name}'s action mask does not fit {seat.actions.space}: {error}"
            raise UserError(problem) from None

    def observation(self, row: np.ndarray, number: int) -> Any:
        """Invert `write`."""
        seat = self.seats[number]
        values = (
            row[entries].astype(space.dtype).reshape(space.shape or ())[()]
            for _, space, entries in seat.leaves
        )
        return assemble(seat.observation_space, values)

    def name_of(self, entry: int) -> str:
        for number, seat in enumerate(self.seats):
            if entry == self.rewards.start + number:
                return f"{seat.name}'s reward"
            for key, entries in self.extras.items():
                if entry == entries.start + number:
                    return f"{seat.name}'s info[{key!r}]"
            if any(leaf.entries.start <= entry < leaf.entries.stop for leaf in seat.leaves):
                return f"an entry of {seat.name}'s observation"
        return "an entry of the state" if entry < self.state.stop else "an action mask"


def _flat(value: Any, size: int) -> Any:
    if type(value) is list and len(value) == size and type(value[0]) in (float, int):
        return value  # as OpenSpiel gives it
    if isinstance(value, dict):
        raise ValueError(f"it is a dict of {', '.join(map(str, value))}. Declare a Dict space.")
    flat = (value if type(value) is np.ndarray else as_array(value)).ravel()
    if len(flat) != size or flat.dtype.kind not in "biuf":
        raise ValueError(f"it has {len(flat)} entries of {flat.dtype}, for {size} numbers.")
    return flat
