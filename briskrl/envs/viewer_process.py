"""The parent's handle on the viewer. It needs only pipes, so it works on any system."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import cloudpickle


class ViewerProcess:
    def __init__(self) -> None:
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "briskrl.envs.viewer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": path},
        )
        self._messenger = ThreadPoolExecutor(1)

    def show(self, *arguments: object) -> Future[float | str]:
        """Pass these to `viewer.show`. The result is the episode's return, or why it failed."""
        return self._messenger.submit(self._ask, cloudpickle.dumps(arguments))

    def _ask(self, request: bytes) -> float | str:
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            answer: float | str = pickle.load(self.process.stdout)
        except (EOFError, OSError, ValueError):
            return f"the viewer's process ended with status {self.process.wait()}."
        return answer

    def close(self) -> None:
        self.process.kill()
        self._messenger.shutdown()
        with suppress(OSError):
            self.process.communicate()
