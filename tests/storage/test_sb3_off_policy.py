"""The zips of SB3's DQN, SAC, TD3 and DDPG."""

import base64
import json
import pickle
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from briskrl import UserError, load_policy, train
from tests import tasks
from tests.helpers import QUICK, checkpoint_of

BOX = spaces.Box(1, 5, (2, 3))
CHOICES = spaces.Discrete(4)
BOUNDED = spaces.Box(np.float32([-1, 2]), np.float32([3, 2.5]))
SETTINGS = {key: value for key, value in QUICK.items() if key != "ppo_epoch"}
SETTINGS |= {"num_envs": 1, "rollout_steps": 4, "backend": "torch"}


def env_for(kind, observations=BOX):
    return partial(tasks.Strict, observations, CHOICES if kind is DQN else BOUNDED)


def saved_model(kind, env, policy="MlpPolicy", frames=12, options=None, **arguments):
    arguments |= {"buffer_size": 20, "learning_starts": 4, "batch_size": 4, "seed": 0}
    options = {"net_arch": [8]} | (options or {})
    model = kind(policy, env, policy_kwargs=options, device="cpu", **arguments)
    (model.learn(frames) if frames else model).save("model")
    return model


@torch.no_grad()
def values_of(model, observations):
    tensor = model.policy.obs_to_tensor(observations)[0]
    if isinstance(model, DQN):
        return model.q_net(tensor).max(dim=1).values.numpy()
    actions = model.policy._predict(tensor, deterministic=True)
    return torch.cat(model.critic(tensor, actions), dim=1).min(dim=1).values.numpy()


def assert_same(policy, model, raw, seen=None, unit=1):
    seen = raw if seen is None else seen
    actions, values = model.predict(seen, deterministic=True)[0], values_of(model, seen)
    assert values.std() > 1e-4
    np.testing.assert_allclose(policy.predict(raw)[0], actions, rtol=0, atol=2e-6)
    np.testing.assert_allclose(policy.value(raw), unit * values, rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("kind", "observations", "options"),
    [
        (DQN, BOX, {"net_arch": [7, 5], "activation_fn": torch.nn.Tanh}),
        (DQN, spaces.Discrete(9), {"net_arch": []}),
        (SAC, BOX, {"net_arch": {"pi": [7, 3], "qf": [5]}, "n_critics": 11}),
        (SAC, spaces.MultiDiscrete([3, 4]), {"net_arch": [], "n_critics": 1}),
        (TD3, BOX, {"net_arch": {"pi": [], "qf": [4] * 6}, "activation_fn": torch.nn.ELU}),
        (DDPG, spaces.MultiBinary(4), {"net_arch": {"pi": [6], "qf": []}}),
    ],
)
def test_a_loaded_policy_acts_and_values_as_sb3s_did(kind, observations, options, capsys):
    model = saved_model(kind, env_for(kind, observations)(), options=options)
    assert_same(load_policy("model"), model, np.array([observations.sample() for _ in range(30)]))
    assert ("shows no VecNormalize" in capsys.readouterr().err) == (observations is BOX)


@pytest.mark.parametrize("kind", [DQN, SAC])
def test_vec_normalize_comes_from_its_file(kind, capsys):
    envs = VecNormalize(DummyVecEnv([env_for(kind)]), clip_obs=1.2)
    model = saved_model(kind, envs)
    envs.save("statistics.pkl")
    raw = np.array([BOX.sample() for _ in range(30)])
    policy = load_policy("model", vec_normalize_path="statistics.pkl")
    assert_same(policy, model, raw, envs.normalize_obs(raw), envs.ret_rms.var**0.5)
    assert not capsys.readouterr().err
    with pytest.raises(UserError, match="was trained under VecNormalize"):
        load_policy("model")


