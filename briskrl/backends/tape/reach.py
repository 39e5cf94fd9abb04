"""Find the Python state that a step can read, and note it before the step does.

It starts from the step's arguments and the globals that its code names, and follows the attributes
that any of its code names. So the cost of watching follows the step, not the size of the program.
"""

import ctypes
import dis
import enum
import functools
import itertools
import logging
import operator
import random
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from briskrl.backends.tape.libraries import Libraries
from briskrl.backends.tape.obstacles import (
    FIXED,
    IMMUTABLE_TYPE,
    PLAIN,
    Obstacle,
    is_library,
    is_written_in_python,
    line_of,
)

ABSENT = object()
_MOST_ENTRIES = 20_000
_LARGEST_ARRAY = 2**20  # bytes
_OF_LIBRARIES = (enum.Enum, logging.Logger)  # the observer sees whether a logger is enabled
_DATA = (*PLAIN, torch.Tensor)
_RANDOM = (random.Random, np.random.Generator, np.random.RandomState)
_BY_COMPUTED_NAME = {"getattr", "vars", "__dict__", "globals", "attrgetter", "asdict"}
_CACHES = {"_flags_cache"}  # OmegaConf fills it as a config is read
_CLASSES = (tuple, frozenset, dict, list, deque, set, types.SimpleNamespace)  # seen whole
# Objects that only lead on to others, and by which attributes.
_LINKS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MappingProxyType: (),
}


class _Unwatchable(Obstacle):
    """Gains the name under which the object was found, if it has one."""

    def __init__(self, deed: str, why: str) -> None:
        super().__init__(f"{deed}, {why}")
        self._deed, self._why = deed, why

    def named(self, name: str, line: str | None = None) -> Obstacle:
        return Obstacle(f"{self._deed}, {name}, {self._why}", line)


class Entry(NamedTuple):
    """One place that holds a value: an item of a container, or an attribute in a slot or a cell."""

    owner: Any
    key: Any
    value: object
    is_item: bool = True

    def now(self) -> object:
        if not self.is_item:
            return getattr(self.owner, self.key, ABSENT)
        if isinstance(self.owner, list | deque):
            return self.owner[self.key] if self.key < len(self.owner) else ABSENT
        return self.owner.get(self.key, ABSENT)

    def set(self, value: object) -> None:
        if self.is_item and value is ABSENT:
            del self.owner[self.key]
        elif value is ABSENT:
            delattr(self.owner, self.key)
        else:
            (operator.setitem if self.is_item else setattr)(self.owner, self.key, value)

    @property
    def place(self) -> tuple[int, object]:
        return id(self.owner), self.key


class Measure(NamedTuple):
    """Something about an object that must stay equal, such as its length."""

    of: Callable[[Any], object]
    owner: Any


@dataclass
class _Namespace:
    """An object's attributes, or a module's globals. Those that code names become entries."""

    owner: object
    contents: Mapping[str, object]
    before: dict[str, object]
    is_inherited: bool  # from a library's class, so that its code may read it too
    is_of_library: bool = False  # so that only the values that the user keeps there count
    followed: set[str] = field(default_factory=set)


