"""The actor that runs on a Dask worker."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from briskrl.cluster.sockets import Messages, Sockets
from briskrl.envs.loaded_code import Code, installation
from briskrl.envs.shared_memory import anonymous_file
from briskrl.envs.worker import GRACE_SECONDS, LocalProcess


class Relay:
    """Its methods are coroutines, so that `send` need not wait for `receive`.

    Args:
        lease: it ends its process if it is not called for so many seconds, as when it is cut off.
    """

    def __init__(self, lease: float) -> None:
        self._installation, memory = installation(), anonymous_file()
        self._process = LocalProcess(memory, spins=False)
        os.close(memory)
        self._sockets, self._reader = Sockets(self._process.connections), ThreadPoolExecutor(1)
        self._called_at, self._is_dismissed = time.monotonic(), threading.Event()
        threading.Thread(target=self._end_in_time, args=(lease,), daemon=True).start()

    async def describe(self) -> Code:
        return self._installation

    async def send(self, messages: Messages) -> None:
        self._sockets.write(messages)

    async def receive(self, patience: float) -> tuple[Messages, str | None]:
        """Return the process's messages, and once it has ended, how."""
        self._called_at = time.monotonic()
        return await asyncio.get_running_loop().run_in_executor(self._reader, self._read, patience)

    def _read(self, patience: float) -> tuple[Messages, str | None]:
        messages = self._sockets.read(patience)
        is_over = not messages and (self._sockets.is_closed or self._process.has_ended())
        return messages, self._process.failure(range(1)).cause if is_over else None

    async def dismiss(self, at_once: bool) -> None:
        if at_once:
            self._process.kill()
        self._is_dismissed.set()

    def _end_in_time(self, lease: float) -> None:
        while not self._is_dismissed.wait(1) and time.monotonic() < self._called_at + lease:
            pass
        self._sockets.hang_up()
        self._process.join(time.monotonic() + GRACE_SECONDS)
