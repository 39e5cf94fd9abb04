"""Let every running job of a joblib sweep save on a signal. joblib itself would kill them."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

from omegaconf import DictConfig

from briskrl.errors import Interrupted, UserError

_interruptions: list[Interrupted] = []  # of this worker process, which then takes no further job


def run_job(main: Callable[[DictConfig], object], cfg: DictConfig, launcher: int) -> object:
    """In a process other than the launcher's, end an interrupted job as a failed one."""
    if os.getpid() == launcher or multiprocessing.parent_process() is None:
        return main(cfg)
    if not _interruptions:
        try:
            return main(cfg)
        except Interrupted as stop:
            _interruptions.append(stop)
    raise UserError("The sweep was interrupted.")


@contextmanager
def waiting_for_jobs() -> Iterator[None]:
    """Pass the first signal on to the jobs, and raise it only when they have ended."""
    received: list[int] = []

    def receive(number: int, _: object) -> None:
        children = multiprocessing.active_children()
        if received or not children:
            raise Interrupted(number)
        received.append(number)
        for child in children:  # not SIGINT: after a terminal's own, it would be the second
            with suppress(ProcessLookupError):
                os.kill(cast(int, child.pid), signal.SIGTERM)

    previous = {each: signal.signal(each, receive) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except Exception:
        if not received:
            raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise Interrupted(received[0])
