"""A model under generated spaces and wrappers takes, step for step, the actions it took in SB3."""

import collections
import random
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import stable_baselines3 as sb3
import torch
import yaml
from gymnasium import spaces
from stable_baselines3.common import vec_env

from briskrl import UserError, load_policy, train

QUIET = {"use_wandb": False, "html_report": False, "num_threads": 1, "num_workers": 0}
FAR, GRID = spaces.Box(90, 110, (3,)), spaces.Box(-1, 4, (2, 3))
PICTURE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
OBSERVATIONS = {
    "vector": FAR,
    "grid": GRID,
    "small picture": spaces.Box(0, 255, (5, 4, 3), np.uint8),
    "picture": PICTURE,
    "channels first": spaces.Box(0, 255, (2, 36, 40), np.uint8),
    "boxes": spaces.Dict(collections.OrderedDict(z=FAR, a=GRID)),
    "picture and box": spaces.Dict(camera=PICTURE, state=FAR),
    "mixture": spaces.Dict(a=spaces.Discrete(3), b=FAR, c=spaces.MultiBinary(2)),
}
BOXES = [spaces.Box(-2, 3, (2,)), spaces.Box(-4, 4, (2,), np.int64)]
ACTIONS = {"PPO": BOXES, "A2C": BOXES, "DQN": [spaces.Discrete(9)], "SAC": BOXES, "TD3": BOXES}
STEPS = 4


class Script(gym.Env):
    """Every episode shows the same observations, and notes its actions."""

    def __init__(self, observations, actions, taken):
        self.observation_space, self.action_space, self.taken = observations, actions, taken
        observations.seed(0)
        self.shown = [observations.sample() for _ in range(STEPS + 1)]

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return self.shown[0], {}

    def step(self, action):
        self.actions.append(np.array(action, float))
        if is_over := len(self.actions) == STEPS:
            self.taken[:] = self.actions
        return self.shown[len(self.actions)], 1.0, is_over, False, {}


