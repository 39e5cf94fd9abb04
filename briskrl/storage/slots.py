"""Find where the parts of a run keep values: in attributes, containers, closures and globals."""

import enum
import logging
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from briskrl.credentials import Secret
from briskrl.definitions import functions_of, is_built_in, is_library, names_in, package_of
from briskrl.storage.values import GENERATORS

Path = tuple[Any, ...]  # the part's name, and then the attributes or keys that lead to a value
SCALARS = (bool, int, float, str, bytes, np.generic, type(None))
_SETTINGS = (slice, range, PurePath, Space, torch.device, torch.dtype, np.dtype)
_TOOLS = (ModuleType, logging.Logger)
_OF_A_RESOURCE = ("close", "flush", "finish", "acquire", "writerow")  # a file, a client or a lock
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_DEEPEST, _MOST_ITEMS = 12, 1000  # of a container that holds more than plain data


class Slot(NamedTuple):
    """A place that holds a value.

    Attributes:
        kind: "data", "enum", "generator", "state" (it has a `state_dict`), "holder" (of further
            slots) or "opaque".
        is_shared: a method reaches it as a global, a closure's variable or a class attribute.
    """

    path: Path
    value: Any
    kind: str
    put: Callable[[object], object]
    is_shared: bool


class _Child(NamedTuple):
    key: object
    value: object
    put: Callable[[object], object]
    is_shared: bool = False


def has_own_state(value: object) -> bool:
    """Whether the user has said what its state is."""
    method = getattr(type(value), "state_dict", None)
    return method is not None and not is_library(method)


def setter_of(holder: object, key: Any) -> Callable[[object], object]:
    if isinstance(holder, list | dict):
        return partial(holder.__setitem__, key)
    if isinstance(holder, FunctionType):
        cells = dict(zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True))
        if key in cells:
            return partial(setattr, cells[key], "cell_contents")
        return partial(holder.__globals__.__setitem__, key)
    if isinstance(holder, type):
        return partial(setattr, holder, key)
    if not hasattr(holder, "__dict__") or key in _facts_of(type(holder))[0]:  # type: ignore[arg-type]
        return partial(object.__setattr__, holder, key)
    return partial(vars(holder).__setitem__, key)


class SlotFinder:
    """Walks over the parts, as they are at the moment.

    Args:
        parts: by name. Whatever a part's `state_dict` holds is saved elsewhere.
        elsewhere: the ids of further objects that are saved elsewhere.
        by_key: the paths of dicts whose entries are slots, though they hold only plain data.
        whole: the parts of which all attributes count, also where they are briskrl's.
    """

    def __init__(
        self,
        parts: Mapping[str, object],
        elsewhere: Collection[int],
        by_key: Callable[[Path, dict[Any, Any]], bool],
        whole: Collection[str],
    ) -> None:
        self._parts, self._by_key, self._whole = parts, by_key, whole
        self._elsewhere = {*elsewhere, *map(id, parts.values())}
        for part in parts.values():
            if isinstance(part, nn.Module):
                self._elsewhere |= {
                    *map(id, (*part.modules(), *part.parameters(), *part.buffers()))
                }
        self._entered: set[tuple[int, bool]] = set()  # what one part shares, another may own

    def __iter__(self) -> Iterator[Slot]:
        for name, part in self._parts.items():
            if name in self._whole or not has_own_state(part):
                yield Slot((name,), part, "holder", lambda _: None, is_shared=False)
                yield from self._within((name,), part, is_shared=False)

    def _within(self, path: Path, holder: object, is_shared: bool) -> Iterator[Slot]:
        if self._entered & {(id(holder), False), (id(holder), is_shared)} or len(path) > _DEEPEST:
            return
        self._entered.add((id(holder), is_shared))
        for key, value, put, is_outside in self._children(path, holder):
            place, shared = (*path, key), is_shared or is_outside
            is_layer = isinstance(holder, nn.Module) and key in holder._modules
            try:
                kind = "holder" if is_layer else self._kind(place, value, shared)
            except Exception:  # looking at a user's object may raise anything
                kind = "opaque"
            if kind:
                yield Slot(place, value, kind, put, shared)
                if kind == "holder" or (isinstance(value, nn.Module) and not has_own_state(value)):
                    yield from self._within(place, value, shared)

    def _kind(self, path: Path, value: object, is_shared: bool) -> str | None:
        """Return None for what is no state of this part."""
        if isinstance(value, enum.Enum):
            return "enum"
        if isinstance(value, SCALARS):
            return "data" if self._is_data(value) else "opaque"
        if id(value) in self._elsewhere or isinstance(value, _SETTINGS + _TOOLS):
            return None
        if isinstance(value, type):
            return None if is_shared or is_library(value) else "holder"
        if isinstance(value, GENERATORS):
            return "generator"
        if self._is_data(value) and not (type(value) is dict and self._by_key(path, value)):
            return "data"
        if isinstance(value, list | tuple | dict):
            keys = value if isinstance(value, dict) else ()
            is_plain = all(isinstance(key, str | int) for key in keys)
            return "holder" if is_plain and len(value) <= _MOST_ITEMS else "opaque"
        if isinstance(value, FunctionType | MethodType | partial):
            return None if is_library(getattr(value, "func", value)) else "holder"
        kind = type(value)
        if is_built_in(kind) and not isinstance(value, nn.Module):
            return None
        if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
            return "state"
        if not is_library(kind):
            return (
                "holder" if hasattr(value, "__dict__") or hasattr(kind, "__slots__") else "opaque"
            )
        if callable(value) or any(hasattr(kind, name) for name in _OF_A_RESOURCE):
            return None
        attributes = getattr(value, "__dict__", None)  # as of a running mean, or a namespace
        return "holder" if attributes and self._is_data(attributes) else "opaque"

    def _is_data(self, value: object, depth: int = 0) -> bool:
        """Whether a checkpoint gives it back as it is."""
        if isinstance(value, np.ndarray):
            return value.dtype.kind in "biufc"
        if isinstance(value, Tensor):
            is_dense = value.layout is torch.strided and not value.is_meta
            return is_dense and id(value) not in self._elsewhere
        if isinstance(value, np.generic):
            return value.dtype.kind in "biufc"
        if isinstance(value, SCALARS) or depth > _DEEPEST:
            return type(value) in SCALARS or isinstance(value, Secret)
        if type(value).__module__ not in ("builtins", "collections", "torch"):
            return False
        if isinstance(value, dict):
            return all(self._is_data(item, depth + 1) for item in value.items())
        is_sequence = isinstance(value, list | tuple | set | deque)
        return is_sequence and all(self._is_data(item, depth + 1) for item in value)  # type: ignore[attr-defined]

    def _children(self, path: Path, holder: Any) -> Iterator[_Child]:
        if isinstance(holder, list | tuple | dict):
            for key, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
                yield _Child(key, item, setter_of(holder, key))
        elif isinstance(holder, MethodType | partial):
            for name in ("__self__", "__func__", "func", "args", "keywords"):
                if hasattr(holder, name):
                    yield _Child(name, getattr(holder, name), lambda _: None)
        elif isinstance(holder, FunctionType):
            yield from _variables_of(holder)
        elif isinstance(holder, type):
            yield from _members_of(holder, is_shared=len(path) == 1)
        else:
            for name, value in _attributes_of(holder, path[0] in self._whole).items():
                yield _Child(name, value, setter_of(holder, name))
            yield from _members_of(type(holder), is_shared=True)


