import warnings
from contextlib import contextmanager

import pytest
import torch

from briskrl import devices
from tests.algorithms.conftest import learn  # noqa: F401
from tests.devices import simulated
from tests.imitation.conftest import balancing, clone  # noqa: F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames and item.path.parent.name == "devices":
            item.add_marker("cuda")


@pytest.fixture
def device():
    """Name this machine's accelerator, or failing that the simulated one."""
    if real := devices.accelerator():
        yield real.type
    else:
        with simulated.switched_on():
            yield simulated.NAME


@pytest.fixture
def accelerator(device):
    """For what only the simulated one can show."""
    if device != simulated.NAME:
        pytest.skip("PyTorch takes one kind of accelerator, and this machine has a real one")
    return simulated.accelerator


@pytest.fixture
def waits(device):
    """Return a context manager, whose list gains an entry each time the host waits."""
    functions = torch.get_device_module(device)
    if not hasattr(functions, "set_sync_debug_mode"):
        pytest.skip("this device does not tell")

    @contextmanager
    def waits():
        found = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            functions.set_sync_debug_mode("warn")
            try:
                yield found
            finally:
                functions.set_sync_debug_mode("default")
        found += [each for each in caught if "called a synchronizing" in str(each.message)]

    return waits