def drawn(seed):
    choose = random.Random(seed).choice
    name, algorithm = list(OBSERVATIONS)[seed % len(OBSERVATIONS)], choose(list(ACTIONS))
    orders = [("stack",), ("normalize", "stack"), ("stack", "normalize")]
    if name == "mixture":
        orders = [("normalize",), ()]
    elif "picture" in name or name == "channels first":
        orders = orders if name == "picture and box" else [("stack",), ()]
    order = orders[seed // len(OBSERVATIONS) % len(orders)]
    if order == ("normalize", "stack"):  # under which SB3 cannot fill a replay buffer
        algorithm = choose(["PPO", "A2C"])
    return name, algorithm, choose(ACTIONS[algorithm]), order


def saved_model(name, algorithm, make, order):
    """Return it with its environments, and the settings that load it."""
    envs, settings = vec_env.DummyVecEnv([make]), {}
    for wrapper in order:
        if wrapper == "stack":
            envs, settings["frame_stack"] = vec_env.VecFrameStack(envs, 3), 3
        else:
            keys = {"picture and box": ["state"], "mixture": ["b"]}.get(name)
            envs = normalized = vec_env.VecNormalize(envs, clip_obs=1.5, norm_obs_keys=keys)
    is_dict = isinstance(OBSERVATIONS[name], spaces.Dict)
    has_cnn = name in ("picture", "channels first")
    policy = "MultiInputPolicy" if is_dict else "CnnPolicy" if has_cnn else "MlpPolicy"
    own = {"n_steps": 8} if algorithm in ("PPO", "A2C") else {"buffer_size": 20}
    own |= {"batch_size": 8, "n_epochs": 1} if algorithm == "PPO" else {}
    model = getattr(sb3, algorithm)(policy, envs, policy_kwargs={"net_arch": [8]}, seed=0, **own)
    model.learn(8)
    with torch.no_grad():
        if algorithm in ("PPO", "A2C"):
            model.policy.action_net.weight *= 100
    model.save("model")
    if "normalize" in order:
        normalized.training, settings["vec_normalize_path"] = False, "statistics.pkl"
        normalized.save("statistics.pkl")
    return model, envs, settings


def raw_inputs(make, order):
    """Return what SB3's wrappers make of an episode, but for any normalisation."""
    envs = vec_env.DummyVecEnv([make])
    envs = vec_env.VecFrameStack(envs, 3) if "stack" in order else envs
    seen = [deepcopy(envs.reset())]
    return seen + [deepcopy(envs.step([envs.action_space.sample()])[0]) for _ in range(STEPS - 1)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_it_acts_as_it_did(seed):
    name, algorithm, actions, order = drawn(seed)
    taken = []

    def make():
        return Script(OBSERVATIONS[name], actions, taken)

    model, envs, settings = saved_model(name, algorithm, make, order)
    seen = envs.reset()
    for _ in range(STEPS):
        seen, *_ = envs.step(model.predict(seen, deterministic=True)[0])
    expected = np.array(taken)

    def assert_same(found):
        np.testing.assert_allclose(np.reshape(found, expected.shape), expected, atol=2e-3)
        taken.clear()

    taken.clear()
    common = QUIET | {"env": make, "backend": "torch", "eval_episodes": 1}
    train(**common, **settings, mode="eval", load_path="model.zip")
    assert_same(taken)
    if seed % 2:
        frozen = {"learning_rate": 0, "freeze_normalizer": True, "num_envs": 1, "rollout_steps": 4}
        frozen |= {} if algorithm in ("PPO", "A2C") else {"replay_buffer": {"size": 99}}
        tuned = train(**common | frozen, **settings, load_path="model.zip", num_frames=4)
        taken.clear()
        train(**common, mode="eval", load_path=tuned["log_dir"])
        assert_same(taken)
    settings.pop("frame_stack", None)
    policy, inputs = load_policy("model.zip", **settings), raw_inputs(make, order)
    assert_same([policy.predict(each)[0] for each in inputs])
    if seed in (8, 13):
        train(**QUIET, **settings, mode="export", load_path="model.zip")
        session = onnxruntime.InferenceSession("policy.onnx")
        named = (
            {f"observation.{k}": x for k, x in each.items()}
            if isinstance(each, dict)
            else {"observation": each}
            for each in inputs
        )
        assert_same(
            [session.run(["action"], {k: x.astype("f4") for k, x in y.items()}) for y in named]
        )


def pendulum(algorithm, frames=None):
    envs = normalized = vec_env.VecNormalize(vec_env.DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    envs = vec_env.VecFrameStack(envs, frames) if frames else envs
    return algorithm("MlpPolicy", envs, policy_kwargs={"net_arch": [4]}).learn(5), normalized


@pytest.mark.parametrize(
    ("model", "statistics"),
    [
        ("run/Pendulum-v1.zip", "run/Pendulum-v1/vecnormalize.pkl"),
        ("run/best_model.zip", "run/Pendulum-v1/vecnormalize.pkl"),
        ("rl_model_5_steps.zip", "rl_model_vecnormalize_5_steps.pkl"),
    ],
)
def test_the_statistics_are_found_where_they_are_left(model, statistics):
    trained, normalized = pendulum(sb3.TD3)
    Path(statistics).parent.mkdir(parents=True, exist_ok=True)
    trained.save(model), normalized.save(statistics)
    seen = np.float32([0.6, 0.8, 3])
    expected, _ = trained.predict(normalized.normalize_obs(seen), deterministic=True)
    np.testing.assert_allclose(load_policy(model).predict(seen)[0], expected, atol=1e-5)


def test_the_zoos_files_name_the_environment_and_its_frames(capsys):
    trained, normalized = pendulum(sb3.A2C, frames=2)
    trained.save("sb3-Pendulum.zip"), normalized.save("vec_normalize.pkl")
    for name, content in (("config", {"frame_stack": 2}), ("args", {"env": "Pendulum-v1"})):
        Path(f"{name}.yml").write_text(yaml.dump(collections.OrderedDict(content)))
    assert train(**QUIET, mode="eval", load_path="sb3-Pendulum.zip", eval_episodes=1)["eval/return"]
    assert "vec_normalize.pkl" in capsys.readouterr().err


def test_integers_load_unless_sb3_has_cut_their_normalised_values():
    def make():
        return Script(spaces.Box(-1, 4, (2, 3), np.int64), BOXES[0], [])

    order = "stack", "normalize"
    model, envs, _ = saved_model("grid", "A2C", make, order)
    policy = load_policy("model.zip", vec_normalize_path="statistics.pkl")
    expected, _ = model.predict(envs.reset(), deterministic=True)
    np.testing.assert_allclose(policy.predict(raw_inputs(make, order)[0])[0], expected, atol=2e-3)
    saved_model("grid", "A2C", make, order[::-1])
    with pytest.raises(UserError, match="cut its normalised values to whole numbers"):
        load_policy("model.zip", vec_normalize_path="statistics.pkl")


def test_what_would_act_otherwise_is_refused():
    trained, normalized = pendulum(sb3.A2C, frames=2)
    trained.save("model.zip"), normalized.save("statistics.pkl")
    common = QUIET | {"mode": "eval", "load_path": "model.zip", "env": "Pendulum-v1"}
    with pytest.raises(UserError, match="trained under VecNormalize"):
        train(**common)
    with pytest.raises(UserError, match="set frame_stack=2"):
        train(**common, vec_normalize_path="none")
    own = {"env": trained.get_env(), "frame_stack": 1}
    with pytest.raises(UserError, match="would be applied again"):
        train(**common | own, vec_normalize_path="statistics.pkl")
    assert train(**common | own, vec_normalize_path="none", eval_episodes=1)["eval/return"]
