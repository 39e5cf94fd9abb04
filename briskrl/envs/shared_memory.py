"""The memory that a parent and its workers share: one file, which each of them maps.

The environments' buffers come first in it. A sampler may map further parts after them.
"""

import math
import mmap
import os
import tempfile

import numpy as np
from numpy.typing import DTypeLike

from briskrl.envs.contract import Buffers
from briskrl.spaces.layout import Layout

_CACHE_LINE = 64


def anonymous_file() -> int:
    """Open a file with no name, so that nothing is left behind however the processes end."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("briskrl")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def free_offset(descriptor: int) -> int:
    """Return where a further mapping may begin in the file."""
    return round_up(os.fstat(descriptor).st_size, mmap.ALLOCATIONGRANULARITY)


def map_shared(descriptor: int, offset: int, size: int) -> mmap.mmap:
    """Map part of the file, and extend the file if it is too short."""
    if os.fstat(descriptor).st_size < offset + size:
        os.ftruncate(descriptor, offset + size)
    return mmap.mmap(descriptor, size, offset=offset)


def shared_buffers(descriptor: int, layout: Layout, count: int) -> Buffers:
    """Lay the buffers out in the file. Each process that does so sees the same arrays."""
    sizes = []

    def measure(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        sizes.append(round_up(int(np.prod(shape)) * np.dtype(dtype).itemsize, _CACHE_LINE))
        return np.empty(0)

    Buffers.allocate(layout, count, measure)  # a dry run, which only collects the sizes
    memory = map_shared(descriptor, 0, sum(sizes))
    offsets = iter(np.cumsum([0, *sizes]).tolist())
    return Buffers.allocate(
        layout, count, lambda shape, dtype: np.ndarray(shape, dtype, memory, next(offsets))
    )


def round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
