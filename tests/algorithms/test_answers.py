"""Each algorithm finds the known answers of tiny tasks."""

import numpy as np
import pytest
import torch

from briskrl import Callback, load_policy
from briskrl.algorithms.dqn import project
from briskrl.algorithms.r2d1 import rescale, unscale
from briskrl.networks.distributions import EpsilonGreedy
from examples.bit_flipping import BitFlipping
from tests.algorithms.tasks import Endless, Flash, Locked, Target
from tests.tasks import Remember

FAST = {"learning_rate": 1e-2, "schedule": {"learning_rate": "linear"}}
EVERY_FRAME = {"updates_per_frame": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("dqn", {"replay_buffer": EVERY_FRAME | {"n_step": 2, "priority": 0.6}}),
        ("dqn", {"replay_buffer": EVERY_FRAME, "normalize_reward": True, "num_envs": 3}),
        ("dqn", {"replay_buffer": EVERY_FRAME, "dqn": {"atoms": 11, "value_range": [0, 5]}}),
        ("r2d1", {"replay_buffer": {"updates_per_frame": 0.5, "n_step": 2}}),
        ("td3", {"env_kwargs": {"continuous": True}, "td3": {"tau": 0.2}}),
        (
            "sac",
            {
                "env_kwargs": {"continuous": True},
                "sac": {"tau": 0.2, "temperature": 1e-6, "learn_temperature": False},
            },
        ),
    ],
)
def test_a_time_limit_is_bootstrapped_in_the_rewards_own_units(learn, algorithm, settings):
    summary = learn(algorithm, env=Endless, gamma=0.5, num_frames=800, **FAST, **settings)
    assert summary["backend"] == "fused"
    assert load_policy(summary["dir"]).value(np.zeros(1)) == pytest.approx(2, abs=0.1)


def test_a_termination_is_not_bootstrapped(learn):
    own = {"env": Endless, "env_kwargs": {"terminates": True}, "dqn": {"dueling": True}}
    summary = learn("dqn", **own, gamma=0.5, num_frames=1000, replay_buffer=EVERY_FRAME, **FAST)
    values = load_policy(summary["dir"]).value(np.arange(3.0)[:, None])
    assert values == pytest.approx([1.75, 1.5, 1], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "own"),
    [("sac", {"sac": {"critic_layer_norm": True, "temperature": 0.1}}), ("td3", {}), ("ddpg", {})],
)
def test_actions_are_scaled_to_the_bounds(learn, algorithm, own):
    sizes = {"num_frames": 1500, "hidden_size": 32, "replay_buffer": {"start": 300, "size": 4000}}
    summary = learn(algorithm, env=Target, **sizes, **FAST | {"learning_rate": 5e-3}, **own)
    actions, _ = load_policy(summary["dir"]).predict(np.array([[0.0], [1.0]]))
    assert actions.ravel() == pytest.approx([300, 700], abs=40)


def test_masks_hold_in_acting_in_targets_and_in_values(learn):
    own = {"normalize_obs": False, "replay_buffer": EVERY_FRAME, "num_frames": 2000}
    policy = load_policy(learn("dqn", env=Locked, **own, **FAST)["dir"])
    first, locked = np.zeros(1), np.full(1, 0.1)
    assert policy.value(locked, action_masks=[1, 1]) > 2  # so a target that read it would be off
    assert policy.value(locked, action_masks=[1, 0]) == pytest.approx(0, abs=0.2)
    assert policy.value(first, action_masks=[1, 0]) == pytest.approx(0, abs=0.2)
    assert policy.value(first, action_masks=[1, 1]) == pytest.approx(5, abs=0.2)


@pytest.mark.slow
def test_r2d1_remembers_what_dqn_cannot(learn):
    common = {"env": Remember, "num_frames": 2400, "eval_interval": 10**6, "eval_episodes": 30}
    memory = {"r2d1": {"sequence_length": 8}, "replay_buffer": {"updates_per_frame": 0.25}}
    assert learn("r2d1", **common, **memory, **FAST)["eval/return"] == 1
    assert learn("dqn", **common, **FAST)["eval/return"] < 0.8


