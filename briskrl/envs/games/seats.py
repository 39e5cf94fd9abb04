"""The seats that one policy plays, and how its inputs are read from games' records."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from briskrl.envs.games.record import ONE, ZERO, GameRecord
from briskrl.errors import UserError
from briskrl.spaces.layout import Encoding, Layout
from briskrl.spaces.observations import UNSUPPORTED, match_keys
from briskrl.spaces.parts import Fields, Part
from briskrl.spaces.tree import Path, Space, dotted, leaves

SEAT, STATE, OBSERVATION = "seat", "global_state", "observation"  # keys that a policy's input gets


def seat_codes(places: np.ndarray, count: int, width: int) -> np.ndarray:
    """Return a row for each of these places: one-hot, or if `width` is less, a binary number."""
    if width == count:
        return np.asarray(places[..., None] == np.arange(count))
    return np.asarray((places[..., None] >> np.arange(width)) % 2 == 1)


def seat_layout(
    record: GameRecord, members: Sequence[int], encoding: Encoding, offers_masks: bool
) -> Layout:
    """To an agent's observation, add its seat, and any state for the critic."""
    first = record.seats[members[0]]
    space, added = first.observation_space, dict[str, Space]()
    hidden = list(encoding.critic_only_keys)
    if len(members) > 1:
        count, most = len(members), encoding.multi_agent_one_hot_seats
        added[SEAT] = spaces.MultiBinary(
            (count - 1).bit_length() if most and count > most else count
        )
    if size := record.state.stop - record.state.start:
        added[STATE] = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        hidden.append(STATE)
    if added:
        own = space.spaces if isinstance(space, spaces.Dict) else {OBSERVATION: space}
        for key in own.keys() & added.keys():
            raise UserError(f"The observation has a key {key!r}, which briskrl adds. Rename it.")
        space = spaces.Dict([*own.items(), *added.items()])
    ignored = encoding.ignore_keys
    if ignored != UNSUPPORTED:  # another policy's agents may be the ones that have it
        every = {path for seat in record.seats for path, _ in leaves(seat.observation_space)}
        named = match_keys(ignored, list(every), "ignore_keys")
        ignored = [dotted(path) for path, _ in leaves(first.observation_space) if path in named]
    encoding = replace(encoding, critic_only_keys=hidden, ignore_keys=ignored)
    return Layout(space, first.actions.space, encoding, offers_masks)


class Seats:
    """The seats of one policy, `members`. A "place" is an index into that list.

    Args:
        layout: `seat_layout`'s, perhaps for another run of the same game.

    Attributes:
        added: the keys that are not the agent's own.
        is_nested: whether the agent's own observation is under the key "observation".
        action_columns: (places, width), in the joint action's row.
    """

    def __init__(self, record: GameRecord, members: Sequence[int], layout: Layout) -> None:
        self.record, self.members, self.layout = record, np.array(members), layout
        self.agents = [record.agents[seat] for seat in members]
        own = record.seats[members[0]].observation_space
        self.added = _keys(layout.observation_space) - _keys(own)
        self.is_nested = OBSERVATION in self.added and not isinstance(own, spaces.Dict)
        self.action_columns = np.stack([record.seats[seat].action_columns for seat in members])
        parts = layout.observations.parts
        by_part = [(part, self._entries(part)) for part in parts]
        self._discrete = [each for each in by_part if each[0].field == "index"]
        self._dense = {
            name: np.hstack([entries for part, entries in by_part if part.field == name])
            for name in dict.fromkeys(part.field for part in parts if part.field != "index")
        }
        if layout.masked:
            self._dense["mask"] = np.stack([np.r_[record.seats[seat].mask] for seat in members])

    def _entries(self, part: Part) -> np.ndarray:
        """Return (places, size): the entries of a record that hold this part for each place."""
        count, state = len(self.members), np.r_[self.record.state]
        if part.path == (SEAT,) and SEAT in self.added:
            (width,) = part.space.shape or ()
            return np.where(seat_codes(np.arange(count), count, width), ONE, ZERO)
        if part.path == (STATE,) and STATE in self.added:
            if part.space.shape != state.shape:  # a saved policy's critic, which is not asked
                return np.full((count, *(part.space.shape or ())), ZERO)
            return np.tile(state, (count, 1))
        path: Path = part.path[1:] if self.is_nested else part.path
        by_seat = (self.record.seats[seat].leaves for seat in self.members)
        return np.stack([np.r_[x.entries] for found in by_seat for x in found if x.path == path])

    def read(self, rows: np.ndarray) -> Fields:
        """Return the fields of every place in each of these records, a game's places together."""
        return self._fields(rows, None)

    def read_some(self, rows: np.ndarray, games: np.ndarray, places: np.ndarray) -> Fields:
        return self._fields(rows, (games * rows.shape[1], places))

    def _fields(self, rows: np.ndarray, chosen: tuple[np.ndarray, np.ndarray] | None) -> Fields:
        def gather(entries: np.ndarray) -> np.ndarray:
            if chosen is None:
                return rows.take(entries, axis=1).reshape(-1, entries.shape[1])
            return rows.take(entries[chosen[1]] + chosen[0][:, None])

        observations, fields = self.layout.observations, {}
        for name, entries in self._dense.items():
            shape, dtype = observations.fields[name]
            fields[name] = gather(entries).astype(dtype, copy=False).reshape(-1, *shape)
        if self._discrete:
            pieces = [
                observations.digits[part.path](gather(entries).astype(np.int64), part)
                for part, entries in self._discrete
            ]
            fields["index"] = np.hstack(pieces).astype(np.int32)
        return fields


def _keys(space: Space) -> set[str]:
    return set(space.spaces) if isinstance(space, spaces.Dict) else set()
