"""Notice that a function of torch's or NumPy's has been patched.

A step with none of the user's code can read only what the guards watch, and the libraries. So while
those are as they were, it need not be run again to be checked.
"""

import types
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from briskrl.backends.tape.native import bridge
from briskrl.backends.tape.native.library import entry_point
from briskrl.backends.tape.obstacles import is_library

Namespace = Mapping[str, object]


class Libraries:
    """What the libraries' modules and classes hold under the names that a step's code uses."""

    def __init__(self, namespaces: Iterable[Namespace], names: set[str]) -> None:
        self._watched: list[tuple[Namespace, list[str]]] = []
        waiting, seen = [*namespaces, vars(torch.Tensor)], set[int]()
        every_name = names | {name for name in vars(torch.Tensor) if name.startswith("__")}
        every_name |= {"forward", "__call__", "__getattr__"}
        for each in waiting:
            if id(each) not in seen:
                seen.add(id(each))
                self._watched.append((each, used := list(every_name & each.keys())))
                modules = (x for x in map(each.get, used) if isinstance(x, types.ModuleType))
                waiting += [vars(x) for x in modules if is_library(x.__name__)]
        self._namespaces = [each for each, _ in self._watched]
        self.accept()

    def accept(self) -> None:
        """Take them to be right as they are now."""
        found = [(each, name) for each, names in self._watched for name in names if name in each]
        self._sizes = list(map(len, self._namespaces))
        self._values = [each[name] for each, name in found]  # which keeps them alive
        rows = [(bridge.ITEM, id(each), id(name), id(each[name])) for each, name in found]
        self._table = np.array(rows, np.int64)
        self._count_same = entry_point("check", self._table)

    def are_unchanged(self) -> bool:
        count = len(self._table)
        return self._count_same(count) == count and self._sizes == list(map(len, self._namespaces))
