"""Notice, in some microseconds, that Python state which a recording depends on has changed."""

import operator
from collections.abc import Collection

import torch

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
        items = [each for each in entries.values() if each.is_item]
        attributes = [each for each in entries.values() if not each.is_item]
        self._entries = items + attributes
        self._items, self._attributes = (
            ([each.owner for each in kind], [each.key for each in kind])
            for kind in (items, attributes)
        )
        self._values = [each.value for each in self._entries]
        tensors = [x for x in reach.tensors if x.layout == torch.strided and id(x) not in gone]
        measures = reach.measures + [Measure(torch.Tensor.data_ptr, each) for each in tensors]
        self._measures = [each.of for each in measures], [each.owner for each in measures]
        self.recount()

    def recount(self) -> None:
        """Take lengths and the like to be right as they are now."""
        self._measured = list(map(operator.call, *self._measures))

    def hold(self) -> bool:
        try:
            now = [*map(operator.getitem, *self._items), *map(getattr, *self._attributes)]
        except (LookupError, AttributeError):
            return False
        if not all(map(operator.is_, now, self._values)):
            if not all(map(is_same, now, self._values)):
                return False
            self._values = now
        return list(map(operator.call, *self._measures)) == self._measured

    def changed_numbers(self) -> list[Entry]:
        """Return the entries in which one number has taken another's place."""
        return [
            each
            for each in self._entries
            if is_number(each.value) and is_number(each.now()) and each.now() != each.value
        ]


def is_number(value: object) -> bool:
    return type(value) is int or isinstance(value, float)
