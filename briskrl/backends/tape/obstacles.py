"""Why a step cannot be recorded, and at which of the user's lines."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import PurePath
from types import CodeType, FrameType, UnionType

import numpy as np
import torch

PLAIN = (int, float, complex, str, bytes, type(None), range, slice, np.generic)
FIXED = (*PLAIN, PurePath, np.dtype, np.ufunc, torch.dtype, torch.device, UnionType)
IMMUTABLE_TYPE, _HEAP_TYPE, _BASE_TYPE = 1 << 8, 1 << 9, 1 << 10  # CPython's Py_TPFLAGS
_LIBRARIES = frozenset({"torch", "numpy", "typing_extensions", *sys.stdlib_module_names})
_STANDARD_FOLDER = os.path.dirname(os.__file__)
_met: ContextVar[list[str] | None] = ContextVar("met", default=None)


class Obstacle(BaseException):
    """Ends a recording, even if the user's code catches it: see `noting_obstacles`."""

    def __init__(self, deed: str, line: str | None = None) -> None:
        super().__init__(f"{line or users_line() or 'it'} {deed}")
        if (met := _met.get()) is not None:
            met.append(str(self))

    @classmethod
    def again(cls, text: str) -> "Obstacle":
        """Return one with the text of an earlier one."""
        subject, deed = text.split(" ", 1)
        return cls(deed, subject)


@contextmanager
def noting_obstacles() -> Iterator[list[str]]:
    """Yield a list that gains every obstacle which is met within the block."""
    met: list[str] = []
    token = _met.set(met)
    try:
        yield met
    finally:
        _met.reset(token)


@cache
def is_library(module: str) -> bool:
    """Whether a module's globals and classes are taken never to change."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:  # unless the user has a module of that name
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or file.startswith(_STANDARD_FOLDER)
    return package in _LIBRARIES or module.startswith((__package__, "namedtuple_"))


def is_written_in_python(kind: type) -> bool:
    flags = kind.__flags__
    return bool(flags & _HEAP_TYPE and flags & _BASE_TYPE and not flags & IMMUTABLE_TYPE)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def caller_of(module: str) -> FrameType:
    """Return the frame that called into a module, from within that module."""
    frame = sys._getframe(1)
    while frame.f_back and module_of(frame) == module:
        frame = frame.f_back
    return frame


def line_of(code: CodeType, number: int | None) -> str:
    return f"{os.path.basename(code.co_filename)}:{number}"


def users_line() -> str | None:
    """Return the innermost line that is no library's, within the step that is being recorded."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name not in ("_record_once", "difference"):
        if not is_library(module_of(frame)) and frame.f_code.co_filename != "<string>":
            return line_of(frame.f_code, frame.f_lineno)
        frame = frame.f_back
    return None
