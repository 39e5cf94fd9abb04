"""Save what has changed in a simulator, and put it back. Its constants stay out of checkpoints."""

import hashlib
from collections import deque
from contextlib import suppress

import numpy as np
import torch

from briskrl.backends.tape.obstacles import Obstacle
from briskrl.backends.tape.simulator.contents import Contents, Path, Place, put, tensors_at
from briskrl.state import State

_NUMBERS = (bool, int, float, str, type(None))
_GENERATORS = (torch.Generator, np.random.Generator)


class Changes:
    """Compares a simulator with what it held when this was made."""

    def __init__(self, root: object) -> None:
        self._root, self._before = root, Contents(root).leaves
        self._marks = {path: _mark(leaf) for path, leaf in self._before.items()}
        self._repeated: dict[Path, object] = {}

    def _has_changed(self, path: Path, leaf: object) -> bool:
        return self._before.get(path, self) is not leaf or self._marks[path] != _mark(leaf)

    def note_what_a_resume_repeats(self) -> None:
        """Call it after a reset, and after the step that follows. They need not be saved."""
        with suppress(Obstacle):
            self._repeated = _skeleton(Contents(self._root))

    def state_dict(self) -> State | None:
        """Return None if something has changed that cannot be put back, such as a list's length."""
        try:
            now = Contents(self._root)
        except Obstacle:
            return None
        skeleton, known = _skeleton(now), self._repeated
        is_added = (x in known or (skeleton[x] is None and x[:-1] in known) for x in skeleton)
        if not (all(is_added) and all(skeleton.get(x, 0) == known[x] for x in known)):
            return None
        changed = {path: x for path, x in now.leaves.items() if self._has_changed(path, x)}
        numbers = {now.places[path].storage for path in changed.keys() & now.places}
        state: State = {
            "containers": _containers(skeleton),
            "paths": list(map(repr, now.leaves)),
            "storages": {number: now.storages[number] for number in numbers},
            "places": {path: tuple(x) for path, x in now.places.items() if x.storage in numbers},
            "values": {path: leaf for path, leaf in changed.items() if _is_value(leaf)},
            "generators": {
                path: x.get_state() if isinstance(x, torch.Generator) else x.bit_generator.state
                for path, x in now.leaves.items()
                if isinstance(x, _GENERATORS)
            },
        }
        paths = *state["places"], *state["values"], *state["generators"]
        return state if all(type(key) in _NUMBERS for path in paths for key in path) else None

    def load_state_dict(self, state: State) -> bool:
        """Return whether it fits the simulator. If not, nothing changes."""
        now = Contents(self._root)
        places = {path: Place(*each) for path, each in state["places"].items()}
        tensors = tensors_at(places, {n: each.clone() for n, each in state["storages"].items()})
        kept = tensors.keys() & now.places
        if (
            _containers(_skeleton(now)) != state["containers"]
            or not set(map(repr, now.leaves)) <= set(state["paths"])
            or any(now.places[path].shape != places[path].shape for path in kept)
            or any(now.leaves[path].dtype != tensors[path].dtype for path in kept)
            or not state["generators"].keys() <= now.leaves.keys()
        ):
            return False
        for number, saved in state["storages"].items():  # in place, for whoever else holds one
            paths = [path for path, each in places.items() if each.storage == number]
            storage = _storage_of(now, paths, places)
            if storage is not None and storage.shape == saved.shape:
                storage.copy_(saved)
                for path in paths:
                    torch.autograd.graph.increment_version(now.leaves[path])
                    del tensors[path]
        put(self._root, tensors | state["values"])
        for path, saved in state["generators"].items():
            if isinstance(generator := now.leaves[path], torch.Generator):
                generator.set_state(saved)
            else:
                generator.bit_generator.state = saved
        return True


def _storage_of(now: Contents, paths: list[Path], places: dict[Path, Place]) -> torch.Tensor | None:
    """Return the storage that has just these tensors, at these places, if there is one."""
    if paths[0] not in now.places:
        return None
    number = now.places[paths[0]].storage
    sharing = {path: each[1:] for path, each in now.places.items() if each.storage == number}
    return now.storages[number] if sharing == {path: places[path][1:] for path in paths} else None


def _is_value(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biuf"
    return type(leaf) in _NUMBERS


def _skeleton(contents: Contents) -> dict[Path, object]:
    """Describe all that is not saved. What is saved is None."""

    def describe(path: Path, node: object) -> object:
        if path not in contents.leaves:
            length = len(node) if isinstance(node, list | tuple | deque) else None
            return contents.layout[path], length
        if isinstance(node, (torch.Tensor, *_GENERATORS)) or _is_value(node):
            return None
        return sorted(map(repr, node)) if isinstance(node, set) else id(node)

    return {path: describe(path, node) for path, node in contents.nodes.items()}


def _containers(skeleton: dict[Path, object]) -> str:
    """Return a digest of what another process can compare."""
    own = sorted(repr(each) for each in skeleton.items() if isinstance(each[1], tuple | list))
    return hashlib.sha256(repr(own).encode()).hexdigest()


def _mark(leaf: object) -> object:
    """Return what differs after a change in place."""
    if isinstance(leaf, torch.Tensor):
        return leaf._version
    return hash(leaf.tobytes()) if isinstance(leaf, np.ndarray) else None
