"""Notice, in some microseconds, that Python state which a recording depends on has changed."""

import operator
from collections.abc import Collection

import numpy as np
import torch

from briskrl.backends.tape.native import bridge
from briskrl.backends.tape.native.library import entry_point
from briskrl.backends.tape.reach import ABSENT, Entry, Measure, Reach, is_same

Places = Collection[tuple[int, object]]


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
        self._entries = sorted(entries.values(), key=lambda each: not _is_setting(each))
        self._settings = sum(map(_is_setting, self._entries))
        self._values = [each.value for each in self._entries]
        self._containers = [each.owner for each in reach.measures if each.of is len]
        tensors = [x for x in reach.tensors if x.layout == torch.strided and id(x) not in gone]
        measures = [each for each in reach.measures if each.of is not len]
        measures += [Measure(torch.Tensor.data_ptr, each) for each in tensors]
        self._measures = [each.of for each in measures], [each.owner for each in measures]
        self.recount()

    def recount(self) -> None:
        """Take lengths and the like to be right as they are now."""
        self._measured = list(map(operator.call, *self._measures))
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
        return (
            position == len(self._table)
            and list(map(operator.call, *self._measures)) == self._measured
        )

    def settings_hold(self) -> bool:
        """Check only numbers, flags and names, which takes a tenth of the time."""
        return self._count_same(self._settings) == self._settings

    def changed_numbers(self) -> list[Entry]:
        """Return the entries in which one number has taken another's place."""
        return [
            each
            for each in self._entries
            if is_number(each.value) and is_number(each.now()) and each.now() != each.value
        ]


def _is_setting(entry: Entry) -> bool:
    return entry.is_item and isinstance(entry.value, int | float | str) and entry.key != "training"


def is_number(value: object) -> bool:
    return type(value) is int or isinstance(value, float)
