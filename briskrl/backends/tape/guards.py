"""Notice, in some microseconds, that Python state which a recording depends on has changed."""

from collections.abc import Collection
from typing import cast

import numpy as np
import torch
from torch import Tensor

from briskrl.backends.tape.native import bridge
from briskrl.backends.tape.native.library import entry_point
from briskrl.backends.tape.reach import ABSENT, Entry, Measure, Reach, is_same

Places = Collection[tuple[int, object]]
Moves = dict[int, torch.UntypedStorage]  # by the address of the storage that each replaces


class Guards:
    """Watches a reach's entries, but for those that the step writes or the tape follows.

    Args:
        replaced: tensors that the step replaces.
    """

    def __init__(self, reach: Reach, ignored: Places, replaced: Collection[object]) -> None:
        gone = set(map(id, replaced))
        entries = {
            each.place: each
            for each in reach.entries
            if each.place not in ignored and each.value is not ABSENT and id(each.owner) not in gone
        }
        # Some values, such as a built-in's docstring, are made anew each time that they are read.
        computed = [
            entries.pop(k) for k, each in list(entries.items()) if each.now() is not each.now()
        ]
        self._entries = sorted(entries.values(), key=lambda each: not _is_setting(each))
        self._settings = sum(map(_is_setting, self._entries))
        self._values = [each.value for each in self._entries]
        self._containers = [each.owner for each in reach.measures if each.of is len]
        tensors = [x for x in reach.tensors if x.layout == torch.strided and id(x) not in gone]
        self._tensors, self._layouts = tensors, list(map(_layout, tensors))
        self._measures = [each for each in reach.measures if each.of is not len]
        self._measures += [Measure(Entry.now, each) for each in computed]
        self.recount()

    def ignore_gradients(self) -> None:
        """For a step that has none. Its tensors' hooks and flags are the slowest to read."""
        self._entries = [each for each in self._entries if not isinstance(each.owner, Tensor)]
        self._values = [each.value for each in self._entries]
        self.recount()

    def recount(self) -> None:
        """Take lengths and the like to be right as they are now."""
        self._measured = [each.of(each.owner) for each in self._measures]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        rows = [
            (
                bridge.ITEM if each.is_item else bridge.ATTRIBUTE,
                id(each.owner),
                id(each.key),
                id(value),
            )
            for each, value in zip(self._entries, self._values, strict=True)
        ]
        rows += [(bridge.LENGTH, id(each), 0, len(each)) for each in self._containers]
        self._table = np.array(rows, np.int64)
        self._count_same = entry_point("check", self._table)

    def hold(self) -> bool:
        while (position := self._count_same(len(self._table))) < len(self._entries):
            now = self._entries[position].now()
            if now is self._values[position] or not is_same(now, self._values[position]):
                return False
            self._values[position], self._table[position, 3] = now, id(now)  # an equal number
        addresses = list(map(Tensor.data_ptr, self._tensors))
        return (
            position == len(self._table) and addresses == self._addresses and self._measures_hold()
        )

    def _measures_hold(self) -> bool:
        return [each.of(each.owner) for each in self._measures] == self._measured

    def _changes(self) -> dict[int, object]:
        """Return what the entries that hold another object now hold, by position."""
        found: dict[int, object] = {}
        count = len(self._entries)
        while (position := self._count_same(count)) < count and position not in found:
            found[position] = self._entries[position].now()
            self._table[position, 3] = id(found[position])
        for n in found:
            self._table[n, 3] = id(self._values[n])
        # The search stops short at an entry that is gone.
        return found | {n: self._entries[n].now() for n in range(position, count)}

    def follow_moves(self) -> Moves | None:
        """If tensors have only been given other memory, watch that, and return it. Else None."""
        changes, values = self._changes(), self._values
        successors = {
            id(values[n]): new
            for n, new in changes.items()
            if _is_constant(values[n]) and _is_constant(new)
        }
        involved = {*changes, *(n for n, old in enumerate(values) if id(old) in successors)}
        for n in involved:
            if not is_same(changes.get(n, values[n]), successors.get(id(values[n]), values[n])):
                return None
        lengths = self._table[len(self._entries) :, 3].tolist()
        if list(map(len, self._containers)) != lengths or not self._measures_hold():
            return None
        tensors = [cast(Tensor, successors.get(id(each), each)) for each in self._tensors]
        layouts = list(map(_layout, tensors))
        links = {(old[0], new[0]) for old, new in zip(self._layouts, layouts, strict=True)}
        shares_as_before = len(links) == len(dict(links)) == len({new for _, new in links})
        if not shares_as_before or [x[1:] for x in layouts] != [x[1:] for x in self._layouts]:
            return None
        moves = {
            old[0]: new.untyped_storage() for old, new in zip(self._layouts, tensors, strict=True)
        }
        for n in np.flatnonzero(np.isin(self._table[: len(values), 1], [*successors])).tolist():
            owner = successors[id(self._entries[n].owner)]
            self._entries[n], self._table[n, 1] = self._entries[n]._replace(owner=owner), id(owner)
        for n, new in changes.items():
            values[n], self._table[n, 3] = new, id(new)
        self._tensors, self._layouts = tensors, layouts
        self._addresses = list(map(Tensor.data_ptr, tensors))
        return moves

    def settings_hold(self) -> bool:
        """Check only numbers, flags and names, which takes a tenth of the time."""
        return self._count_same(self._settings) == self._settings

    def first_change(self) -> Entry | None:
        changed = (n for n, now in self._changes().items() if not is_same(now, self._values[n]))
        return next((self._entries[n] for n in changed), None)

    def undo_changes(self) -> None:
        for entry, value in zip(self._entries, self._values, strict=True):
            if not is_same(entry.now(), value):
                entry.set(value)

    def changed_numbers(self) -> list[Entry]:
        """Return the entries in which one number has taken another's place."""
        return [
            each
            for each in self._entries
            if is_number(each.value) and is_number(each.now()) and each.now() != each.value
        ]


def _layout(tensor: Tensor) -> tuple[int, object]:
    """Return its storage's address, and all else that a recording builds in."""
    storage = tensor.untyped_storage()
    place = storage.nbytes(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return storage.data_ptr(), (*place, tensor.dtype, tensor.device)


def _is_constant(value: object) -> bool:
    return type(value) is Tensor and not value.requires_grad and value.layout == torch.strided


def _is_setting(entry: Entry) -> bool:
    return entry.is_item and isinstance(entry.value, int | float | str) and entry.key != "training"


def is_number(value: object) -> bool:
    return type(value) is int or isinstance(value, float)
