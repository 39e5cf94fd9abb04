"""What it means for a part of a run to have state. A checkpoint is the sum of such parts."""

from collections import Counter, OrderedDict, deque
from typing import Any, Protocol

import numpy as np

# Numbers, text, arrays and tensors, in lists, tuples, sets, deques and dicts.
State = dict[str, Any]


class Stateful(Protocol):
    def state_dict(self) -> State:
        """Return all that a resume needs. The caller copies it, so it may share live objects."""

    def load_state_dict(self, state: State, /) -> object: ...


def is_storable(value: object) -> bool:
    """Whether a checkpoint gives it back as it is."""
    if isinstance(value, dict) and type(value) in (dict, OrderedDict, Counter):
        return all(map(is_storable, value.items()))
    if isinstance(value, list | tuple | set | deque) and type(value) in (list, tuple, set, deque):
        return all(map(is_storable, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    is_tensor = type(value).__module__ == "torch" and type(value).__name__ == "Tensor"
    return value is None or type(value) in (bool, int, float, str, bytes) or is_tensor
