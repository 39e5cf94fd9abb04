"""Errors and notices that are meant for the user."""

import difflib
import sys
from collections.abc import Iterable


class UserError(Exception):
    """A fault that the user can mend. The command line prints it without a traceback."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that names the nearest choice; or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def notify(message: str) -> None:
    """Tell the user one line, on stderr."""
    print(f"briskrl: {message}", file=sys.stderr, flush=True)
