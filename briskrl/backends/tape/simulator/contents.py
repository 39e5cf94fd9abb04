"""List, copy and edit the objects inside a simulator. This loads no LLVM."""

import copy
import enum
import functools
import logging
import types
from collections import deque
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import omegaconf
import torch
from torch import Tensor

from briskrl.backends.tape.obstacles import FIXED, Obstacle, is_library, is_written_in_python

Path = tuple[Hashable, ...]  # the keys, positions and attributes that lead to an object
_MOST_OBJECTS = 5000
# Objects that are not looked into. If a step reads one, the guards watch it.
_LEAVES = (
    *FIXED,
    *(Tensor, torch.Generator, np.ndarray, np.random.Generator, set, frozenset, enum.Enum),
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, functools.partial),
    *(gymnasium.Space, gymnasium.envs.registration.EnvSpec, omegaconf.Container, logging.Logger),
)


class Place(NamedTuple):
    """Where a tensor lies in a storage."""

    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Contents:
    """All that a simulator holds at one moment.

    Attributes:
        nodes: every object, and `leaves` those that hold no others.
        places: of the tensors.
        storages: each as one flat tensor.
        layout: equal for two simulators that differ only in their values.
    """

    def __init__(self, root: object) -> None:
        self.nodes: dict[Path, Any] = {}
        self.leaves: dict[Path, Any] = {}
        self.places: dict[Path, Place] = {}
        self.storages: list[Tensor] = []
        self.layout: dict[Path, Hashable] = {}
        self._numbers: dict[int, int] = {}
        self._first_paths: dict[int, Path] = {}
        try:
            self._visit(root, ())
        except Exception as error:  # looking at a user's object may raise anything
            raise Obstacle(f"raised {error!r} as it was looked into", "it") from None

    def _visit(self, node: Any, path: Path) -> None:
        self.nodes[path] = node
        if len(self.nodes) > _MOST_OBJECTS:
            raise Obstacle(f"holds over {_MOST_OBJECTS:,} Python objects", "it")
        children = _children(node, path)
        if children is None:
            self.leaves[path], self.layout[path] = node, self._layout_of(node, path)
            return
        first = path if isinstance(node, tuple) else self._first_paths.setdefault(id(node), path)
        self.layout[path] = type(node).__name__, first
        if first == path:
            for key, child in children.items():
                self._visit(child, (*path, key))

    def _layout_of(self, leaf: Any, path: Path) -> Hashable:
        if issubclass(type(leaf), torch.Generator):
            return id(leaf)
        if not issubclass(type(leaf), Tensor):
            return None
        if not leaf.is_cpu or leaf.layout != torch.strided or leaf.is_shared():
            raise Obstacle(f"holds a tensor that is not in its own memory, {name_of(path)}", "it")
        if leaf.is_inference():
            raise Obstacle(f"makes {name_of(path)} in inference mode. torch.no_grad would do", "it")
        storage = leaf.untyped_storage()
        number = self._numbers.setdefault(storage._cdata, len(self.storages))
        if number == len(self.storages):
            self.storages.append(leaf.new_empty(0).set_(storage))
        if leaf.dtype != self.storages[number].dtype:
            raise Obstacle(f"reads a tensor's bytes as another type, {name_of(path)}", "it")
        self.places[path] = Place(number, tuple(leaf.shape), leaf.stride(), leaf.storage_offset())
        return self.places[path], leaf.dtype, storage.nbytes()

    def first_difference(self, other: "Contents") -> Path | None:
        """Return where the two layouts differ, if they do."""
        paths = (*self.layout, *other.layout)
        return next((x for x in paths if self.layout.get(x, 0) != other.layout.get(x, 0)), None)

    def tensors_in(self, storages: Mapping[int, Tensor]) -> dict[Path, Tensor]:
        """Return tensors that lie in these storages as its own do in those of the same numbers."""
        return tensors_at(self.places, storages)


def tensors_at(places: Mapping[Path, Place], storages: Mapping[int, Tensor]) -> dict[Path, Tensor]:
    return {
        path: storages[number].as_strided(shape, strides, offset)
        for path, (number, shape, strides, offset) in places.items()
        if number in storages
    }


