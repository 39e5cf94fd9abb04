import gc
import itertools
import os
import subprocess
import sys
from types import SimpleNamespace

import absl.logging
import pytest
import torch

from briskrl import Trainer
from briskrl.envs import worker
from briskrl.errors import forget_notices
from tests.forks import PYTHONPATH, TRAINERS, WORKERS
from tests.helpers import QUICK


def pytest_configure():
    torch.set_num_threads(1)  # the tests share the cores, and waiting threads spin
    # When Hydra configures logging, absl (OpenSpiel's and TensorBoard's) closes the stream that was
    # stderr at its import, unless it still is. That would be pytest's capture.
    absl.logging.get_absl_handler().python_handler.setStream(sys.__stderr__)


def pytest_collection_finish():
    gc.freeze()  # the imported libraries hold no garbage, and searching them is slow
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Work in an empty folder, with wandb offline, and with `tests.tasks` importable anywhere."""
    forget_notices()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("XDG_STATE_HOME", f"{tmp_path}-state")  # each test is a new user
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # processes then start sooner
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    # Not in /dev/shm, which a test in another process may be watching for leaks.
    monkeypatch.setenv("JOBLIB_TEMP_FOLDER", str(tmp_path.parent))
    monkeypatch.setattr(os, "fsync", lambda _: None)  # only a power cut would show a difference


def _fork_workers_from(server, monkeypatch):
    server.start()
    forking = SimpleNamespace(**vars(subprocess) | {"Popen": server.popen})
    monkeypatch.setattr(worker, "subprocess", forking)


@pytest.fixture(autouse=True)
def _forked_workers(_isolated, monkeypatch):
    """Fork the environments' workers. Those of a trainer in another process start anew."""
    _fork_workers_from(WORKERS, monkeypatch)


@pytest.fixture
def torch_in_workers(_forked_workers, monkeypatch):
    """For a test whose environment or trainer would make each worker import torch."""
    _fork_workers_from(TRAINERS, monkeypatch)


@pytest.fixture(params=["fused", "torch"])
def backend(request):
    return request.param


@pytest.fixture(params=[0, 2], ids=["no workers", "workers"])
def num_workers(request):
    return request.param


@pytest.fixture(params=[("fused", 2), ("torch", 0)], ids=["fused with workers", "torch without"])
def pairing(request):
    """Each backend and each place of the environments once, as settings."""
    return dict(zip(("backend", "num_workers"), request.param, strict=True))


@pytest.fixture
def fit(tmp_path):
    """Train with small settings in a new folder. The summary gains that folder, as "dir"."""
    numbers = itertools.count()

    def fit(trainer=Trainer, **settings):
        settings = {**QUICK, "log_dir": tmp_path / f"run{next(numbers)}", **settings}
        return trainer.train(**settings) | {"dir": settings["log_dir"]}

    return fit
