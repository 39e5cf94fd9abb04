"""A cache of machine code that is damaged, or cannot be written, costs time and never the run."""

import os
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from briskrl.backends.tape.native import library
from tests.helpers import ROOT

_LOAD = "from briskrl.backends.tape.native.library import address_of; address_of('play')"


def has_compiled(folder, before="", **options):
    environment = {**os.environ, "BRISKRL_CACHE_DIR": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", before + _LOAD]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    return b"compiling" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("damage", [lambda _: b"", lambda saved: saved[:-9] + b"x" + saved[-8:]])
def test_a_damaged_file_is_compiled_again_once(tmp_path, damage):
    assert has_compiled(tmp_path / "cache")
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [has_compiled(tmp_path / "cache") for _ in range(2)] == [True, False]


@pytest.mark.slow
def test_the_code_of_another_system_is_not_loaded(tmp_path):
    triple = "b.get_process_triple().split('-')[0] + '-unknown-freebsd'"
    elsewhere = f"import llvmlite.binding as b; t = {triple}; b.get_process_triple = lambda: t; "
    assert has_compiled(tmp_path, elsewhere) and has_compiled(tmp_path)


@pytest.mark.slow
def test_a_full_disk_leaves_nothing_that_is_loaded_later(tmp_path):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    assert has_compiled(tmp_path / "cache", preexec_fn=fill)
    assert [has_compiled(tmp_path / "cache") for _ in range(2)] == [True, False]


def test_threads_that_start_together_share_an_entry_points_definition(monkeypatch):
    """A function whose definition had been freed would crash the process."""
    barrier, address = threading.Barrier(2), library.address_of("serve_from_python")
    monkeypatch.setattr(library, "address_of", lambda _: (barrier.wait(10), address)[1])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(library._definition, ["first used by two"] * 2)
    assert first is second