def name_of(path: Path) -> str:
    """Leave out positions, and the way through wrappers."""
    own = [key for key in path if isinstance(key, str) and key not in ("env", "unwrapped")]
    return ".".join(own) or "env"


@functools.cache
def _is_leaf(kind: type) -> bool:
    return issubclass(kind, _LEAVES) or kind.__module__ == "briskrl.backends.tape.numbers"


@functools.cache
def _is_plain_object(kind: type) -> bool:
    """Whether its `vars` are all of its state. The standard library's hold sockets and the like."""
    bases = [base for base in kind.__mro__[:-1] if base is not types.SimpleNamespace]
    return all(
        is_written_in_python(base)
        and not vars(base).get("__slots__")
        and (not is_library(base.__module__) or base.__module__.startswith(_NO_RESOURCES))
        for base in bases
    )


_NO_RESOURCES = ("torch.nn", "torch.distributions", "abc", "typing", "collections.abc", "argparse")


def _children(node: Any, path: Path) -> Mapping[Any, Any] | None:
    kind: Any = type(node)
    if _is_leaf(kind):
        return None
    if issubclass(kind, dict):
        return dict(node)
    if issubclass(kind, list | tuple | deque):
        return dict(enumerate(node))
    if kind is types.MethodType:
        return {"__self__": node.__self__}
    if not _is_plain_object(kind):
        raise Obstacle(f"holds a {kind.__name__}, {name_of(path)}, which cannot be copied", "it")
    return getattr(node, "__dict__", {})


@functools.cache
def _without_finalizer(kind: type) -> type:
    """A copy must not close what it shares with its original."""
    if getattr(kind, "__del__", _do_nothing) is _do_nothing:
        return kind
    return type(kind.__name__, (kind,), {"__del__": _do_nothing, "__module__": kind.__module__})


def _do_nothing(_: object) -> None:
    pass


def _shallow_copy(node: Any) -> Any:
    if isinstance(node, dict | list | deque):
        return copy.copy(node)
    twin: object = object.__new__(_without_finalizer(type(node)))  # type: ignore[arg-type]
    getattr(twin, "__dict__", {}).update(getattr(node, "__dict__", {}))
    return twin


def _with_child(node: Any, key: Any, child: object) -> Any:
    """Set it in place, unless the node cannot change."""
    if isinstance(node, tuple):
        items = [child if position == key else each for position, each in enumerate(node)]
        return node._make(items) if hasattr(node, "_make") else type(node)(items)
    if isinstance(node, types.MethodType):
        return types.MethodType(node.__func__, child)
    (node if isinstance(node, dict | list | deque) else vars(node))[key] = child
    return node


def copied(root: Any, leaves: Mapping[Path, object]) -> Any:
    """Return a copy that shares the leaves, but for these. It runs no code of the user's."""
    twins: dict[int, object] = {}

    def visit(node: Any, path: Path) -> object:
        if (children := _children(node, path)) is None:
            return leaves.get(path, node)
        if id(node) in twins:
            return twins[id(node)]
        twin = node
        if not isinstance(node, tuple | types.MethodType):
            twin = twins[id(node)] = _shallow_copy(node)
        for key, child in children.items():
            twin = _with_child(twin, key, visit(child, (*path, key)))
        return twin

    return visit(root, ())


def put(root: Any, leaves: Mapping[Path, object], renewed: Collection[Path] = ()) -> None:
    """Set these leaves. The objects at the `renewed` paths are first replaced by copies."""
    waiting = set(renewed)

    def visit(node: Any, path: Path, depth: int) -> object:
        if path[:depth] in waiting and not isinstance(node, tuple):
            waiting.remove(path[:depth])
            node = _shallow_copy(node)
        key, is_last = path[depth], depth == len(path) - 1
        child = leaves[path] if is_last else visit(_child(node, key), path, depth + 1)
        return _with_child(node, key, child)

    for path in leaves:
        visit(root, path, 0)


def _child(node: Any, key: Any) -> object:
    return (_children(node, ()) or {})[key]
