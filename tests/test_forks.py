"""A forked process cannot be told from a new one by what the tests rely on."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.forks import WORKERS

SCRIPT = """
import atexit, os, sys
atexit.register(print, "at exit", file=sys.stderr)
print(__name__, sys.argv, sys.path, os.getcwd(), os.environ["GIVEN"], "HOME" in os.environ)
print(os.getppid(), os.getpgrp() == os.getpid(), sorted(os.listdir("/dev/fd")), input())
os.write(int(sys.argv[1]), b"passed")
sys.exit(3)
"""
PIPES = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)


def test_it_sees_and_gives_what_a_new_process_does():
    Path("code").mkdir()
    Path("code/mine.py").write_text(SCRIPT)
    reader, writer = os.pipe()
    options = {"env": {"GIVEN": "yes", "PYTHONPATH": os.path.abspath("code")}, "process_group": 0}
    for words in (["code/mine.py"], ["-m", "mine"], ["-P", "-m", "mine"]):
        command, found = [sys.executable, *words, str(writer)], []
        for popen in (subprocess.Popen, WORKERS.popen):
            process = popen(command, pass_fds=[writer], text=True, **options, **PIPES)
            found.append((*process.communicate("typed"), process.returncode))
            assert process.returncode == 3 and os.read(reader, 9) == b"passed", found
        assert found[0] == found[1]
    os.close(reader)
    os.close(writer)


def test_a_signal_ends_it():
    Path("waits.py").write_text("input()")
    with WORKERS.popen([sys.executable, "waits.py"], **PIPES) as process:
        assert process.poll() is None
        process.terminate()
        assert process.wait() == -signal.SIGTERM