@pytest.mark.parametrize(
    ("kind", "shape", "features", "is_shared"),
    [(DQN, (44, 36, 3), 512, None), (SAC, (2, 36, 44), 24, False), (TD3, (36, 44, 1), 24, True)],
)
def test_a_cnn_policy_acts_as_it_did(kind, shape, features, is_shared):
    images = spaces.Box(0, 255, shape, np.uint8, seed=0)
    options = {"features_extractor_kwargs": {"features_dim": features}}
    options |= {} if is_shared is None else {"share_features_extractor": is_shared}
    env = env_for(kind, images)
    model = saved_model(kind, env(), "CnnPolicy", frames=0, options=options)
    observations = np.array([images.sample() // dimming for dimming in (1, 2, 4, 30)])
    assert_same(load_policy("model.zip"), model, observations)
    if kind is TD3:  # on the environment's own images, whose channels come last
        settings = {"replay_buffer": {"size": 50, "start": 50}, "num_frames": 4}
        summary = train(**SETTINGS | settings, env=env, load_path="model.zip")
        assert_same(load_policy(summary["log_dir"]), model, observations)


def test_epsilon_the_temperature_and_the_noise_are_kept():
    saved_model(DQN, env_for(DQN)(), exploration_final_eps=0.125)
    assert load_policy("model").agent.epsilon == 0.125
    model = saved_model(SAC, env_for(SAC)(), ent_coef="auto_0.3")
    assert load_policy("model").agent.log_temperature == model.log_ent_coef
    for fixed in (0.2, 0):
        saved_model(SAC, env_for(SAC)(), frames=0, ent_coef=fixed)
        logarithm = load_policy("model").agent.log_temperature
        assert logarithm.isfinite() and logarithm.exp().item() == pytest.approx(fixed)
    noise = NormalActionNoise(np.zeros(2), np.full(2, 0.25))
    saved_model(TD3, DummyVecEnv([env_for(TD3)] * 2), action_noise=noise)
    assert load_policy("model").agent.action_noise == 0.25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "is_named"), [(DQN, False), (SAC, True), (TD3, False), (DDPG, False)]
)
def test_a_zip_is_evaluated_trained_on_and_resumed(kind, is_named, capsys):
    name, task = kind.__name__.lower(), "CartPole-v1" if kind is DQN else "Pendulum-v1"
    model = saved_model(kind, task)
    env, total = model.get_env(), 0
    env.seed(3)
    observation, is_over = env.reset(), False
    while not is_over:
        observation, reward, is_over, _ = env.step(
            model.predict(observation, deterministic=True)[0]
        )
        total += reward.item()
    source = SETTINGS | {"env": task, "load_path": "model.zip"}
    source |= {"algorithm": name} if is_named else {}
    summary = train(**source, mode="eval", eval_seeds=[3], eval_deterministic=True)
    assert summary["eval/return"] == pytest.approx(total, rel=1e-4)

    source |= {"replay_buffer": {"size": 100, "start": 8}, "minibatch_size": 4, "log_dir": "run"}
    train(**source | {"num_frames": 16})
    assert "replay_buffer.size" not in capsys.readouterr().err  # as a change from the zip's run
    assert train(**source | {"num_frames": 24})["replay_buffer/updates"] > 0
    settings = checkpoint_of("run")["settings"]
    assert (settings["algorithm"], settings["hidden_size"]) == (name, [8])


@pytest.mark.parametrize("kind", [PPO, DQN])
def test_a_preset_leaves_a_zips_networks_and_normalisation(kind):
    envs = VecNormalize(DummyVecEnv([env_for(DQN)]))
    model = kind("MlpPolicy", envs, policy_kwargs={"net_arch": [8]}, device="cpu", seed=0)
    model.save("model")
    envs.save("statistics.pkl")
    source = {"load_path": "model.zip", "vec_normalize_path": "statistics.pkl", "log_dir": "run"}
    source |= SETTINGS | {"env": env_for(DQN), "experiment": f"sb3_{kind.__name__.lower()}"}
    for frames in (8, 16):
        assert train(**source | {"num_frames": frames, "minibatch_size": 4})["frames"] == frames
    settings = checkpoint_of("run")["settings"]
    assert (settings["hidden_size"], settings["normalize_obs"]) == ([8], True)
    assert settings["max_grad_norm"] == model.max_grad_norm


class Mine(FlattenExtractor):
    pass


@pytest.mark.parametrize(
    ("kind", "arguments", "cause"),
    [
        (SAC, {"use_sde": True}, "SAC with gSDE"),
        (DQN, {"options": {"features_extractor_class": Mine}}, "features_extractor_class is Mine"),
    ],
)
def test_what_has_no_counterpart_is_refused(kind, arguments, cause):
    saved_model(kind, env_for(kind, BOX)(), frames=0, **arguments)
    with pytest.raises(UserError, match=f"Cannot load .*model.zip: .*{cause}"):
        load_policy("model.zip")


def replace_entries(**pickles):
    with zipfile.ZipFile("model.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    entries = {key: {":serialized:": base64.b64encode(x).decode()} for key, x in pickles.items()}
    with zipfile.ZipFile("model.zip", "w") as archive:
        for name, content in files.items():
            is_data = name == "data"
            archive.writestr(
                name, json.dumps(json.loads(content) | entries) if is_data else content
            )


@pytest.mark.parametrize(("package", "name"), [("qrdqn", "QRDQNPolicy"), ("tqc", "CnnPolicy")])
def test_sb3_contribs_policies_are_refused(package, name):
    saved_model(DQN, env_for(DQN)(), frames=0)
    replace_entries(policy_class=f"csb3_contrib.{package}.policies\n{name}\n.".encode())
    with pytest.raises(UserError, match=f"its policy is {name} of sb3_contrib.{package}"):
        load_policy("model.zip")


def test_no_pickle_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    saved_model(TD3, env_for(TD3)(), frames=0)
    replace_entries(action_noise=pickle.dumps(Trap()))
    load_policy("model.zip")
    assert not (tmp_path / "sprung").exists()
