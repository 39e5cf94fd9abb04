"""One end of a worker's connections, read and written as numbered messages."""

import os
import socket
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, wait

Messages = list[tuple[int, bytes]]  # each with the number of its connection


class Sockets:
    """Each connection is written by a thread of its own, as a full one must hold up no other."""

    def __init__(self, connections: list[Connection]) -> None:
        self._connections = connections
        self._writers = [ThreadPoolExecutor(1) for _ in connections]
        self.is_closed = False  # by the other end

    def read(self, patience: float) -> Messages:
        """Return all that has come, or wait so long for something."""
        messages: Messages = []
        while not self.is_closed and (
            ready := wait(self._connections, 0 if messages else patience)
        ):
            for number, connection in enumerate(self._connections):
                try:
                    if connection in ready:
                        messages.append((number, connection.recv_bytes()))
                except (EOFError, OSError):
                    self.is_closed = True
        return messages

    def write(self, messages: Iterable[tuple[int, bytes]]) -> None:
        for number, message in messages:
            with suppress(RuntimeError):  # it has been closed
                self._writers[number].submit(self._connections[number].send_bytes, message)

    def hang_up(self) -> None:
        """Let the other end read what has been written, and then find the connections closed."""
        for writer, connection in zip(self._writers, self._connections, strict=True):
            with suppress(RuntimeError):
                writer.submit(_shut_down, connection)
            writer.shutdown(wait=False)


def _shut_down(connection: Connection) -> None:
    """Another thread may be reading, so its descriptor stays open until it is collected."""
    with socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)
