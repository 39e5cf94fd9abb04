import shutil
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from briskrl import Trainer, UserError, load_policy
from briskrl.agents import Agent
from tests import tasks
from tests.helpers import Watch, checkpoint_of


def test_predict_takes_one_observation_or_a_batch(fit):
    policy = load_policy(fit(env="Pendulum-v1")["dir"] / "checkpoint.pt")
    batch = np.random.default_rng(0).normal(size=(5, 3))
    actions, state = policy.predict(batch)
    assert (actions.shape, state) == ((5, 1), None)
    assert policy.predict(batch[2])[0] == pytest.approx(actions[2], abs=1e-6)
    assert policy.distribution(batch).mean.numpy() == pytest.approx(actions)
    assert policy.value(batch[2]) == pytest.approx(policy.value(batch)[2], rel=1e-5)
    assert type(policy.value(batch[2])) is float
    drawn = [policy.predict(batch[0], deterministic=False)[0] for _ in range(200)]
    assert all(policy.action_space.contains(action) for action in drawn)
    assert np.std(drawn) > 0.5
    with pytest.raises(UserError, match=r"shape \(4,\), but its space says \(3,\)"):
        policy.predict(np.zeros(4))


def test_draws_follow_the_distribution_and_the_mask(fit):
    policy = load_policy(fit(env=lambda: tasks.Masked(choices=4), learning_rate=1e-2)["dir"])
    masks = np.tile([1, 1, 0, 1], (20_000, 1))
    actions, _ = policy.predict(np.zeros((20_000, 1)), deterministic=False, action_masks=masks)
    probs = policy.distribution([0.0], action_masks=masks[0]).probs.numpy()
    assert probs[2] == 0 and 2 not in actions
    assert np.bincount(actions) / 20_000 == pytest.approx(probs, abs=0.02)


def test_state_is_carried_and_cleared(fit):
    policy = load_policy(fit(recurrent="lstm")["dir"])
    observation = np.ones(4)
    _, state = policy.predict(observation)
    assert policy.value(observation, state) != policy.value(observation)
    assert policy.value(observation, state, episode_start=[True]) == policy.value(observation)


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", [False, "gru"])
def test_sb3_can_evaluate_it(fit, recurrent):
    run = fit(env=tasks.NameIt, num_frames=2048, learning_rate=3e-3, recurrent=recurrent)
    assert evaluate_policy(load_policy(run["dir"]), Monitor(tasks.NameIt())) == (1, 0)


def test_the_actor_neither_sees_nor_needs_the_critics_keys(fit, backend):
    space = spaces.Dict(secret=spaces.Box(-1, 1, (2,)), seen=spaces.Box(-1, 1, (3,)))
    run = fit(env=lambda: tasks.Strict(space), critic_only_keys=["secret"], backend=backend)
    policy = load_policy(run["dir"])
    first, second = ({"seen": np.ones(3), "secret": np.full(2, each)} for each in (-1, 1))
    assert policy.value(first) != policy.value(second)
    probs = [policy.distribution(each).probs for each in (first, second, {"seen": np.ones(3)})]
    assert torch.equal(probs[0], probs[1]) and torch.equal(probs[0], probs[2])


def test_load_path_hands_down_the_agent_and_its_settings(fit):
    first = fit(env=tasks.Task, env_kwargs={"length": 3}, hidden_size=[7], gamma=0.5)
    watch = Watch()
    second = fit(load_path=first["dir"], learning_rate=0, num_frames=128, callbacks=[watch])
    assert (second["frames"], second["train/length"], watch.run.ppo.gamma) == (128, 3, 0.99)
    weights = [checkpoint_of(run["dir"])["agent"]["critic.0.weight"] for run in (first, second)]
    assert torch.equal(*weights)
    assert fit(load_path=first["dir"], env_kwargs={"length": 4})["train/length"] == 4
    with pytest.raises(UserError, match=r"actor\.0\.weight is \[7, 1\] there and \[9, 1\] here"):
        fit(load_path=first["dir"], hidden_size=9)
    with pytest.raises(UserError, match=r"vector\[1\].*vector\[4\]"):
        fit(load_path=first["dir"], env=lambda **_: gym.make("CartPole-v1"))


def test_nothing_is_imported_on_a_checkpoints_word(fit, tmp_path, monkeypatch):
    (tmp_path / "private_env.py").write_text("from tests.tasks import Task\n")
    run = fit(env="private_env:Task")
    del sys.modules["private_env"]
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    alone = shutil.copy(run["dir"] / "checkpoint.pt", tmp_path / "alone.pt")
    assert load_policy(alone).predict([0.0])[0] in (0, 1)
    with pytest.raises(UserError, match="that you have not given"):
        fit(mode="eval", load_path=alone)
    assert "private_env" not in sys.modules
    assert fit(mode="eval", load_path=alone, env="private_env:Task")["eval/return"] == 5


def test_a_subclasss_agent_loads_only_through_that_subclass(fit):
    class Special(Agent):
        pass

    class Mine(Trainer):
        @classmethod
        def build_agent(cls, envs, width=3):
            return Special(envs.layout, actor_widths=[width])

    run = fit(Mine, width=5)
    assert Mine.load_policy(run["dir"]).agent.actor[0].out_features == 5
    with pytest.raises(UserError, match="holds a Special"):
        load_policy(run["dir"])


def test_an_agent_that_is_put_in_a_policys_place_is_the_one_that_acts(fit):
    folder = fit()["dir"]
    policy, other = load_policy(folder), load_policy(folder).agent
    for action in (0, 1):
        other.actor[-1].bias.data[action] += 100 * (1 + action)
        policy.agent = other
        assert policy.predict([0, 0, 0, 0])[0] == action
        assert policy.distribution([0, 0, 0, 0]).probs[action] == 1
