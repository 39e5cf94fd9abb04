"""What it means for a part of a run to have state. A checkpoint is the sum of such parts."""

from typing import Any, Protocol

# Numbers, text, arrays and tensors, in lists, tuples, sets, deques and dicts.
State = dict[str, Any]


class Stateful(Protocol):
    def state_dict(self) -> State:
        """Return all that a resume needs. The caller copies it, so it may share live objects."""

    def load_state_dict(self, state: State, /) -> object: ...
