"""Keep a second process out of a run's folder, for as long as the first one lives."""

import errno
import time
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from briskrl.errors import UserError, notify

LEASE_SECONDS = 30.0
_GLANCE_SECONDS = 0.25  # `is_locked` takes the lock for an instant
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def lock_folder(folder: Path) -> BaseFileLock:
    """Return the lock, held."""
    try:
        return _acquire(folder)
    except Timeout:
        raise UserError(f"Another process is using {folder}. Give another log_dir.") from None
    except OSError as error:
        raise UserError(f"Cannot use log_dir={folder}: {error.strerror}.") from None


def _acquire(folder: Path) -> BaseFileLock:
    lock: BaseFileLock = FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        lock.acquire(timeout=_GLANCE_SECONDS)
        return lock
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    # Without flock, nothing frees the lock of a node that has died. A lease runs out.
    lock = SoftFileLease(folder / ".lease", lease_duration=LEASE_SECONDS)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        notify(f"waiting {LEASE_SECONDS:g} seconds, to see whether the lock's holder still lives.")
        lock.acquire(timeout=1.5 * LEASE_SECONDS)
    return lock


def is_locked(folder: Path) -> bool:
    """Whether a process holds the folder now."""
    with suppress(OSError):
        if time.time() - (folder / ".lease").stat().st_mtime < LEASE_SECONDS:
            return True
    try:
        if (folder / ".lock").exists():
            with FileLock(folder / ".lock", blocking=False, fallback_to_soft=False):
                return False
    except OSError as error:
        return isinstance(error, Timeout)
    return False
