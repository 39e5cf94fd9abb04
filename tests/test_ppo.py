import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from briskrl import Callback, UserError
from briskrl.agents import Output
from briskrl.backends.contract import Batch, LossSettings
from briskrl.networks.distributions import ActionDistribution
from briskrl.ppo import ppo_loss
from tests.helpers import Watch, checkpoint_of


def test_the_loss_by_hand():
    class Fixed:
        def __call__(self, *_):
            policy = ActionDistribution(torch.zeros(2, 2), (2,), None, None)
            return Output(policy, torch.tensor([1.0, 1.0]), None)

        def auxiliary_loss(self):
            return 0.0

    old = {"log_probs": torch.tensor([0.25, 1.0]).log(), "values": torch.tensor([0.0, 0.0])}
    targets = {"advantages": torch.tensor([1.0, 1.0]), "returns": torch.tensor([2.0, -1.0])}
    batch = Batch({}, None, None, torch.zeros(2, 1), slice(None), **old, **targets)
    loss, statistics = ppo_loss(Fixed(), batch, LossSettings(0.2, 0.5, 0.1, 2.0, False))
    # The ratios are 2 and 0.5. The clipped value, 0.5, is worse only for the first sample.
    expected = {"policy": -0.85, "value": (1.5**2 + 2**2) / 2, "entropy": math.log(2)}
    expected |= {"approx_kl": 0.25, "clip_fraction": 1}
    assert {name: value.item() for name, value in statistics.items()} == pytest.approx(expected)
    assert loss.item() == pytest.approx(-0.85 + 6.25 - 0.1 * math.log(2))


def sb3_name(name):
    if name == "log_std":
        return name
    network, layer, kind = name.split(".")
    if layer == "4":
        return f"{'action_net' if network == 'actor' else 'value_net'}.{kind}"
    return f"mlp_extractor.{'policy' if network == 'actor' else 'value'}_net.{layer}.{kind}"


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "a2c"])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_whole_update_equals_sb3s(fit, backend, env, algorithm, monkeypatch):
    """SB3 gets our weights, steps and order of minibatches, and computes everything else itself."""

    class Before(Watch):
        def on_rollout(self, run, rollouts):
            self.weights = copy.deepcopy(run.agent.state_dict())
            self.rollouts = copy.deepcopy(rollouts)
            self.generator = copy.deepcopy(run.ppo.generator)

    before = Before()
    settings = {"num_frames": 1, "ppo_epoch": 4, "minibatch_size": 48, "entropy_coef": 0.01}
    settings |= {"normalize_obs": False, "normalize_reward": False, "learning_rate": 1e-2}
    if algorithm == "a2c":
        settings |= {"ppo_epoch": 1, "minibatch_size": 128, "learning_rate": 7e-4}
    run = fit(env=env, algorithm=algorithm, backend=backend, callbacks=[before], **settings)

    envs = DummyVecEnv([lambda: gym.make(env)] * 4)
    options = {"n_epochs": 4, "batch_size": 48, "ent_coef": 0.01, "learning_rate": 1e-2}
    if algorithm == "a2c":
        model = sb3.A2C("MlpPolicy", envs, n_steps=32, device="cpu", ent_coef=0.01)
    else:
        with pytest.warns(UserWarning, match="truncated mini-batch"):
            model = sb3.PPO("MlpPolicy", envs, n_steps=32, device="cpu", **options)
    model.set_logger(Logger(None, []))
    model.policy.load_state_dict({sb3_name(name): each for name, each in before.weights.items()})
    ours, observations = before.rollouts, before.rollouts.observations["vector"]
    assert not ours.truncated.any()
    with torch.no_grad():
        for t in range(32):
            actions = ours.actions[t] if env == "Pendulum-v1" else ours.actions[t, :, 0]
            values, log_probs, _ = model.policy.evaluate_actions(observations[t], actions)
            steps = (observations[t], actions, ours.rewards[t], ours.starts[t])
            model.rollout_buffer.add(*(each.numpy() for each in steps), values, log_probs)
        last_values = model.policy.predict_values(observations[-1])
    model.rollout_buffer.compute_returns_and_advantage(last_values, ours.starts[-1].numpy())

    def our_order(count):
        rows = before.generator.permutation(count)
        return rows % 4 * 32 + rows // 4  # SB3 lays a rollout out by environment, and we by step

    monkeypatch.setattr(np.random, "permutation", our_order)
    model.train()

    theirs, logged = model.policy.state_dict(), model.logger.name_to_value
    for name, weight in checkpoint_of(run["dir"])["agent"].items():
        assert (weight - before.weights[name]).abs().max() > 3e-4
        torch.testing.assert_close(weight, theirs[sb3_name(name)], rtol=0, atol=3e-5)
    if algorithm == "a2c":
        assert run["loss/value"] == pytest.approx(logged["train/value_loss"], rel=1e-3)
        return
    assert run["loss/clip_fraction"] > 0.05
    for name, key in [("policy", "policy_gradient_loss"), ("value", "value_loss")]:
        assert run[f"loss/{name}"] == pytest.approx(logged[f"train/{key}"], rel=1e-3)
    assert run["loss/entropy"] == pytest.approx(-logged["train/entropy_loss"], rel=1e-4)
    for name in ("clip_fraction", "explained_variance"):
        assert run[f"loss/{name}"] == pytest.approx(logged[f"train/{name}"], abs=1e-4)


