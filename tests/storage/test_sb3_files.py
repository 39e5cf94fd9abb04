import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from briskrl import UserError, load_policy
from tests import tasks
from tests.helpers import checkpoint_of

BOX = spaces.Box(-3, 5, (2, 3))


def saved_model(env, policy="MlpPolicy", **options):
    model = PPO(policy, env, n_steps=64, n_epochs=1, seed=0, device="cpu", **options).learn(64)
    with torch.no_grad():
        model.policy.action_net.weight *= 100
    model.save("model")
    return model


@pytest.mark.parametrize(
    ("observations", "actions", "options"),
    [
        (BOX, spaces.Box(-0.2, 0.3, (2,)), {"net_arch": {"pi": [7], "vf": [5, 4]}}),
        (BOX, spaces.MultiBinary(3), {"activation_fn": torch.nn.ReLU}),
        (spaces.Discrete(9), spaces.Discrete(4), {"net_arch": []}),
        (spaces.MultiDiscrete([3, 4]), spaces.MultiDiscrete([2, 5]), {}),
    ],
)
def test_a_loaded_policy_acts_as_sb3s_did(observations, actions, options):
    envs = DummyVecEnv([lambda: tasks.Strict(observations, actions)])
    is_normalized = observations is BOX
    envs = VecNormalize(envs, clip_obs=1.2) if is_normalized else envs
    model = saved_model(envs, policy_kwargs=options)
    raw = seen = np.array([observations.sample() for _ in range(50)])
    settings, unit = {}, 1
    if is_normalized:
        envs.save("statistics.pkl")
        seen, unit = envs.normalize_obs(raw), envs.ret_rms.var**0.5
        settings = {"vec_normalize_path": "statistics.pkl"}
    policy = load_policy("model", **settings)
    expected = model.predict(seen, deterministic=True)[0]
    np.testing.assert_allclose(policy.predict(raw)[0], expected, atol=1e-5)
    values = model.policy.predict_values(torch.tensor(seen)).detach().flatten().numpy()
    np.testing.assert_allclose(policy.value(raw), unit * values, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"log_std_init": -2, "activation_fn": torch.nn.GELU},
        {"full_std": False, "squash_output": True},
        {"use_expln": True, "log_std_init": 0.5, "net_arch": []},
    ],
)
def test_a_model_with_gsde_has_the_same_distribution(options, fit):
    model = saved_model("Pendulum-v1", use_sde=True, sde_sample_freq=4, policy_kwargs=options)
    observations = np.random.default_rng(0).uniform(-1, 1, (20, 3)).astype(np.float32)
    policy = load_policy("model.zip")
    expected = model.predict(observations, deterministic=True)[0]
    np.testing.assert_allclose(policy.predict(observations)[0], expected, atol=1e-5)
    ours = policy.distribution(observations).base_dist
    theirs = model.policy.get_distribution(torch.tensor(observations)).distribution
    torch.testing.assert_close(getattr(ours, "base_dist", ours).scale, theirs.scale)
    settings = checkpoint_of(fit(env="Pendulum-v1", load_path="model.zip")["dir"])["settings"]
    assert (settings["exploration"], settings["gsde_interval"]) == ("gsde", 4)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((44, 52, 3), {}),
        ((2, 52, 44), {"features_extractor_kwargs": {"features_dim": 24}, "net_arch": [8]}),
    ],
)
def test_a_cnn_policy_acts_as_it_did_on_the_environments_own_images(shape, options, fit):
    images = spaces.Box(0, 255, shape, np.uint8, seed=0)

    def env():
        return tasks.Strict(images, spaces.Box(-9, 9, (2,)))

    model = saved_model(env(), "CnnPolicy", policy_kwargs=options)
    observations = np.array([images.sample() for _ in range(5)])
    expected = model.predict(observations, deterministic=True)[0]
    assert expected.std(axis=0).min() > 1e-3
    tuned = fit(env=env, load_path="model.zip", learning_rate=0, num_frames=1, backend="torch")
    for policy in (load_policy("model.zip"), load_policy(tuned["dir"])):
        np.testing.assert_allclose(policy.predict(observations)[0], expected, atol=1e-4)
        np.testing.assert_allclose(policy.predict(observations[0])[0], expected[0], atol=1e-4)


def test_a_zip_is_evaluated_trained_on_and_resumed(fit):
    envs = VecNormalize(DummyVecEnv([lambda: gym.make("CartPole-v1")]))
    model = saved_model(envs)
    envs.save("statistics.pkl")
    source = {"load_path": "model.zip", "vec_normalize_path": "statistics.pkl"}
    env, steps, is_over = gym.make("CartPole-v1"), 0, False
    observation, _ = env.reset(seed=3)
    while not is_over:
        action, _ = model.predict(envs.normalize_obs(observation), deterministic=True)
        observation, _, terminated, truncated, _ = env.step(action)
        steps, is_over = steps + 1, terminated or truncated
    assert fit(mode="eval", eval_seeds=[3], **source)["eval/return"] == steps
    with pytest.raises(UserError, match="trained under VecNormalize"):
        load_policy("model.zip")
    folder = fit(**source)["dir"]
    assert fit(log_dir=folder, num_frames=640, **source)["backend"] == "fused"


def test_what_has_no_counterpart_is_refused_and_no_pickle_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    saved_model("Pendulum-v1", policy_kwargs={"activation_fn": torch.nn.Mish})
    with pytest.raises(UserError, match="its activation is Mish"):
        load_policy("model.zip")
    saved_model("Pendulum-v1")
    Path("trap.pkl").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(UserError, match="is not a VecNormalize"):
        load_policy("model.zip", vec_normalize_path="trap.pkl")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
def test_sb3s_evaluate_policy_takes_our_policy(fit):
    run = fit(env=tasks.Remember, recurrent="gru", num_frames=12_000, learning_rate=3e-3)
    envs = DummyVecEnv([tasks.Remember] * 3)
    assert evaluate_policy(load_policy(run["dir"]), envs, n_eval_episodes=30) == (1, 0)
