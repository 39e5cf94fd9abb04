"""Threads that take tasks from whichever tape is being played.

A task may last only microseconds, less than waking a thread does. So within an update the helpers
watch a board in memory, without Python, and between updates they sleep.
"""

import threading
import weakref
from queue import SimpleQueue

import numpy as np

from briskrl.backends.tape.native import player
from briskrl.backends.tape.native.library import entry_point

Tables = list[tuple[weakref.ref[object], np.ndarray]]


class _Helper(threading.Thread):
    def __init__(self, number: int, board: np.ndarray, tables: Tables, awake: set[int]) -> None:
        super().__init__(name="tape", daemon=True)
        self.number, self._board, self._tables = number, board, tables  # kept alive for `serve`
        self.calls: SimpleQueue[bool] = SimpleQueue()
        self._awake = awake

    def run(self) -> None:
        serve = entry_point("serve", self._board)
        while self.calls.get():
            serve(self.number)
            self._awake.discard(self.number)


class Helpers:
    """Owns the threads, which start when first needed and end with this object.

    Attributes:
        threads: how many a tape may use, the caller's included.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._board = np.zeros(32, np.int64)[8:24]  # with a cache line to itself
        self._idle_table = self._board[8:]
        self._board[player.TABLE] = self._idle_table.ctypes.data
        self._tables: Tables = []
        self._helpers: list[_Helper] = []
        self._awake: set[int] = set()

    def admit(self, owner: object, table: np.ndarray) -> int:
        """Return the board's address, for a table that is played as long as its owner lives."""
        if not self._awake:  # else one may yet read an old one
            self._board[player.TABLE] = self._idle_table.ctypes.data
            self._tables[:] = [(user, kept) for user, kept in self._tables if user()]
        self._tables.append((weakref.ref(owner), table))
        return self._board.ctypes.data

    def wake(self, threads: int) -> None:
        if self._board.item(player.IS_WANTED) and threads == len(self._awake) + 1:
            return
        while len(self._helpers) < threads - 1:
            self._helpers.append(
                _Helper(1 + len(self._helpers), self._board, self._tables, self._awake)
            )
            self._helpers[-1].start()
            weakref.finalize(self, self._helpers[-1].calls.put, False)
        self._board[player.IS_WANTED] = 1
        for helper in self._helpers[: threads - 1]:
            if helper.number not in self._awake:
                self._awake.add(helper.number)
                helper.calls.put(True)

    def rest(self) -> None:
        self._board[player.IS_WANTED] = 0