class Reach:
    """All the Python state that a step can read, as it was before the step ran.

    Attributes:
        entries: the places that must keep their values.
        measures: what else must stay equal, such as a list's length.
        tensors: those that were found on the way.
    """

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.measures: list[Measure] = []
        self.tensors: list[torch.Tensor] = []
        self._seen: dict[int, object] = {}
        self._namespaces: list[_Namespace] = []
        self._containers: list[tuple[Any, Any]] = []  # each with a copy
        self._names: set[str] = set()
        self._library_names: set[str] = set()
        self._own_names: set[str] = set()  # in code that is neither briskrl's nor a library's
        self._globals: set[tuple[int, object]] = set()
        self._follows_all_data = False
        self._library_scopes: list[Mapping[str, object]] = []

    @property
    def has_users_code(self) -> bool:
        return bool(self._own_names)

    def libraries(self) -> Libraries:
        own = [each.contents for each in self._namespaces if each.is_of_library]
        return Libraries([*own, *self._library_scopes], self._names | self._library_names)

    def enter(self, code: types.CodeType, scope: dict[str, object], is_users: bool) -> None:
        """Take in a function that is about to run for the first time."""
        names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
        is_torch_module = scope.get("__name__") == "torch.nn.modules.module"
        is_built_in = str(scope.get("__name__")).startswith("briskrl.")
        for name in code.co_names:
            if is_users or (is_torch_module and name.startswith("_global_")):
                self._visit_global(scope, name, code)
        if is_users and not _BY_COMPUTED_NAME.isdisjoint(code.co_names):
            self._follows_all_data |= not is_built_in
        if is_users and not is_built_in:
            self._own_names |= names
        if not is_users:
            self._library_scopes.append(scope)
        known = self._names if is_users else self._library_names
        if is_users or not names <= known:
            known |= names
            for namespace in list(self._namespaces):
                if is_users or namespace.is_inherited:
                    self._follow(namespace, names)

    def _visit_global(self, scope: dict[str, object], name: str, code: types.CodeType) -> None:
        value = scope.get(name, ABSENT)
        if value is random or value is np.random or (value is np and _names_np_random(code)):
            raise Obstacle("draws random numbers outside torch")
        if value is not ABSENT and (id(scope), name) not in self._globals:
            self._globals.add((id(scope), name))
            self._add(Entry(scope, name, value))
        elif value is ABSENT and name in sys.modules and not is_library(name):
            self.visit(sys.modules[name])  # it may be imported within the function

    def _follow(self, namespace: _Namespace, names: set[str]) -> None:
        found = namespace.before.keys() & names
        if namespace.is_of_library:
            found &= self._own_names
            found -= {key for key in found if not isinstance(namespace.before[key], _DATA)}
        elif self._follows_all_data:
            found |= {key for key, value in namespace.before.items() if isinstance(value, _DATA)}
        found -= namespace.followed | _CACHES
        namespace.followed |= found
        for name in sorted(found):
            is_item = type(namespace.contents) is dict
            owner = namespace.contents if is_item else namespace.owner
            value = namespace.before[name]
            if is_item or _is_data(value):
                self._add(Entry(owner, name, value, is_item))
            else:  # reading it from the class would bind it
                self._add(Entry(namespace.contents, name, value))

    def _add(self, entry: Entry) -> None:
        self.entries.append(entry)
        if len(self.entries) > _MOST_ENTRIES:
            raise Obstacle(f"can read over {_MOST_ENTRIES:,} Python objects, too many to watch")
        try:
            self.visit(entry.value)
        except _Unwatchable as found:
            if isinstance(entry.key, str) and entry.is_item:
                raise found.named(entry.key) from None
            raise

    def visit(self, value: object) -> None:
        if isinstance(value, FIXED) or value is ABSENT or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, _OF_LIBRARIES):
            self._watch(value, vars(value), is_of_library=True)
        elif isinstance(value, (*_RANDOM, Iterator)):
            raise _Unwatchable(f"uses a {type(value).__name__}", "which changes at each call")
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks", "requires_grad"):
                self._add(Entry(value, name, getattr(value, name), is_item=False))
            self._watch(value, vars(value))
        elif isinstance(value, np.ndarray):
            if value.nbytes > _LARGEST_ARRAY or value.dtype == object:
                raise Obstacle("reads a NumPy array that is too large to watch. A tensor would do")
            self.measures.append(Measure(np.ndarray.tobytes, value))
            self._containers.append((value, value.copy()))
        elif type(value) in _LINKS:
            for name in _LINKS[type(value)]:
                self.visit(getattr(value, name))
            if isinstance(value, Mapping):
                self._visit_items(value)
        elif isinstance(value, weakref.ref):
            self.visit(value())
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.ModuleType):
            self._watch(value, vars(value), is_library(value.__name__))
        elif isinstance(value, type):
            if not value.__flags__ & IMMUTABLE_TYPE:
                self._watch(value, vars(value), is_library(value.__module__))
            for base in value.__mro__:
                self.visit(base)
        else:
            self._visit_instance(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        self.visit(vars(function).get("__wrapped__"))
        if is_library(function.__globals__.get("__name__", "")):
            self._watch(function, vars(function), is_of_library=True)
            return
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                self._add(Entry(cell, "cell_contents", cell.cell_contents, is_item=False))
            except ValueError:  # it is empty
                continue
            except _Unwatchable as found:
                raise found.named(name, line_of(code, code.co_firstlineno)) from None
        self.visit(function.__defaults__)
        self.visit(function.__kwdefaults__)
        is_own = not str(function.__module__).startswith("briskrl.")
        if is_own:
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self.entries.append(Entry(function, name, getattr(function, name), is_item=False))
        if is_own or vars(function):
            self._watch(function, vars(function))

    def _visit_instance(self, value: Any) -> None:
        kind = type(value)
        self.visit(kind)
        if not (is_library(kind.__module__) or kind.__module__.startswith("briskrl.")):
            self.entries.append(Entry(value, "__class__", value.__class__, is_item=False))
        if isinstance(value, tuple | frozenset):
            for item in value:
                self.visit(item)
        elif isinstance(value, set):
            self.measures.append(Measure(frozenset, value))
            self._containers.append((value, set(value)))
        elif isinstance(value, dict | list | deque):
            self._visit_items(value)
        elif _is_opaque(value):
            raise _Unwatchable(f"reads a {kind.__name__}", "whose changes cannot be seen")
        if kind.__module__ != "builtins" and kind is not OrderedDict:
            for base in kind.__mro__:
                for name, member in vars(base).items():
                    if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(base):
                        self._add(Entry(value, name, getattr(value, name, ABSENT), is_item=False))
            if hasattr(value, "__dict__"):
                self._watch(value, vars(value))

    def _visit_items(self, container: Any) -> None:
        is_mapping = isinstance(container, Mapping)
        copy: Any = dict(container) if is_mapping else list(container)
        self.measures.append(Measure(len, container))
        self._containers.append((container, copy))
        for key, item in copy.items() if is_mapping else enumerate(copy):
            self._add(Entry(container, key, item))

    def _watch(
        self, owner: object, contents: Mapping[str, object], is_of_library: bool = False
    ) -> None:
        homes = {base.__module__ for base in type(owner).__mro__} - {"builtins", "abc", "typing"}
        is_inherited = any(map(is_library, homes))
        namespace = _Namespace(owner, contents, dict(contents), is_inherited, is_of_library)
        self._namespaces.append(namespace)
        if not is_of_library and not isinstance(owner, torch.Tensor):
            self.measures.append(Measure(len, contents))  # a new name may hide another
        names = self._names | self._library_names if is_inherited else self._names
        if isinstance(owner, type):  # what Python calls by itself
            names = names | {"forward", "__call__", "__getitem__", "__getattr__"}
        self._follow(namespace, names)

    def changes(self) -> list[Entry]:
        """Return the entries that now hold something else, be they named or not."""
        entries = list(self.entries)
        for each in self._namespaces:
            is_item = type(each.contents) is dict
            owner = each.contents if is_item else each.owner
            names = each.contents.keys() | each.before.keys()
            if each.is_of_library:
                names = {
                    x for x in names & self._own_names if isinstance(each.contents.get(x), _DATA)
                }
            for name in names:
                if (
                    each.contents.get(name) is not each.before.get(name)
                    and name[:2] != "__"
                    and name not in _CACHES
                ):
                    entries.append(Entry(owner, name, each.before.get(name, ABSENT), is_item))
        for container, copy in self._containers:
            if isinstance(container, dict):
                entries += [Entry(container, key, ABSENT) for key in container.keys() - copy.keys()]
        differing = (each for each in entries if not is_same(each.now(), each.value))
        return list({each.place: each for each in differing}.values())

    def restore_containers(self) -> bool:
        """Put back the lists, sets and arrays. Return whether any had changed."""
        has_changed = False
        for container, copy in self._containers:
            if isinstance(container, np.ndarray) and container.tobytes() != copy.tobytes():
                container[...], has_changed = copy, True
            elif isinstance(container, set) and container != copy:
                container.intersection_update(copy)
                container.update(copy)
                has_changed = True
            elif isinstance(container, list | deque) and list(map(id, container)) != list(
                map(id, copy)
            ):
                container.clear()
                container.extend(copy)
                has_changed = True
        return has_changed


def is_same(now: object, before: object) -> bool:
    return now is before or (type(now) is type(before) and isinstance(now, PLAIN) and now == before)


def _names_np_random(code: types.CodeType) -> bool:
    """Whether it has an attribute `random`, other than torch's."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(each.argval == "random" and before.argval != "torch" for before, each in pairs)


def _is_data(value: object) -> bool:
    """Whether reading it from its class gives the thing itself."""
    return not hasattr(type(value), "__get__")


def _is_opaque(value: object) -> bool:
    """Whether an object keeps state in C, or runs native code. Torch's own do not count."""
    kind = type(value)
    if kind.__module__.startswith("torch"):
        return False
    if isinstance(value, ctypes._CFuncPtr | ctypes.CDLL):  # type: ignore[attr-defined]
        return True
    if callable(value) and not is_written_in_python(kind):  # no observer sees it being called
        return not is_library(kind.__module__)
    if callable(value) or hasattr(kind, "__get__"):
        return False
    bases = (base for base in kind.__mro__[:-1] if base not in _CLASSES)
    return not all(map(is_written_in_python, bases))
