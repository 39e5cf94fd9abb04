"""Every kind of environment keeps the one step contract."""

import importlib.util
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from briskrl import Trainer, UserError
from briskrl.policy import Policy
from tests import tasks
from tests.helpers import Watch, arguments, run_cli, run_forked, summary_of
from tests.tasks import Three


class OnTensors:
    """A batch of `Three`, written in torch as a GPU simulator would be."""

    single_observation_space, single_action_space = Three.observation_space, Three.action_space

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device

    def reset(self, seed=None):
        self.steps = torch.zeros(self.num_envs, 1, device=self.device)
        return self.steps, {}

    def step(self, actions):
        assert actions.shape == (self.num_envs,) and actions.device == self.steps.device
        final = self.steps + 1
        over, self.steps = final[:, 0] == 3, final % 3
        info = {"final_obs": final, "steps": final[:, 0], "early": 1.5 + 0 * final[:, 0]}
        return self.steps, torch.ones_like(final[:, 0]), torch.zeros_like(over), over, info


class Ancient:
    """The interface from before gym 0.22, with no base class."""

    def __init__(self):
        import gym as old

        self.inner = Three()
        self.observation_space = old.spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = old.spaces.Discrete(2)

    def seed(self, seed):
        self.last_seed = seed

    def reset(self):
        assert self.last_seed is not None
        return self.inner.reset()[0]

    def step(self, action):
        observation, reward, _, truncated, info = self.inner.step(action)
        return (
            observation,
            reward,
            truncated,
            info | ({"TimeLimit.truncated": True} if truncated else {}),
        )


def sync(mode):
    return lambda num_envs: SyncVectorEnv([Three] * num_envs, autoreset_mode=mode)


SOURCES = {
    "class": {"env": Three},
    "workers": {"env": Three, "num_workers": 2},
    "old gym": {"env": Ancient},
    "dummy by config": {"env": Three, "vec_env": "dummy"},
    "subproc by config": {"env": Three, "vec_env": "subproc"},
    "wrapped VecEnv": {"env": lambda: VecMonitor(DummyVecEnv([Three] * 4))},
    "next step": {"env": sync(AutoresetMode.NEXT_STEP)},
    "same step": {"env": sync(AutoresetMode.SAME_STEP)},
    "no autoreset": {"env": sync(AutoresetMode.DISABLED)},
    "async": {"env": lambda: AsyncVectorEnv([Three] * 4)},
    "fillers": {"env": lambda: VectorWrapper(SyncVectorEnv([Three] * 4))},
    "tensors": {"env": OnTensors},
}


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "recurrent"), [("fused", False), ("torch", "gru")])
@pytest.mark.parametrize("source", SOURCES)
def test_three_steps_are_three_steps(fit, backend, source, recurrent):
    class Check(Watch):
        def on_rollout(self, run, rollouts):
            assert set(rollouts.real(rollouts.observations["vector"]).flatten().tolist()) == {
                0,
                1,
                2,
            }
            assert (rollouts.real(rollouts.rewards) == 1).all()
            assert not rollouts.real(rollouts.terminated).any()
            if not recurrent:
                finals = rollouts.final_values[rollouts.truncated]
                assert finals.numpy() == pytest.approx(Policy(run.agent).value([3]), abs=1e-5)

    check = Check()
    settings = {"normalize_reward": False, "eval_interval": 10**6, "recurrent": recurrent}
    run = fit(backend=backend, callbacks=[check], num_frames=256, **settings, **SOURCES[source])
    assert {(each.length, each.return_) for each in check.episodes} == {(3, 3)}
    assert len(check.episodes) == (64 if source == "fillers" else 84)
    assert (run["eval/length"], run["train/info/steps"], run["train/info/early"]) == (3, 3, 1.5)
    normalizer = check.run.agent.obs_normalizer
    assert (normalizer.mean.item(), normalizer.variance.item()) == pytest.approx(
        (1, 2 / 3), abs=0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"env": "envpool:CartPole-v1", "max_episode_steps": 3},
        {"env": lambda num_envs: gym.make_vec("CartPole-v1", num_envs, max_episode_steps=3)},
        {"env": "gym:CartPole-v1", "max_episode_steps": 3},
        {"env": "CartPole", "max_episode_steps": 3},
    ],
    ids=["envpool", "native", "gym 0.26", "no version"],
)
def test_real_libraries_give_whole_episodes(fit, settings):
    watch = Watch()
    run = fit(callbacks=[watch], eval_interval=10**6, **settings)
    assert {(each.length, each.return_) for each in watch.episodes} == {(3, 3)}
    assert (run["eval/return"], run["eval/episodes"]) == (3, 10)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ales_native_vector_environment(fit, mode, monkeypatch):
    monkeypatch.setattr(gym.vector.VectorEnv, "metadata", {})  # ALE writes its mode into this

    def make():
        import ale_py

        options = {"noop_max": 0, "use_fire_reset": False, "max_num_frames_per_episode": 12}
        return ale_py.vector_env.AtariVectorEnv("pong", 2, autoreset_mode=mode, **options)

    watch = Watch()
    fit(env=make, rollout_steps=12, num_frames=24, ppo_epoch=1, callbacks=[watch])
    assert [each.length for each in watch.episodes] == [3] * 8
    assert watch.run.rollouts.final_values[watch.run.rollouts.truncated].all()


@pytest.mark.slow
@pytest.mark.parametrize("by", ["info", "key", "method"])
@pytest.mark.parametrize(
    "vector",
    [
        DummyVecEnv,
        SyncVectorEnv,
        lambda envs: SyncVectorEnv(envs, autoreset_mode="SameStep"),
        lambda envs: VectorWrapper(SyncVectorEnv(envs)),
    ],
    ids=["sb3", "next step", "same step", "fillers"],
)
def test_masks_come_through_vector_environments(fit, vector, by):
    def make():
        return vector([lambda: tasks.Masked(by, choices=20, empty_at=5)] * 4)

    assert fit(env=make, eval_interval=10**6)["train/length"] == 5


