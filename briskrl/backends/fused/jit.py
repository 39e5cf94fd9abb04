"""Compile kernels with Numba and cache them on disk."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.extending import intrinsic
from numba.typed import List

from briskrl.errors import notify

Function = TypeVar("Function", bound=Callable[..., Any])

# Not `fastmath=True`: that also assumes away NaN and infinity, and the checks for them with it.
_ORDERED = {"contract", "nsz"}
_UNORDERED = _ORDERED | {"reassoc"}

# Numba renews a cached kernel only when its own file changes, not when one that it calls does.
# With a digest of all the sources in its name, an edited kernel can never run stale.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:8]


def _compile(function: Function, fastmath: set[str]) -> Function:
    function.__qualname__ += f"_{_DIGEST}"
    options: dict[str, Any] = {"fastmath": fastmath, "error_model": "numpy", "nogil": True}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return cast(Function, numba.njit(**options)(function))


def kernel(function: Function) -> Function:
    """Compile a function whose arithmetic keeps the order in which it is written."""
    return _compile(function, _ORDERED)


def reduction(function: Function) -> Function:
    """Compile a function whose sums may be reordered, so that they vectorise."""
    return _compile(function, _UNORDERED)


@intrinsic
def _borrowed(_: Any, arguments: Any) -> Any:
    """Return the nested tuples with arrays that own nothing, so that no view counts references."""

    def strip(context: Any, builder: Any, kind: Any, value: Any) -> Any:
        if isinstance(kind, numba.types.Array):
            array = context.make_array(kind)(context, builder, value)
            array.meminfo, array.parent = array.meminfo.type(None), array.parent.type(None)
            return array._getvalue()
        for position, inner in enumerate(kind if isinstance(kind, numba.types.BaseTuple) else ()):
            item = strip(context, builder, inner, builder.extract_value(value, position))
            value = builder.insert_value(value, item, position)
        return value

    return arguments(arguments), lambda c, b, _, values: strip(c, b, arguments, values[0])


@intrinsic
def address(_: Any, array: Any) -> Any:
    """Return a pointer to an array's first entry, for `numba.carray`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return numba.types.CPointer(array.dtype)(array), generate


@kernel
def _hold(arguments: tuple[Any, ...]) -> Any:
    held = List()
    held.append(_borrowed(arguments))
    return held


def bind(function: Any, fixed: tuple[Any, ...], *examples: Any) -> Callable[..., Any]:
    """Give a kernel its fixed arguments once, as `bound[0]`, so that no call unwraps them again.

    The result checks no types: its arguments must be of those of the `examples`.
    """
    held = _hold(fixed)
    bound = partial(function.compile(tuple(map(numba.typeof, (held, *examples)))), held)
    vars(bound)["owners"] = fixed  # keeps the borrowed memory alive
    return bound


class _Announcer(event.Listener):
    announced = False

    def on_start(self, _: event.Event) -> None:
        if not self.announced:
            self.announced = True
            notify("compiling the fused kernels, which takes some seconds. Later runs reuse them.")

    def on_end(self, _: event.Event) -> None:
        pass


@contextmanager
def announce_compilation() -> Iterator[None]:
    """Say so, once, if a kernel that the block calls is not in the cache."""
    with event.install_listener("numba:compile", _Announcer()):
        yield
