"""A fault in the kernels' cache costs a compilation, and nothing else."""

import resource
import runpy
from pathlib import Path

import pytest

SOURCE = """
from briskrl.backends.fused.jit import kernel

@kernel
def double(number):
    return 2 * number
"""


@pytest.fixture
def is_compiled(tmp_path):
    """Call the kernel as a new process would, and tell whether that had to compile it."""
    (tmp_path / "doubling.py").write_text(SOURCE)

    def is_compiled():
        double = runpy.run_path(str(tmp_path / "doubling.py"), run_name=__name__)["double"]
        assert double(21) == 42
        return bool(double.stats.cache_misses)

    return is_compiled


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("kind", ["nbi", "nbc"])
def test_a_damaged_file_is_compiled_again_once(is_compiled, kind, kept):
    assert is_compiled() and not is_compiled()
    (path,) = Path("__pycache__").glob(f"*.{kind}")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert is_compiled() and not is_compiled()


def test_without_room_the_kernel_still_runs_and_is_cached_later(is_compiled):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        was_compiled = is_compiled()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert was_compiled and not list(Path("__pycache__").glob("*.nb*"))
    assert is_compiled() and not is_compiled()