@pytest.mark.parametrize("vector", [DummyVecEnv, SyncVectorEnv])
def test_nested_actions_come_through_vector_environments(fit, vector):
    actions = spaces.Dict(a=spaces.Discrete(3, start=1), b=spaces.Box(0, 1, (2,), np.float64))
    observations = spaces.Dict(x=spaces.Discrete(3), y=spaces.Box(0, 1, (2,)))
    assert (
        fit(env=lambda: vector([lambda: tasks.Strict(observations, actions)] * 2))["train/length"]
        == 5
    )


def test_make_vec_envs_may_return_any_kind(fit):
    class Mine(Trainer):
        @classmethod
        def make_vec_envs(cls, evaluating):
            return DummyVecEnv([lambda: cls.make_env(rank=0, seed=0, evaluating=evaluating)] * 3)

    run = fit(
        Mine, env=tasks.Task, eval_env_kwargs={"length": 2}, eval_interval=10**6, num_frames=1
    )
    assert (run["frames"], run["train/length"], run["eval/length"]) == (96, 5, 2)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["class", "workers", "dummy by config", "next step"])
def test_attributes_reach_through_wrappers_and_workers(fit, source):
    class Shorten(Watch):
        def on_start(self, run):
            run.envs.set_attr("length", 2)
            self.found = run.envs.get_attr("length"), run.envs.env_method("pay", 0)

    def wrapped():
        return gym.Wrapper(Three())

    env = (lambda: SyncVectorEnv([wrapped] * 4)) if source == "next step" else wrapped
    shorten = Shorten()
    assert fit(**SOURCES[source] | {"env": env}, callbacks=[shorten])["train/length"] == 2
    assert shorten.found == ([2] * 4, [1] * 4)


def test_a_factory_gets_what_it_names_and_targets_are_built(fit):
    calls = []

    def make(rank, seed, evaluating, shape, space):
        calls.append((rank, seed, evaluating))
        assert shape == (1, 2) and space == spaces.Discrete(5)
        return tasks.Task()

    space = {"_target_": "gymnasium.spaces.Discrete", "n": 5}
    fit(
        env=make, env_kwargs={"shape": (1, 2), "space": space}, eval_interval=10**6, eval_episodes=2
    )
    assert [(rank, evaluating) for rank, _, evaluating in calls] == [
        *((n, False) for n in range(4)),
        (0, True),
        (1, True),
    ]
    assert len({seed for _, seed, _ in calls}) == 6


def test_wrappers_apply_in_order_and_the_time_limit_replaces_the_registered_one(fit):
    clip = {"_target_": "gymnasium.wrappers.ClipReward", "max_reward": 1.5}
    double = lambda env: gym.wrappers.TransformReward(env, lambda reward: 2 * reward)  # noqa: E731
    assert fit(env=tasks.Task, wrappers=[double, clip])["train/return"] == 7.5
    assert fit(env=tasks.Task, wrappers=[clip, double, "gymnasium.Wrapper"])["train/return"] == 10
    assert fit(env="Pendulum-v1", max_episode_steps=250, num_frames=1024)["train/length"] == 250


REGISTERING = """
import gymnasium as gym
from tests.tasks import Task
class Mine(Task): pass
gym.register("Mine-v0", entry_point=f"{__name__}:Mine", max_episode_steps=4)
"""


@pytest.mark.slow
def test_an_id_that_the_users_module_registers_trains_in_workers(tmp_path):
    (tmp_path / "my_envs.py").write_text(REGISTERING)
    done = run_forked(*arguments(env="my_envs:Mine-v0", num_workers=2, log_dir="a"))
    assert done.returncode == 0, done.stderr
    assert summary_of("a")["train/length"] == 4


@pytest.mark.slow
def test_an_unguarded_script_is_not_run_again_by_workers(tmp_path):
    train = "train(env='Mine-v0', num_workers=2, num_frames=1, use_wandb=False, log_dir='a')"
    (tmp_path / "script.py").write_text(
        f"{REGISTERING}\nprint('started')\nfrom briskrl import train\n{train}"
    )
    done = run_cli(script="script.py")
    assert done.stdout.count("started") == 1
    assert summary_of("a")["train/length"] == 4


@pytest.mark.slow
def test_an_id_under_the_joblib_launcher_trains_in_workers(tmp_path):
    (tmp_path / "my_envs.py").write_text(REGISTERING)
    settings = arguments(env="my_envs:Mine-v0", num_workers=1, log_dir="sweep")
    done = run_forked(
        "-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", *settings, "seed=1,2"
    )
    assert done.returncode == 0, done.stderr
    assert [summary_of(f"sweep/seed={seed}")["train/length"] for seed in (1, 2)] == [4, 4]


@pytest.mark.parametrize(
    ("env", "module", "requirement"),
    [
        ("Hopper-v5", "mujoco", "'gymnasium[mujoco]'"),
        ("LunarLander-v3", "Box2D", "'gymnasium[box2d]'"),
        ("ALE/Unregistered-v5", "ale_py", "ale-py opencv-python-headless"),
        ("MiniGrid-Unregistered-v0", "minigrid", "minigrid"),
        ("envpool:Pong-v5", "envpool", "envpool"),
    ],
)
def test_a_missing_extra_gets_its_install_command(fit, monkeypatch, env, module, requirement):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == module else find(name, *a)
    )
    with pytest.raises(UserError) as caught:
        fit(env=env)
    assert str(caught.value).endswith(f"{sys.executable} -m pip install {requirement}")
