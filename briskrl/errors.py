"""Errors and notices that are meant for the user."""

import difflib
import math
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

# The signals that end a process and can be caught: from a terminal, a scheduler or a limit.
_NAMES = (
    *("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM"),
    *("SIGVTALRM", "SIGBREAK"),
)
ENDING_SIGNALS = tuple(getattr(signal, name) for name in _NAMES if hasattr(signal, name))

_is_quiet = ContextVar("is_quiet", default=False)
_said: set[str] = set()
_warnings: dict[str, None] = {}


class UserError(Exception):
    """A fault that the user can mend. The command line prints it without a traceback."""


class Mismatch(UserError):
    """A checkpoint is not one that this code can take. Its run is as it was."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class InterruptedProgram(Interrupted, SystemExit):
    """If nothing catches it, Python exits with the signal's status, and shows no traceback."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.code = 128 + number


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that names the nearest choice; or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def require_finite_statistics(
    statistics: dict[str, float], what: str = "The update", remedy: str = ""
) -> dict[str, float]:
    """Return the statistics of some gradient steps. Raise if any is NaN or infinite."""
    if broken := [name for name, value in statistics.items() if not math.isfinite(value)]:
        raise UserError(
            f"{what} is not finite in: {', '.join(broken)}. That step was not applied."
            f" Try a lower learning_rate{remedy}."
        )
    return statistics


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def notify(message: str, any_rank: bool = False) -> None:
    """Tell the user one line, on stderr. Most lines would be the same from every rank."""
    if any_rank or not _is_quiet.get():
        print_error(f"briskrl: {message}")


def print_error(text: str) -> None:
    """A terminal that has gone, or a signal in the middle of another line, must not stop a save."""
    with suppress(OSError, ValueError, RuntimeError):
        print(text, file=sys.stderr, flush=True)


def notify_once(message: str) -> None:
    """Notify, unless this run has already said the same."""
    if message not in _said:
        _said.add(message)
        notify(message)


def warn(message: str) -> None:
    """Say once what may spoil the run's result. Its report says so again."""
    notify_once(message)
    _warnings[message] = None


def notices_so_far() -> list[str]:
    return sorted(_said)


def warnings_so_far() -> list[str]:
    return list(_warnings)


def forget_notices() -> None:
    """Let a new run repeat what `notify_once` and `warn` have said."""
    _said.clear()
    _warnings.clear()


@contextmanager
def quietly() -> Iterator[None]:
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)