def steps_taken(run):
    return checkpoint_of(run["dir"])["optimizer"]["state"]["actor.0.weight"]["step"].item()


def test_target_kl_ends_the_update_before_the_step_that_exceeds_it(fit, backend):
    settings = {"num_frames": 1, "ppo_epoch": 10, "learning_rate": 1e-2, "backend": backend}
    assert steps_taken(fit(**settings)) == 20
    assert steps_taken(fit(target_kl=1e-5, **settings)) == 1


def test_num_minibatches_is_the_number_of_steps(fit):
    assert steps_taken(fit(num_frames=1, ppo_epoch=1, num_minibatches=5)) == 5


def test_a_shared_trunk_learns_and_the_critic_keeps_a_rate_of_its_own(fit, backend):
    settings = {"algorithm": "a2c", "shared_layers": 1, "backend": backend, "num_frames": 256}
    start, end = (
        checkpoint_of(fit(learning_rate=rate, critic_learning_rate=0, **settings)["dir"])["agent"]
        for rate in (0, 1e-3)
    )
    moved = {name.partition(".")[0] for name in start if not torch.equal(start[name], end[name])}
    assert moved - {"obs_normalizer", "reward_normalizer"} == {"trunk", "actor"}
    with pytest.raises(UserError, match=r"shared_layers=2, but the networks begin \[64, 64\]"):
        fit(shared_layers=2, critic_hidden_size=32)


def test_a_loss_that_is_not_finite_never_reaches_the_weights(fit, backend, tmp_path):
    class Poison(Watch):
        def on_rollout(self, run, rollouts):
            if run.frames == 384:
                rollouts.values[3] = 1e30

    poison = Poison()
    with pytest.raises(UserError, match=r"not finite in: .*value"):
        fit(backend=backend, callbacks=[poison], save_interval=128, log_dir=tmp_path / "a")
    assert all(each.isfinite().all() for each in poison.run.agent.parameters())
    assert checkpoint_of(tmp_path / "a")["frames"] == 256


def test_the_normalisers_hold_the_moments_of_all_that_was_seen(fit):
    class Seen(Callback):
        def __init__(self):
            self.observations, self.returns, self.running = [], [], np.zeros(4)

        def on_rollout(self, run, rollouts):
            self.agent = run.agent
            if not self.observations:
                self.start = copy.deepcopy(run.agent.obs_normalizer)
            self.observations.append(rollouts.observations["vector"][:-1].flatten(0, 1).clone())
            for rewards, starts in zip(rollouts.rewards, rollouts.starts, strict=False):
                self.running = 0.99 * self.running * ~starts.numpy() + rewards.numpy()
                self.returns.append(self.running)

    seen = Seen()
    fit(callbacks=[seen])
    samples, start, end = (
        torch.cat(seen.observations).double(),
        seen.start,
        seen.agent.obs_normalizer,
    )
    count = start.count + 512
    mean = (start.count * start.mean + samples.sum(0)) / count
    square = (start.count * (start.variance + start.mean**2) + samples.square().sum(0)) / count
    torch.testing.assert_close((end.count, end.mean, end.variance), (count, mean, square - mean**2))
    assert seen.agent.reward_normalizer.unit.item() == pytest.approx(np.std(seen.returns), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "noise"),
    [({}, 0.05), ({"normalize_reward": False}, 0), ({"advantage_noise": 0.5}, 0.5)],
)
def test_advantages_that_are_only_noise_are_not_magnified(fit, settings, noise):
    watch = Watch()
    fit(num_frames=1, backend="torch", callbacks=[watch], **settings)
    run = watch.run
    batch = run.rollouts.batch(torch.arange(2), 0, None)

    def push(size):
        """The policy loss's slope in an old log probability, at a ratio of 1."""
        policy = run.agent(batch.observations, batch.state, batch.starts).policy
        old = policy.log_prob(batch.actions).detach().requires_grad_()
        own = batch._replace(log_probs=old, advantages=torch.tensor([size, -size]))
        loss = ppo_loss(run.agent, own, run.ppo.settings)[1]["policy"]
        return torch.autograd.grad(loss, old)[0][0].item()

    for size in (1e-3, 10.0):
        share = 2 * size**2 / (2 * size**2 + noise**2)
        assert push(size) == pytest.approx(share / math.sqrt(2) / 2, rel=1e-4)
