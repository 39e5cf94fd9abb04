"""The trainer's end of a `Relay`: local sockets, whose messages two threads carry through Dask."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from distributed import Client

from briskrl.cluster.relay import Relay
from briskrl.cluster.sockets import Sockets
from briskrl.envs.contract import HostLost, HostRefused, WorkerLost
from briskrl.envs.loaded_code import differences

_START_SECONDS, _LEASE_SECONDS = 20.0, 120.0
Ending = tuple[type[WorkerLost], str]


class RemoteProcess:
    """See `Process`.

    Args:
        host, name: the Dask worker's address, and what messages call it.
        silence: after so many seconds without an answer, the host counts as lost.
        on_end: takes the host, and the kind of its failure.
    """

    def __init__(
        self,
        client: Client,
        host: str,
        name: str,
        silence: float,
        on_end: Callable[[str, type[WorkerLost]], None],
    ) -> None:
        self.host, self.name, self._silence, self._on_end = host, name, silence, on_end
        pairs = [[Connection(end.detach()) for end in socket.socketpair()] for _ in range(3)]
        self.connections = [near for near, _ in pairs]
        self._sockets = Sockets([far for _, far in pairs])
        self._patience = min(1.0, silence / 4)  # of each call of `receive`
        self._called_at = self._blocked_at = 0.0
        self._ending: Ending | None = None
        self._is_killed, self._ending_lock = False, threading.Lock()
        self._thread = threading.Thread(target=self._run, args=(client,), daemon=True)
        self._thread.start()

    @property
    def in_touch_since(self) -> float:
        now = time.monotonic()
        return now if now - self._called_at > 2 * self._patience else self._blocked_at

    def _run(self, client: Client) -> None:
        try:
            future = client.submit(
                Relay, _LEASE_SECONDS, actor=True, workers=[self.host], pure=False
            )
            with client.as_current():
                relay = future.result(max(self._silence, _START_SECONDS))
            if found := differences(relay.describe().result(self._silence)):
                self.refuse(found)
        except (ImportError, AttributeError, SyntaxError) as error:
            self._end(HostRefused, f"{self.name} cannot run briskrl ({error}).")
            return
        except Exception as error:  # Dask has many for a worker that is gone
            self._end(HostLost, self._about_loss(error))
            return
        threading.Thread(target=self._send, args=(relay, future), daemon=True).start()
        self._receive(relay)

    def _receive(self, relay: Any) -> None:
        try:
            while not self._ending:
                self._blocked_at = self.in_touch_since  # the last call may have been late
                self._called_at = time.monotonic()
                messages, ending = relay.receive(self._patience).result(self._silence)
                self._sockets.write(messages)
                if ending:
                    self._end(WorkerLost, f"on {self.name}, {ending}")
        except Exception as error:
            self._end(HostLost, self._about_loss(error))

    def _send(self, relay: Any, future: Any) -> None:
        try:
            while not (self._ending or self._sockets.is_closed):
                if messages := self._sockets.read(1):
                    relay.send(messages).result(self._silence)
        except Exception as error:
            self._end(HostLost, self._about_loss(error))
        with suppress(Exception):
            relay.dismiss(self._is_killed).result(self._silence)
        self._thread.join(self._silence)  # the actor lives as long as its future
        with suppress(Exception):
            future.release()

    def _about_loss(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"{self.name} has not answered for {self._silence:g} seconds."
        return f"{self.name} is gone."

    def _end(self, kind: type[WorkerLost], cause: str) -> None:
        with self._ending_lock:
            if self._ending:
                return
            self._on_end(self.host, kind)
            self._ending = kind, cause
        self._sockets.hang_up()

    def refuse(self, found: list[str]) -> None:
        self._end(HostRefused, f"{self.name} is refused: it has another {'; '.join(found)}.")

    def has_ended(self) -> bool:
        return self._ending is not None

    def failure(self, indices: range) -> WorkerLost:
        kind, cause = self._ending or (HostLost, f"{self.name} is gone.")
        return kind(indices, cause)

    def kill(self) -> None:
        self._is_killed = True

    def join(self, deadline: float) -> None:
        if not self._ending:
            self._thread.join(max(0, deadline - time.monotonic()))
