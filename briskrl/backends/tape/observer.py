"""Watch the Python code of a step as it runs, and stop it before it does what a tape cannot."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch

from briskrl.backends.tape.obstacles import Obstacle, is_library, module_of
from briskrl.backends.tape.reach import Measure, Reach

# Modules whose functions depend only on their arguments, and leave nothing behind.
_PURE = {"torch", "numpy", "builtins", "math", "cmath", "operator", "itertools", "functools"}
_PURE |= {"collections", "collections_abc", "abc", "typing", "contextlib", "dataclasses", "enum"}
_PURE |= {"copy", "copyreg", "types", "numbers", "bisect", "statistics", "warnings", "briskrl"}
_PURE |= {"typing_extensions"}  # it patches `typing`, so that torch calls it too
_IMPURE = {"print", "input", "open", "eval", "exec", "breakpoint"}
_READS_VALUES = {"numpy", "tolist", "data_ptr", "apply_", "map_"}
_TOUCHES_GENERATOR = {"manual_seed", "seed", "get_state", "set_state"}
_LOGGING = {"getLogger", "debug", "info", "log", "isEnabledFor"}
_UNRELATED = ("importlib", "_frozen_importlib", "warnings")


def _is_pure(module: str) -> bool:
    return module.partition(".")[0].lstrip("_") in _PURE or module.startswith("namedtuple_")


class Observer:
    """A profile function, which shows the `Reach` each piece of code before it runs.

    Attributes:
        users_calls: how many times a function that is no library's has been called.
    """

    def __init__(self, reach: Reach) -> None:
        self._reach, self.users_calls = reach, 0
        self._is_users: dict[CodeType, bool] = {}
        self._unrelated: FrameType | None = None  # an import, a warning or a signal's handler

    @contextmanager
    def watching(self) -> Iterator[None]:
        profiler: Any = sys.getprofile()
        collects = gc.isenabled()
        gc.disable()  # a finaliser would look like part of the step
        sys.setprofile(self)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):  # cProfile's
                profiler.enable()
            if collects:
                gc.enable()

    def users_code(self) -> list[CodeType]:
        return [code for code, is_users in self._is_users.items() if is_users]

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._unrelated:
            if event == "return" and frame is self._unrelated:
                self._unrelated = None
            elif event == "call" and module_of(self._unrelated) == "logging":
                self._enter_logging(frame)
        elif event == "call":
            if frame.f_code not in self._is_users:
                self._enter(frame)
            self.users_calls += self._is_users.get(frame.f_code, False)
        elif event == "c_call":
            self._call_builtin(frame, argument)

    def _enter(self, frame: FrameType) -> None:
        module, caller = module_of(frame), frame.f_back
        is_users = not is_library(module)
        is_handler = is_users and any(each is caller for each in frame.f_locals.values())
        if module == "logging" and frame.f_code.co_name in _LOGGING:
            self._unrelated = frame
            self._enter_logging(frame)
            return
        if is_handler or module.startswith(_UNRELATED):
            self._unrelated = frame
            return
        is_pure = _is_pure(module) and not frame.f_code.co_name.startswith("set_")
        if not is_users and not is_pure and caller and self._is_users.get(caller.f_code):
            raise Obstacle(f"calls {module}.{frame.f_code.co_name}")
        self._is_users[frame.f_code] = is_users
        if not module.startswith(__package__):
            with torch._C.DisableTorchFunction():
                self._reach.enter(frame.f_code, frame.f_globals, is_users)

    def _enter_logging(self, frame: FrameType) -> None:
        """A message does nothing for as long as its level is disabled."""
        if frame.f_code is logging.Logger.isEnabledFor.__code__:
            is_enabled = partial(logging.Logger.isEnabledFor, level=frame.f_locals["level"])
            self._reach.measures.append(Measure(is_enabled, frame.f_locals["self"]))
        elif frame.f_code is logging.Logger._log.__code__:
            raise Obstacle("logs a message")

    def _call_builtin(self, frame: FrameType, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if name in _READS_VALUES and isinstance(owner, torch.Tensor):
            raise Obstacle("reads a tensor's values into Python")
        if name in _TOUCHES_GENERATOR and isinstance(owner, torch.Generator):
            raise Obstacle("seeds or saves a random generator")
        if self._is_users.get(frame.f_code):
            module = getattr(function, "__module__", None) or _defining_module(owner, name)
            if (
                not _is_pure(module)
                or (module == "builtins" and name in _IMPURE)
                or name == "cache_clear"
            ):
                raise Obstacle(f"calls {name}")


def _defining_module(owner: object, name: str) -> str:
    kinds = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    return next((kind.__module__ for kind in kinds if name in vars(kind)), "builtins")
