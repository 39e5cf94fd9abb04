"""A short digest of what some code does. Comments, layout and file names do not enter it."""

import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType

BUILT_IN_CODE = "ppo.py and agents.py"  # its name in a run's record. Users edit these too
_PLAIN = (type(None), bool, int, float, str, bytes)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def name_of(value: object) -> str:
    """Return the name of a class or function, or of an object's class."""
    while isinstance(value, partial):
        value = value.func
    return str(getattr(value, "__name__", type(value).__name__))


def is_built_in(value: object) -> bool:
    """Whether a class or function, or an object's class, is briskrl's."""
    return str(getattr(value, "__module__", "")).partition(".")[0] == "briskrl"


def fingerprint(*values: object) -> str:
    """Return a digest of these values, and of the user's code that they refer to.

    It follows defaults, closures and globals. It is made from bytecode, which differs between
    versions of Python.
    """
    walk = _Walk()
    text = "\n".join(piece for value in values for piece in walk.describe(value, is_root=True))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _is_library(value: object) -> bool:
    module = str(getattr(value, "__module__", ""))
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return is_built_in(value) or module in sys.builtin_module_names or file.startswith(_INSTALLED)


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, object] = {}

    def describe(self, value: object, is_root: bool = False) -> Iterator[str]:
        if isinstance(value, classmethod | staticmethod | MethodType):
            yield from self.describe(value.__func__, is_root)
        elif isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, tuple):
            for item in value:
                yield from self.describe(item)
        elif isinstance(value, frozenset):
            yield from sorted(map(repr, value))
        elif isinstance(value, CodeType):
            yield value.co_code.hex()
            yield from self.describe((value.co_names, value.co_consts))
        elif isinstance(value, partial):
            yield from self.describe(value.func, is_root)
            yield from self.describe((value.args, *sorted(value.keywords.items())))
        elif isinstance(value, property):
            yield from self.describe(value.fget)
        elif callable(value) and id(value) not in self._seen:
            self._seen[id(value)] = value
            yield from self._callable(value, is_root)
        # Any other object, such as a list, may be a log or a counter. It is left out.

    def _callable(self, value: object, is_root: bool) -> Iterator[str]:
        if isinstance(value, FunctionType):
            value = inspect.unwrap(value)
        if not isinstance(value, type | FunctionType):
            yield from self.describe(type(value))
            if is_root:
                attributes = sorted(getattr(value, "__dict__", {}).items())
                yield from self.describe(tuple(x for x in attributes if x[0] != "training"))
        elif not is_root and _is_library(value):
            yield value.__qualname__
        elif isinstance(value, type):
            yield from self.describe(value.__bases__)
            for name, member in sorted(vars(value).items()):
                if callable(member) or not name.startswith("__"):
                    yield from self.describe((name, member))
        else:
            yield from self._function(value)

    def _function(self, function: FunctionType) -> Iterator[str]:
        code = function.__code__
        yield from self.describe((code, function.__defaults__))
        yield from self.describe(tuple((function.__kwdefaults__ or {}).items()))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                if name != "__class__":
                    yield from self.describe(cell.cell_contents)
        codes = [code]
        for each in codes:  # nested functions are appended as it goes
            codes += filter(inspect.iscode, each.co_consts)
            for name in each.co_names:
                if not name.startswith("__"):
                    yield from self.describe(function.__globals__.get(name))