def test_stacked_pictures_are_stored_once_and_learnt_from(learn):
    class Look(Callback):
        def on_start(self, run):
            assert run.learner.replay_buffer.ring.slots.tensors["image0"].shape == (500, 4, 4, 1)

    passes = {"eval_interval": 10**6, "eval_episodes": 20, "callbacks": [Look()]}
    summary = learn("dqn", env=Flash, frame_stack=2, num_frames=800, learning_rate=3e-3, **passes)
    assert summary["eval/return"] == 1


@pytest.mark.slow
def test_hindsight_solves_what_plain_replay_does_not(learn):
    common = {"env": BitFlipping, "env_kwargs": {"bits": 10}, "num_frames": 6000, "gamma": 0.9}
    common |= {"hidden_size": [128], "minibatch_size": 64, "learning_rate": 3e-3}
    common |= {"eval_interval": 10**6, "eval_episodes": 20, "dqn": {"target_interval": 50}}
    buffer = {"size": 10_000, "n_step": 1, "updates_per_frame": 0.25}
    assert learn("dqn", **common, replay_buffer=buffer | {"hindsight": 4})["eval/success"] > 0.8
    assert learn("dqn", **common, replay_buffer=buffer)["eval/success"] < 0.3


def test_a_crash_stays_terminal_in_hindsight(learn):
    class Crashing(BitFlipping):
        def step(self, action):
            observation, reward, *_ = super().step(action)
            return observation, reward, True, False, {}

        def compute_terminated(self, achieved, desired, info):
            return False

        def compute_reward(self, achieved, desired, info):
            return -np.ones(len(achieved))

    own = {"replay_buffer": EVERY_FRAME | {"hindsight": 4}, "env_kwargs": {"bits": 2}}
    summary = learn("dqn", env=Crashing, num_frames=600, **own, **FAST)
    assert summary["loss/q_value"] == pytest.approx(-1, abs=0.1)


def test_the_projection_is_the_papers_equation():
    generator = torch.Generator().manual_seed(0)
    support = torch.linspace(-2, 3, 6)
    chances = torch.rand(20, 6, generator=generator).softmax(dim=1)
    returns = torch.randn(20, 6, generator=generator) * 3
    returns[0] = support
    expected = torch.zeros(20, 6)
    for row, atom in np.ndindex(20, 6):
        distances = (returns[row, atom].clamp(-2, 3) - support).abs()
        expected[row] += chances[row, atom] * (1 - distances).clamp(0, 1)
    torch.testing.assert_close(project(chances, returns, support), expected)


def test_value_rescaling_is_the_papers_and_inverts():
    values = torch.tensor([-1e4, -3.0, -1e-4, 0, 1e-6, 0.5, 1e5])
    exact = values.double()
    expected = exact.sign() * ((exact.abs() + 1).sqrt() - 1) + 1e-3 * exact
    torch.testing.assert_close(rescale(values), expected.float(), rtol=1e-5, atol=0)
    torch.testing.assert_close(unscale(rescale(values)), values, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("epsilon", "shares"), [(0, [0, 1, 0, 0]), (0.6, [0.2, 0.6, 0, 0.2])])
def test_epsilon_greedy_draws_legal_actions_at_their_rates(epsilon, shares):
    q_values, mask = torch.tensor([[1.0, 2, 9, 0]] * 1000), torch.tensor([True, True, False, True])
    policy = EpsilonGreedy(q_values, torch.tensor(epsilon), mask.expand(1000, 4))
    actions = policy.sample(torch.arange(1000.0)[:, None] / 1000).long().ravel()
    assert (actions.bincount(minlength=4) / 1000).tolist() == pytest.approx(shares, abs=0.002)
    assert policy.mode().unique().tolist() == [1] and policy.entropy().isfinite().all()
