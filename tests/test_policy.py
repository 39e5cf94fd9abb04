import copy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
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


def is_on_the_tape(policy):
    return all(call.tape() is not None for call in policy._calls.values())


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "Pendulum-v1", "action_distribution": "squashed", "observe_previous_action": True},
        {"recurrent": "lstm"},
        {"env": "Blackjack-v1"},
    ],
)
def test_one_observation_is_played_on_the_tape_as_a_batch_is_in_pytorch(fit, settings):
    policy, state = load_policy(fit(num_frames=1, **settings)["dir"]), None
    space = policy.observation_space
    space.seed(0)
    for step in range(6):
        one, start = space.sample(), step == 3
        pair = concatenate(space, [one, one], create_empty_array(space, 2))
        both = None if state is None else np.vstack([state, state])
        expected, after = policy.predict(pair, both, start)
        value = policy.value(pair, both, start)[0]
        assert policy.value(one, state, start) == pytest.approx(value, rel=1e-4, abs=1e-5)
        action, state = policy.predict(one, state, start)
        assert action == pytest.approx(expected[0], abs=1e-5) and action in policy.action_space
        assert state is None or state == pytest.approx(after[:1], abs=1e-5)
    assert is_on_the_tape(policy)


@pytest.mark.parametrize(
    "change",
    [
        lambda agent: agent.actor[-1].bias.data.add_(0.5),
        lambda agent: setattr(agent.actor[-1].bias, "data", torch.ones(1)),
        lambda agent: agent.actor.append(torch.nn.Softplus()),
        lambda agent: agent.actor.register_forward_hook(lambda _, __, output: output + 0.5),
        lambda agent: agent.obs_normalizer.merge(torch.full((1000, 3), 9.0)),
    ],
)
def test_a_loaded_policy_follows_a_change_to_its_agent(fit, change):
    policy, observation = load_policy(fit(env="Pendulum-v1", num_frames=1)["dir"]), np.ones(3)
    before, _ = policy.predict(observation)
    assert policy.predict(observation)[0] == before
    change(policy.agent)
    expected = policy.predict(np.ones((2, 3)))[0][0]
    assert (
        policy.predict(observation)[0] == pytest.approx(expected, abs=1e-6) and before != expected
    )


def test_a_loaded_policy_follows_a_number_that_keeps_changing(fit):
    policy = load_policy(fit(env="Pendulum-v1", num_frames=1)["dir"])
    policy.agent.actor[1] = layer = torch.nn.LeakyReLU()
    for slope in (0.1, 0.5, 0.9, 2.0, 3.0):
        layer.negative_slope = slope
        expected = policy.predict(np.ones((2, 3)))[0][0]
        assert policy.predict(np.ones(3))[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [True, False])
def test_evaluation_on_the_tape_agrees_with_pytorch_and_follows_training(fit, deterministic):
    own = {"env": "Pendulum-v1", "eval_steps": 20, "eval_deterministic": deterministic}
    watch = Watch()
    trained = fit(**own, recurrent="gru", eval_interval=256, learning_rate=1e-2, callbacks=[watch])
    assert all(tape() for _, tape in watch.run.suites.on_tape._tapes.values())
    assert watch.run.suites.on_tape._tapes
    again = {"mode": "eval", "load_path": trained["dir"] / "checkpoint.pt", **own}
    assert fit(**again)["eval/return"] == trained["eval/return"]
    in_pytorch = fit(**again, backend="torch")["eval/return"]
    assert in_pytorch == pytest.approx(trained["eval/return"], rel=1e-5)


def test_calls_share_nothing_across_threads_or_copies(fit):
    policy = load_policy(fit(env="Pendulum-v1", num_frames=1)["dir"])
    observations = np.random.default_rng(0).normal(size=(2000, 3))
    with pytest.raises(UserError, match="not finite"):
        policy.predict(np.full(3, np.nan))
    expected = [policy.predict(each)[0] for each in observations]
    assert len(np.unique(expected)) > 1000
    with ThreadPoolExecutor(4) as threads:
        assert [action for action, _ in threads.map(policy.predict, observations)] == expected
    twin = copy.deepcopy(policy)
    policy.agent.actor[-1].bias.data.add_(0.5)
    assert twin.predict(observations[0])[0] == expected[0] != policy.predict(observations[0])[0]
