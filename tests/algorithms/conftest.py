import itertools

import pytest

from briskrl import Trainer
from briskrl.settings.layers import merge

SMALL = {
    "hidden_size": 16,
    "minibatch_size": 16,
    "replay_buffer": {"size": 500, "start": 64},
    "num_frames": 400,
    "num_workers": 0,
    "num_threads": 1,
    "eval_interval": None,
    "use_wandb": False,
    "html_report": False,
    "device": "cpu",
}
OWN = {
    "dqn": {"env": "CartPole-v1", "dqn": {"target_interval": 10, "epsilon_frames": 500}},
    "r2d1": {
        "env": "CartPole-v1",
        "recurrent_size": 16,
        "r2d1": {"burn_in": 2, "sequence_length": 4},
        "dqn": {"target_interval": 10, "epsilon_frames": 500},
    },
    **{name: {"env": "Pendulum-v1", "max_episode_steps": 30} for name in ("sac", "td3", "ddpg")},
}
OWN["sac"]["replay_buffer"] = {"updates_per_frame": 1}


def small(algorithm, **settings):
    return merge(merge(SMALL, OWN[algorithm]), {"algorithm": algorithm, **settings})


@pytest.fixture
def learn(tmp_path):
    """Train with small settings in a new folder. The summary gains that folder, as "dir"."""
    numbers = itertools.count()

    def learn(algorithm, trainer=Trainer, **settings):
        settings = small(algorithm, **{"log_dir": tmp_path / f"learnt{next(numbers)}"} | settings)
        return trainer.train(**settings) | {"dir": settings["log_dir"]}

    return learn
