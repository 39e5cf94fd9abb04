"""The memory that a parent and its workers share: one file, which each of them maps.

The environments' buffers come first in it. A sampler may map further parts after them.
"""

import math
import mmap
import os
import tempfile
from collections.abc import Callable
from contextvars import ContextVar
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from briskrl.envs.contract import Allocator

Arrays = TypeVar("Arrays")
_CACHE_LINE = 64
workers_file: ContextVar[int] = ContextVar("workers_file")  # in a worker, its descriptor


def anonymous_file() -> int:
    """Open a file with no name, so that nothing is left behind however the processes end."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("briskrl")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Shared(Generic[Arrays]):
    """Arrays in a new part of the file. Sent to a worker, it gives the same arrays there.

    A worker on another machine has a file of its own, and so gets arrays of zeros.

    Args:
        descriptor: the file's.
        build: makes the arrays, with the function that it is given in place of `np.zeros`.
        offset: where the part begins, if it exists already.
    """

    def __init__(
        self, descriptor: int, build: Callable[[Allocator], Arrays], offset: int | None = None
    ) -> None:
        sizes = []

        def measure(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
            sizes.append(round_up(math.prod(shape) * np.dtype(dtype).itemsize, _CACHE_LINE))
            return np.empty(0)

        build(measure)  # a dry run, which only collects the sizes
        if offset is None:
            offset = round_up(os.fstat(descriptor).st_size, mmap.ALLOCATIONGRANULARITY)
        if os.fstat(descriptor).st_size < offset + sum(sizes):
            os.ftruncate(descriptor, offset + sum(sizes))
        memory = mmap.mmap(descriptor, sum(sizes), offset=offset)
        starts = iter(np.cumsum([0, *sizes]).tolist())
        self.arrays = build(lambda shape, dtype: np.ndarray(shape, dtype, memory, next(starts)))
        self._arguments = build, offset

    def __reduce__(self) -> tuple[object, ...]:
        return _in_worker, self._arguments


def _in_worker(build: Callable[[Allocator], Arrays], offset: int) -> Shared[Arrays]:
    return Shared(workers_file.get(), build, offset)


def round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
