"""Stop on a signal at an update boundary, or if that is far off, at once."""

import os
import signal
import threading
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1")  # Slurm warns of the time limit with the last
_PATIENCE_SECONDS = 2.0


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. `folder` is where it was saved, if it had begun."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number
        self.folder: os.PathLike[str] | None = None


class Signals:
    """While active, turns a signal into `Interrupted`: from `check`, or soon after by an alarm."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def _receive(self, number: int, _: Any) -> None:
        if self._received is not None:
            if number == signal.SIGINT:
                os._exit(128 + number)  # a second Ctrl-C. No file is ever left half replaced
            return
        self._received = number
        if hasattr(signal, "setitimer"):
            self._previous[signal.SIGALRM] = signal.signal(signal.SIGALRM, lambda *_: self.check())
            signal.setitimer(signal.ITIMER_REAL, _PATIENCE_SECONDS)

    def check(self) -> None:
        if self._received is not None:
            self.hold()
            raise Interrupted(self._received)

    def hold(self) -> None:
        """Cancel the alarm, so that saving and closing are not cut short."""
        if getattr(signal, "SIGALRM", None) in self._previous:
            signal.setitimer(signal.ITIMER_REAL, 0)

    @property
    def received(self) -> bool:
        return self._received is not None

    def __exit__(self, *_: object) -> None:
        self.hold()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
