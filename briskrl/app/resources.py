"""The device, the threads and the memory that a run may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import scipy.linalg.cython_blas  # noqa: F401 (the kernels' BLAS, loaded so that it can be limited)
import torch
from threadpoolctl import threadpool_limits

from briskrl.cores import cgroup_folders, usable_cores
from briskrl.errors import UserError

# Multiply-adds of a minibatch's widest layer, from which a further thread and a GPU pay.
_WORK_FOR_THREADS = 256 * 256 * 256
_WORK_FOR_CUDA = 512 * 512 * 512


def choose_device(device: str, work: float) -> torch.device:
    if device == "auto":
        device = "cuda" if work >= _WORK_FOR_CUDA and torch.cuda.is_available() else "cpu"
    return torch.device(device)


@contextmanager
def computing(num_threads: int | str, work: float, cuda_deterministic: bool) -> Iterator[int]:
    """Set the thread counts and determinism for a block, and then put them back."""
    automatic = usable_cores() if work >= _WORK_FOR_THREADS else 1
    threads = automatic if isinstance(num_threads, str) else num_threads
    before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(threads)
    if cuda_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with threadpool_limits(threads, user_api="blas"):
            yield threads
    finally:
        torch.set_num_threads(before[0])
        if cuda_deterministic:
            torch.use_deterministic_algorithms(before[1])


def require_memory(size: float, what: str, remedy: str, device: torch.device | None = None) -> None:
    """Refuse, before it is allocated, what cannot fit."""
    if device is not None and device.type == "cuda":
        capacity: float = torch.cuda.get_device_properties(device).total_memory
    else:
        capacity = _host_memory()
    if size > capacity:
        raise UserError(
            f"{what} would need {size / 2**30:,.1f} GiB of memory, and there are"
            f" {capacity / 2**30:,.1f} GiB. Lower {remedy}."
        )


def _host_memory() -> float:
    limits = [float("inf")]
    with suppress(AttributeError, ValueError):  # Windows cannot say
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for folder in cgroup_folders():
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)