def _variables_of(function: FunctionType) -> Iterator[_Child]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            yield _Child(name, cell.cell_contents, setter_of(function, name))
    for name in sorted(names_in(code) & function.__globals__.keys()):
        yield _Child(name, function.__globals__[name], setter_of(function, name))
    for number, value in enumerate(function.__defaults__ or ()):
        yield _Child(f"default {number}", value, lambda _: None)
    yield _Child("__dict__", vars(function), lambda _: None)


def _members_of(kind: type, is_shared: bool) -> Iterator[_Child]:
    for base in kind.__mro__:
        if not is_library(base):
            for function in functions_of(base):
                yield _Child(
                    f"{base.__name__}.{function.__name__}()", function, lambda _: None, True
                )
            for name, value in vars(base).items():
                if not (name.startswith(("__", "_abc")) or hasattr(value, "__get__")):
                    yield _Child(f"{base.__name__}.{name}", value, setter_of(base, name), is_shared)


def _attributes_of(holder: object, is_whole: bool) -> dict[str, object]:
    """Of what torch's or briskrl's constructor sets, only public numbers count, as `dropout.p`."""
    slots, constructors, named = _facts_of(type(holder))  # type: ignore[arg-type]
    found = {name: getattr(holder, name) for name in slots if hasattr(holder, name)}
    found |= getattr(holder, "__dict__", {})
    layers: dict[str, Any] = {}
    if isinstance(holder, nn.Module):
        found = {name: value for name, value in found.items() if name not in _OF_EVERY_MODULE}
        layers = {name: each for name, each in holder._modules.items() if each is not None}
    if "torch" in constructors or ("briskrl" in constructors and not is_whole):
        found = {
            name: value
            for name, value in found.items()
            if name in named or (isinstance(value, int | float) and not name.startswith("_"))
        }
    return found | layers


@lru_cache(256)
def _facts_of(kind: type) -> tuple[list[str], set[str], set[str]]:
    """Return its `__slots__`, the packages of its constructors, and what the user's code names."""
    bases = kind.__mro__
    slots = [name for base in bases for name in getattr(base, "__slots__", ())]
    constructors = {package_of(x) for x in bases if "__init__" in vars(x) and x is not nn.Module}
    own = (each for base in bases if not is_library(base) for each in functions_of(base))
    return slots, constructors, set().union(*(names_in(each.__code__) for each in own))
