"""Faults in a user's own parts are named, and what a part adds to a method is recorded."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from briskrl import Agent, Callback, Trainer, UserError, load_policy
from briskrl.networks.distributions import ActionDistribution
from briskrl.studies.groups import group_results
from briskrl.studies.results import find_results
from examples.reinforce import Reinforce, ReinforceTrainer
from tests import tasks
from tests.envs.quirks import Target
from tests.helpers import checkpoint_of, have_same_weights


def with_agent(agent_class):
    class Own(Trainer):
        @classmethod
        def build_agent(cls):
            return super().build_agent(agent_class=agent_class)

    return Own


@pytest.mark.parametrize("method", ["log_prob", "mode"])
def test_a_wrong_shape_is_named_before_it_can_broadcast(fit, method):
    def widened(self, *arguments):
        return getattr(ActionDistribution, method)(self, *arguments)[:, None]

    class Wide(Agent):
        def build_distribution(self, features, mask):
            kind = type("Wide", (ActionDistribution,), {method: widened})
            return kind(self.actor(features), (2,), None, mask)

    with pytest.raises(UserError, match=rf"Wide: for 3 rows, {method}\(.*\) is \(3, 1"):
        fit(with_agent(Wide), backend="torch")


def test_options_that_an_agent_does_not_hand_on_are_not_recorded(fit, capsys):
    class Forgetful(Agent):
        def __init__(self, layout, activation, **_):
            super().__init__(layout)

    run = fit(with_agent(Forgetful), layer_norm=True, activation="relu")
    assert "nothing uses layer_norm:" in capsys.readouterr().err
    assert "layer_norm: true" not in (run["dir"] / "config.yaml").read_text()


class Bonus(Callback):
    def __init__(self, weight=0.1):
        self.weight, self.network = weight, torch.nn.Linear(4, 1).requires_grad_(False)

    def on_rollout(self, run, rollouts):
        rollouts.rewards += self.weight * self.network(rollouts.observations["vector"][1:])[..., 0]


def test_an_intrinsic_reward_is_seeded_compared_apart_and_missed_on_a_resume(fit, capsys, tmp_path):
    first, second = (fit(callbacks=[Bonus], name=name)["dir"] for name in "ab")
    assert have_same_weights(first, second)
    fit(callbacks=[Bonus(2.0)])
    fit(callbacks=[Bonus(3.0)])
    assert len(group_results(find_results([tmp_path]), "train/return")) == 3
    fit(log_dir=first, num_frames=640, callbacks=[])
    assert "other code for: the callback Bonus" in capsys.readouterr().err


def test_a_callback_of_sb3s_is_refused_as_such(fit):
    with pytest.raises(UserError, match="a callback of SB3's"):
        fit(callbacks=[CheckpointCallback(1, ".")])


def test_a_learner_updates_in_train_mode(fit, monkeypatch):
    modes = []
    monkeypatch.setattr(
        Reinforce, "update", lambda self, _: modes.append(self.agent.training) or {}
    )
    fit(ReinforceTrainer, eval_interval=128)
    assert modes == [True] * 4


def test_a_run_keeps_a_hooks_old_default(fit):
    seen = []

    def trainer(default):
        class Weighted(Trainer):
            @classmethod
            def build_ppo(cls, weight: float = default):
                seen.append(weight)
                return super().build_ppo()

        return Weighted

    folder = fit(trainer(1.0))["dir"]
    for frames in (640, 768):
        fit(trainer(2.0), log_dir=folder, num_frames=frames)
    assert seen == [1, 1, 1]


def test_an_environment_object_with_other_arguments_is_noticed(fit):
    folder = fit(env=gym.make("Pendulum-v1", g=10), num_envs=1)["dir"]
    assert fit(env=gym.make("Pendulum-v1", g=10), num_envs=1, log_dir=folder)["frames"] == 512
    with pytest.raises(UserError, match="other code for: env"):
        fit(env=gym.make("Pendulum-v1", g=2), num_envs=1, log_dir=folder)


@pytest.mark.parametrize("kind", ["squashed", "beta"])
def test_fine_tuning_reaches_the_new_bounds(fit, kind):
    narrow = fit(env=lambda: Target(-1, 1), action_distribution=kind)["dir"]
    wide = fit(env=lambda: Target(-10, 10), load_path=narrow)["dir"]
    assert checkpoint_of(wide)["agent"]["action_bounds.reach"] == 10


FROZEN = {"learning_rate": 0, "normalize_obs": False, "load_partial": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spaces_", "stacks", "before", "after"),
    [
        (
            (spaces.Box(0, 9, (2,)), spaces.Box(0, 9, (3,))),
            (2, 2),
            [[1, 2], [3, 4]],
            [[1, 2, 9], [3, 4, 8]],
        ),
        ((spaces.Box(0, 9, (2,)),) * 2, (2, 3), [[1, 2], [3, 4]], [[9, 8], [1, 2], [3, 4]]),
        ((spaces.Box(0, 9, (2,)),) * 2, (1, 2), [1, 2], [[9, 8], [1, 2]]),
        ((spaces.MultiDiscrete([3, 3]), spaces.MultiDiscrete([4, 3])), (1, 1), [2, 1], [2, 1]),
    ],
)
def test_a_partial_load_matches_inputs_by_frame_and_entry(fit, spaces_, stacks, before, after):
    def settings(number):
        def make():
            return tasks.Strict(observation_space=spaces_[number], action_space=spaces.Discrete(2))

        return {"env": make, "frame_stack": stacks[number]}

    old = fit(**settings(0), normalize_obs=False)["dir"]
    new = fit(**settings(1), load_path=old, **FROZEN)["dir"]
    assert load_policy(new).value(after) == pytest.approx(load_policy(old).value(before), abs=1e-5)


def test_a_partial_load_finds_the_layers_among_new_layer_norms(fit):
    old = fit(num_layers=3, normalize_obs=False)["dir"]
    new = fit(load_path=old, layer_norm=True, **FROZEN)["dir"]
    layers = [
        [x for x in load_policy(run).agent.actor if hasattr(x, "in_features")] for run in (old, new)
    ]
    assert all(torch.equal(a.weight, b.weight) for a, b in zip(*layers, strict=True))


def test_a_zip_that_sb3_trained_on_stacked_frames_loads_with_frame_stack(fit):
    model = PPO("MlpPolicy", VecFrameStack(make_vec_env("Pendulum-v1"), 4), device="cpu")
    model.save("model.zip")
    run = fit(env="Pendulum-v1", frame_stack=4, load_path="model.zip", learning_rate=0)
    frames = np.random.default_rng(0).random((4, 3), np.float32)
    expected = model.predict(frames.ravel(), deterministic=True)[0]
    np.testing.assert_allclose(load_policy(run["dir"]).predict(frames)[0], expected, atol=1e-6)
