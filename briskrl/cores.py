"""How many cores, and how much memory, this process may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

_sharers = ContextVar("sharers", default=1)


def allowed_cores() -> list[int]:
    """Return the cores of the process's affinity."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Count this process's share of what the affinity and a container's quota both allow."""
    return max(1, min([len(allowed_cores()), *cgroup_quotas()]) // _sharers.get())


def sharers() -> int:
    """Count the trainers that this machine runs at once, as a sweep's parallel jobs."""
    return _sharers.get()


@contextmanager
def shared_among(processes: int) -> Iterator[None]:
    """Within the block, count on so many trainers having the same cores."""
    token = _sharers.set(processes)
    try:
        yield
    finally:
        _sharers.reset(token)


def cgroup_folders(root: Path = Path("/")) -> list[Path]:
    """Return this process's cgroup folders and their ancestors, for cgroup versions 1 and 2."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    folders = []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        inner = Path(group.lstrip("/"))
        folders += [root / "sys/fs/cgroup" / controllers / each for each in (inner, *inner.parents)]
    return folders


def cgroup_quotas(root: Path = Path("/")) -> list[int]:
    """Return each CPU quota that binds this process, in whole cores."""
    quotas = []
    for folder in cgroup_folders(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            try:
                quota, period = " ".join((folder / name).read_text() for name in names).split()
            except OSError:
                continue
            if quota.isdigit():  # "max" and -1 mean no quota
                quotas.append(int(quota) // int(period))
    return quotas


def host_memory() -> float:
    """Return the bytes that the machine has, or that a container allows."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError):  # Windows cannot say
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for folder in cgroup_folders():
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)
