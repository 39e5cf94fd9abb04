"""Compile kernels with Numba and cache them on disk."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.core.caching import FunctionCache

from briskrl.errors import notify

Function = TypeVar("Function", bound=Callable[..., Any])

# Not `fastmath=True`: that also assumes away NaN and infinity, and the checks for them with it.
_ORDERED = {"contract", "nsz"}
_UNORDERED = _ORDERED | {"reassoc"}

# Numba renews a cached kernel only when its own file changes, not when one that it calls does.
# With a digest of all the sources in its name, an edited kernel can never run stale.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:8]


class _DispensableCache(FunctionCache):
    """A cache whose faults cost time, and never the run."""

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return super().load_overload(signature, context)
        except Exception:  # a damaged pickle may raise anything
            self._discard()
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError:  # the disk is full, say
            self._discard()

    def _discard(self) -> None:
        """Remove the kernel's index with its data, so that neither can lead to stale code."""
        for path in Path(self.cache_path).glob(f"{self._impl.filename_base}.*"):
            with suppress(OSError):
                path.unlink()


def _compile(function: Function, fastmath: set[str]) -> Function:
    function.__qualname__ += f"_{_DIGEST}"
    compiled = numba.njit(fastmath=fastmath, error_model="numpy", nogil=True)(function)
    with suppress(RuntimeError):  # neither the package's folder nor the user's cache can be written
        compiled._cache = _DispensableCache(function)
    return cast(Function, compiled)


def kernel(function: Function) -> Function:
    """Compile a function whose arithmetic keeps the order in which it is written."""
    return _compile(function, _ORDERED)


def reduction(function: Function) -> Function:
    """Compile a function whose sums may be reordered, so that they vectorise."""
    return _compile(function, _UNORDERED)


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
