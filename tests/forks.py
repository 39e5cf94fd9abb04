"""Start Python processes from a server that has done their imports, which take most of their time.

Such a process is a real child of its caller, with the caller's folder, environment and descriptors.
A test of what happens at start-up, or of what gets imported, needs `subprocess.Popen` instead.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import os
import runpy
import socket
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds, sendfds
from pathlib import Path

# The checkout, and then wherever the dependencies may have been put.
PYTHONPATH = os.pathsep.join(
    filter(None, [str(Path(__file__).parent.parent), os.getenv("PYTHONPATH")])
)
_CAN_ADOPT = sys.platform == "linux"
_PR_SET_CHILD_SUBREAPER = 36


def _adopt_orphans(adopts):
    assert ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(adopts), 0, 0, 0) == 0


class Server:
    """A process that has imported these modules, with these environment variables."""

    def __init__(self, *modules, **variables):
        self._modules, self._variables = modules, variables
        self._process, self._lock = None, threading.Lock()

    def start(self):
        if self._process or not _CAN_ADOPT:
            return
        self._socket, theirs = socket.socketpair()
        self._connection = Connection(os.dup(self._socket.fileno()))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno()), *self._modules],
                pass_fds=[theirs.fileno()],
                env=os.environ | self._variables | {"PYTHONPATH": PYTHONPATH},
            )
        atexit.register(self._stop)

    def _stop(self):
        self._process.kill()
        self._process.wait()

    def popen(self, command, **options):
        """As `subprocess.Popen`, for `python [-P] script ...` and `python [-P] -m module ...`."""
        if not _CAN_ADOPT:
            return subprocess.Popen(command, **options)
        return _Forked(self, command, **options)

    def fork(self, request, descriptors):
        """Return the new process's id. `descriptors` maps its numbers to this process's."""
        with self._lock:
            self.start()
            _adopt_orphans(True)
            try:
                self._connection.send((request, list(descriptors)))
                sendfds(self._socket, list(descriptors.values()))
                return self._connection.recv()
            finally:
                _adopt_orphans(False)


class _Forked(subprocess.Popen):
    def __init__(
        self, server, command, *, env=None, pass_fds=(), process_group=None, text=None, **streams
    ):
        assert command[0] == sys.executable and streams.keys() <= {"stdin", "stdout", "stderr"}
        self._server, self._passed = server, pass_fds
        self._request = {
            "words": list(map(str, command[1:])),
            "environment": dict(os.environ if env is None else env),
            "folder": os.getcwd(),
            "cores": os.sched_getaffinity(0),
            "group": process_group,
        }
        super().__init__(command, text=text, **streams)

    def _execute_child(self, *arguments):
        pipes = arguments[10:16]  # both ends of stdin, stdout and stderr, or -1
        ends = pipes[0], pipes[3], pipes[5]
        descriptors = {number: number if end == -1 else end for number, end in enumerate(ends)}
        self.pid = self._server.fork(self._request, descriptors | {n: n for n in self._passed})
        self._child_created = True
        self._close_pipe_fds(*pipes)


def _serve(descriptor):
    """Return only in a new process, with its request."""
    with socket.socket(fileno=descriptor) as caller, Connection(os.dup(descriptor)) as connection:
        while True:
            try:
                request, numbers = connection.recv()
            except EOFError:
                sys.exit()
            received = recvfds(caller, len(numbers))
            reader, writer = os.pipe()
            # The process in between ends at once, and so leaves its child to the caller.
            if not (between := os.fork()):
                between = os.getpid()
                if child := os.fork():
                    if request["group"] is not None:
                        os.setpgid(child, request["group"])
                    os.sched_setaffinity(child, request["cores"])
                    os.write(writer, str(child).encode())
                    os._exit(0)
                os.close(reader)
                os.close(writer)
                while os.getppid() == between:
                    time.sleep(0.001)
                return request, dict(zip(numbers, received, strict=True))
            for each in (writer, *received):
                os.close(each)
            with open(reader) as answer:
                child = int(answer.read())
            os.waitpid(between, 0)
            connection.send(child)


def _renumber(descriptors):
    aside = {n: fcntl.fcntl(x, fcntl.F_DUPFD, max(descriptors) + 1) for n, x in descriptors.items()}
    for each in descriptors.values():
        os.close(each)
    for number, each in aside.items():
        os.dup2(each, number)
        os.close(each)


def _run(words, environment):
    """Do what the interpreter does with its arguments."""
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["numpy"].random.seed()
    sys.path[:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    importlib.invalidate_caches()
    if words[0] == "-P":
        words = words[1:]
    else:
        sys.path.insert(0, str(Path.cwd() if words[0] == "-m" else Path(words[0]).resolve().parent))
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


def _main(descriptor, *modules):
    for module in ("numpy", *modules):
        importlib.import_module(module)
    gc.freeze()
    request, descriptors = _serve(int(descriptor))
    _renumber(descriptors)
    os.chdir(request["folder"])
    _run(request["words"], request["environment"])


TRAINERS = Server("briskrl.trainer", "torch._dynamo", "torch.distributed.launcher")
WORKERS = Server("briskrl.envs.shard", "briskrl.envs.services", OPENBLAS_NUM_THREADS="1")

if __name__ == "__main__":
    _main(*sys.argv[1:])
