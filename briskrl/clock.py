"""The clock of the `time/` metrics. It leaves out the time that torch.compile takes."""

import time

_left_out = 0.0


def now() -> float:
    return time.perf_counter() - _left_out


def leave_out(seconds: float) -> None:
    """Take back so much of the time that has just passed."""
    global _left_out
    _left_out += seconds
