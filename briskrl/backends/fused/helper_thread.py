"""A second thread that works out the critic's gradient while the first works out the actor's.

A job lasts some tens of microseconds, less than waking a thread does, so within an update the two
meet at a board in memory, without Python. Whichever claims a job first does it, with the same bits:
a helper that sleeps, or has no core, delays nothing.
"""

import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic

from briskrl.backends.fused.jit import kernel
from briskrl.backends.fused.pointers import aligned

_FREE, _OFFERED, _CLAIMED = range(3)
_PATIENCE = 5000  # looks at the board before the helper sleeps, if it was never told to
_give_way = numba.types.ExternalFunction(
    "SwitchToThread" if os.name == "nt" else "sched_yield", numba.types.intc()
)


class Board(NamedTuple):
    """A job and its result. All but `rows` hold one number."""

    rows: np.ndarray
    state: np.ndarray
    is_wanted: np.ndarray
    value_limit: np.ndarray
    value_coef: np.ndarray
    loss: np.ndarray

    @classmethod
    def for_batch(cls, batch: int) -> "Board":
        cells = aligned(8, 2)  # a cache line of their own, since both threads poll it
        flags, numbers = cells[:2].view(np.int64), cells[2:5].view(np.float64)
        return cls(np.zeros(batch, np.int64), *flags, *numbers)


@intrinsic
def _swap(_: Any, cell: Any, expected: Any, new: Any) -> Any:
    """Atomically replace `cell[0]` if it is as expected. Earlier writes become visible with it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(cell)(context, builder, values[0]).data
        return builder.extract_value(builder.cmpxchg(data, *values[1:], "seq_cst", "seq_cst"), 1)

    return numba.types.boolean(cell, numba.types.int64, numba.types.int64), generate


@kernel
def offer(board: Board, rows: np.ndarray, value_limit: float, value_coef: float) -> None:
    for sample in range(len(rows)):
        board.rows[sample] = rows[sample]
    board.value_limit[0], board.value_coef[0] = value_limit, value_coef
    _swap(board.state, _FREE, _OFFERED)


@kernel
def claim(board: Board) -> bool:
    return bool(_swap(board.state, _OFFERED, _CLAIMED))


@kernel
def deliver(board: Board, loss: float) -> None:
    board.loss[0] = loss
    _swap(board.state, _CLAIMED, _FREE)


@kernel
def await_result(board: Board) -> float:
    while not _swap(board.state, _FREE, _FREE):
        _give_way()
    return float(board.loss[0])


@kernel
def await_job(board: Board) -> bool:
    """Claim the next job, or return False if it is time to sleep."""
    for _ in range(_PATIENCE):
        if claim(board):
            return True
        if not board.is_wanted[0]:
            break
        _give_way()
    return False


class HelperThread:
    """Owns the thread, which ends with this object."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._board: Board | None = None
        threading.Thread(target=_obey, args=(self._calls,), name="critic", daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    def attend(self, board: Board, serve: Callable[[], object]) -> None:
        """Have the thread call `serve`, which takes the board's jobs, unless it attends one."""
        if self._board is None:
            self._board, board.is_wanted[0] = board, True
            self._calls.put(serve)

    def rest(self) -> None:
        if self._board is not None:
            self._board.is_wanted[0], self._board = False, None


def _obey(calls: "SimpleQueue[Callable[[], object] | None]") -> None:
    for call in iter(calls.get, None):
        call()
        del call  # to free its tensors from this thread as Python exits would abort the process
