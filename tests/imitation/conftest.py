import itertools

import gymnasium as gym
import numpy as np
import pytest

from briskrl import train
from tests.algorithms.conftest import learn  # noqa: F401
from tests.helpers import QUICK
from tests.imitation.tasks import demonstrate


@pytest.fixture(autouse=True)
def _own_minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.fixture
def balancing(tmp_path):
    env = gym.make("CartPole-v1", max_episode_steps=50)
    return demonstrate(tmp_path / "pole.npz", env, lambda seen: int(seen[-1][2:].sum() > 0), 4)


@pytest.fixture
def swinging(tmp_path):
    env = gym.make("Pendulum-v1", max_episode_steps=30)
    return demonstrate(tmp_path / "swing.npz", env, lambda seen: np.tanh(seen[-1][2:]), 4)


@pytest.fixture
def clone(tmp_path):
    """As `fit`, with algorithm=bc."""
    numbers = itertools.count()

    def clone(dataset, **settings):
        small = {key: value for key, value in QUICK.items() if key != "ppo_epoch"}
        small |= {"minibatch_size": 32, "log_dir": tmp_path / f"clone{next(numbers)}"}
        settings = small | {"hidden_size": 16} | settings
        return train(algorithm="bc", dataset=dataset, **settings) | {"dir": settings["log_dir"]}

    return clone
