"""Step environments that wait, each on a thread. `ThreadPoolExecutor` costs four times as much."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Threads:
    """A row is always served by the same thread."""

    def __init__(self, count: int) -> None:
        self._starts = [threading.Lock() for _ in range(count)]
        self._is_idle, self._counting = threading.Lock(), threading.Lock()
        self._function: Callable[[int], object] | None = None
        self._rows: dict[int, list[int]] = {}  # by thread, while it is busy
        self._results: dict[int, Any] = {}
        self._errors: dict[int, BaseException] = {}
        for number, start in enumerate(self._starts):
            start.acquire()
            threading.Thread(target=self._serve, args=(number,), daemon=True).start()

    def map(self, function: Callable[[int], Result], rows: Iterable[int]) -> list[Result]:
        """Return the results in order. If some raise, raise the error of the first."""
        by_thread: dict[int, list[int]] = {}
        for row in (rows := list(rows)):
            by_thread.setdefault(row % len(self._starts), []).append(row)
        if not by_thread:
            return []
        self._is_idle.acquire()  # a signal may have cut the last call short
        self._function, self._rows, self._results, self._errors = function, dict(by_thread), {}, {}
        for number in by_thread:
            self._starts[number].release()
        with self._is_idle:
            if self._errors:
                raise self._errors[min(self._errors)]
            return [self._results[row] for row in rows]

    def _serve(self, number: int) -> None:
        while self._starts[number].acquire() and (function := self._function):
            for row in self._rows[number]:
                try:
                    self._results[row] = function(row)
                except BaseException as error:
                    self._errors[row] = error
                    break
            with self._counting:
                del self._rows[number]
                if not self._rows:
                    self._is_idle.release()

    def close(self) -> None:
        self._function = None
        for start in self._starts:
            if start.locked():
                start.release()
