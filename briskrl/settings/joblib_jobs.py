"""Let every running job of a joblib sweep save on a signal. joblib itself would kill them."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

from omegaconf import DictConfig

from briskrl.errors import ENDING_SIGNALS, Interrupted, UserError
from briskrl.settings import hydra_job

_interruptions: list[Interrupted] = []  # of this worker process, which then takes no further job
_running = threading.RLock()  # held while a job runs
_watchers: list[threading.Thread] = []


def run_job(main: Callable[[DictConfig], object], cfg: DictConfig, launcher: int) -> object:
    """In a process other than the launcher's, end an interrupted job as a failed one."""
    if os.getpid() == launcher or multiprocessing.parent_process() is None:
        return main(cfg)
    if not gc.get_freeze_count():  # as in the launcher, so that the exit is quick
        gc.freeze()
    if not _interruptions:
        try:
            return main(cfg)
        except Interrupted as stop:
            _interruptions.append(stop)
    raise UserError("The sweep was interrupted.")


@contextmanager
def ending_with_launcher() -> Iterator[None]:
    """In joblib's worker process: if the sweep's own process is killed, save the job and exit."""
    parent = multiprocessing.parent_process()
    if parent is None or not hydra_job.is_joblib_job():
        yield
        return
    with _running:
        if not _watchers:
            _watchers.append(threading.Thread(target=_watch, args=(parent.pid,), daemon=True))
            _watchers[0].start()
        yield


def _watch(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    with _running:  # joblib's worker would wait for a further job
        os._exit(128 + signal.SIGTERM)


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

    ours = [each for each in ENDING_SIGNALS if signal.getsignal(each) == signal.SIG_DFL]
    previous = {
        each: signal.signal(each, receive) for each in {*ours, signal.SIGINT, signal.SIGTERM}
    }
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
