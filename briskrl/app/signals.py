"""Stop on a signal at an update boundary, or if that is far off, at once."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

from hydra.core.hydra_config import HydraConfig

from briskrl.errors import Interrupted, notify_once

Handler = Callable[[int, FrameType | None], object] | int | None
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1")  # Slurm warns of the time limit with the last
_PATIENCE_SECONDS = 2.0


class Signals:
    """While active, turns a signal into `Interrupted`: from `stop`, or soon after by an alarm."""

    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self._previous: dict[int, Handler] = {}
        self._requeue: Handler = None
        self._is_warned = False

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
                self._previous[number] = signal.signal(number, self._receive)
            if "SUBMITIT_EXECUTOR" in os.environ and callable(signal.getsignal(signal.SIGUSR2)):
                self._previous[signal.SIGUSR2] = signal.signal(signal.SIGUSR2, self._defer)
                signal.signal(signal.SIGTERM, self._note_warning)
        return self

    def reclaim(self) -> None:
        """Install our handlers again if a simulator reset them. The defaults would not save."""
        for number in self._previous.keys() & {signal.SIGINT, signal.SIGTERM}:
            handler = signal.getsignal(number)
            if handler in (signal.SIG_DFL, signal.default_int_handler):
                signal.signal(number, self._receive)
            elif handler not in (self._receive, self._note_warning):
                name = signal.Signals(number).name
                notify_once(f"other code has taken over {name}, which so no longer saves the run.")

    def _note_warning(self, *_: object) -> None:
        """A preemption's SIGTERM comes before the signal that requeues, so the run must live on."""
        self._is_warned = True

    def take_warning(self) -> bool:
        """Tell, once, whether a checkpoint is wanted now."""
        is_warned, self._is_warned = self._is_warned, False
        return is_warned

    def _defer(self, number: int, _: object) -> None:
        """submitit's own handler queues the job again and exits, so it must wait for the save."""
        self._requeue = self._previous[number]
        self._receive(number, None)

    def _receive(self, number: int, _: object) -> None:
        if self.received:
            if number == signal.SIGINT and HydraConfig.initialized():
                os._exit(128 + number)  # a second Ctrl-C. No file is ever left half replaced
            if number == signal.SIGINT:  # the process may be a notebook's
                self.stop(number)
            return
        self.received = int(number)
        if hasattr(signal, "setitimer"):
            alarm = signal.signal(signal.SIGALRM, lambda *_: self.stop(number))
            self._previous[signal.SIGALRM] = alarm
            signal.setitimer(signal.ITIMER_REAL, _PATIENCE_SECONDS)

    def stop(self, number: int) -> None:
        self.hold()
        raise Interrupted(number)

    def hold(self) -> None:
        """Cancel the alarm, so that saving and closing are not cut short."""
        if getattr(signal, "SIGALRM", None) in self._previous:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def __exit__(self, *_: object) -> None:
        self.hold()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if callable(self._requeue):
            self._requeue(signal.SIGUSR2, None)
