"""What a user brings from SB3, CleanRL or the RL Zoo."""

import collections
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import yaml
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from briskrl import Trainer, UserError, train, zoo
from briskrl.app.schema import OPTIONS
from briskrl.other_names import TABLE
from tests import tasks
from tests.helpers import QUICK, ROOT, Watch, checkpoint_of, have_same_weights, rows

UNSIZED = {key: value for key, value in QUICK.items() if key != "num_envs"}


def test_an_environment_object_is_itself_trained_on_and_stays_open(capsys):
    class Mine(tasks.Counting):
        steps_in_all, is_closed = 0, False

        def step(self, action):
            self.steps_in_all += 1
            return super().step(action)

        def close(self):
            self.is_closed = True

    env, watch = Mine(), Watch()
    env.length = 7
    settings = UNSIZED | {"env": env, "eval_interval": 96, "eval_episodes": 2, "log_dir": "a"}
    summary = train(**settings, callbacks=[watch])
    assert "1 x Mine in this process" in capsys.readouterr().err
    assert summary["eval/length"] == 7 and {episode.length for episode in watch.episodes} == {7}
    assert env.steps_in_all > 512 and not env.is_closed
    first = train(**settings | {"log_dir": "b", "num_frames": 288})["log_dir"]
    train(**settings | {"log_dir": first})
    assert have_same_weights("a", first)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [lambda: make_vec_env("CartPole-v1", 3), lambda: gym.make_vec("CartPole-v1", 3, "sync")],
)
def test_a_vector_environment_object_gives_its_size(build, capsys):
    settings = {"num_frames": 9600, "eval_interval": 4000, "learning_rate": 3e-3}
    summary = train(**UNSIZED | settings, env=build())
    assert summary["eval/return"] > 100 and "3 x CartPole-v1 in" in capsys.readouterr().err
    assert checkpoint_of(summary["log_dir"])["settings"]["num_envs"] == 3


def test_vec_normalize_is_named(capsys):
    train(**UNSIZED, env=VecNormalize(make_vec_env("CartPole-v1", 2)))
    assert "normalize_obs and normalize_reward do its work" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings", [{"num_envs": 4}, {"num_workers": 1}, {"env_kwargs": {"a": 1}}]
)
def test_what_one_object_cannot_give_is_refused(settings):
    with pytest.raises(UserError, match=f"env is one object, and {next(iter(settings))}"):
        train(env=gym.make("CartPole-v1"), **settings)


def test_a_function_of_the_progress_left_is_a_schedule(fit):
    def rate(left):
        return 1e-3 * (1 - left) if left > 0.4 else 1e-5

    settings = {"learning_rate": rate, "clip_param": lambda left: 0.2 * left, "log_interval": 128}
    folder = fit(**settings)["dir"]
    found = [(row["schedule/learning_rate"], row["schedule/clip_param"]) for row in rows(folder)]
    assert found == [pytest.approx((rate(left), 0.2 * left)) for left in (1, 0.75, 0.5, 0.25)]
    assert fit(**settings, log_dir=folder, num_frames=1024)[
        "schedule/learning_rate"
    ] == pytest.approx(1e-5)
    with pytest.raises(UserError, match="again from Python"):
        fit(log_dir=folder, num_frames=2048)


def test_the_docs_show_the_table_of_names():
    def cell(names, prefix="", joint="_"):
        return ", ".join(f"`{prefix}{name.replace('_', joint)}`" for name in names.split())

    table = "".join(f"| {cell(x.sb3)} | {cell(x.cleanrl, '--', '-')} | {x.ours} |\n" for x in TABLE)
    assert table in (ROOT / "docs/switching.md").read_text(), table
    keys = {each.partition("=")[0] for row in TABLE for each in row.ours.split("`")[1::2]}
    assert keys <= {option.name for option in OPTIONS.values()}


def test_their_names_are_refused_with_ours(monkeypatch, capsys):
    with pytest.raises(UserError) as caught:
        train(total_timesteps=5, clip_range=0.1, train_freq=8, use_sde=True)
    ours = [line.partition("Here it is ")[2] for line in str(caught.value).splitlines()]
    assert ours == ["num_frames.", "clip_param.", "rollout_steps.", "exploration=gsde."]
    with pytest.raises(UserError, match=r"Here it is dqn\.target_interval, in gradient steps"):
        train(algorithm="dqn", target_update_interval=500)
    for words, answer in (("--update-epochs 4", "ppo_epoch"), ("--gae-lambda=1", "gae_lambda=")):
        monkeypatch.setattr(sys, "argv", ["trainer.py", *words.split()])
        with pytest.raises(SystemExit):
            Trainer.cli()
        assert answer in capsys.readouterr().err


ZOO = """
Pendulum-v1: &shared
  n_envs: 2
  n_timesteps: !!float 1e3
  policy: 'MlpPolicy'
  n_steps: 16
  batch_size: 256
  learning_rate: lin_1e-3
  ent_coef: 1e-3
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  use_sde: True
  sde_sample_freq: 4
  policy_kwargs: "dict(log_std_init=-2, activation_fn=nn.ReLU,
                       net_arch=dict(pi=[8], vf=[4, 4]), use_expln=True, x=open('sprung', 'w'))"
  env_wrapper:
    - gymnasium.wrappers.ClipReward:
        min_reward: -5
MountainCarContinuous-v0:
  <<: *shared
  callback: some.Callback
CartPole-v1:
  n_timesteps: 100
"""


def converted(env, monkeypatch, capsys):
    Path("ppo.yml").write_text(ZOO)
    monkeypatch.setattr(sys, "argv", ["zoo", "ppo.yml", env])
    zoo.main()
    output = capsys.readouterr()
    Path("mine.yaml").write_text(output.out)
    return yaml.safe_load(output.out), output.err


def test_a_zoo_entry_becomes_a_config_that_runs(monkeypatch, capsys):
    settings, said = converted("MountainCarContinuous-v0", monkeypatch, capsys)
    assert settings == {
        "algorithm": "ppo",
        "frame_padding": "zero",
        "round_actions": False,
        "env": "MountainCarContinuous-v0",
        "scale_actions": False,
        "obs_clip": 10,
        "normalize_epsilon": 1e-8,
        "num_frames": 1000,
        "num_envs": 2,
        "encoder": "mlp",
        "rollout_steps": 16,
        "minibatch_size": 32,
        "entropy_coef": 1e-3,
        "learning_rate": 1e-3,
        "schedule": {"learning_rate": "linear"},
        "exploration": "gsde",
        "gsde_interval": 4,
        "normalize_obs": True,
        "normalize_reward": False,
        "log_std_init": -2,
        "activation": "relu",
        "hidden_size": [8],
        "critic_hidden_size": [4, 4],
        "wrappers": [{"_target_": "gymnasium.wrappers.ClipReward", "min_reward": -5}],
    }
    assert [line.split()[1] for line in said.splitlines()] == ["callback:", "use_expln:", "x:"]
    assert not Path("sprung").exists()
    assert train(config_file="mine.yaml", use_wandb=False, eval_interval=None)["frames"] == 1024


def test_what_an_entry_leaves_out_has_sb3s_default(monkeypatch, capsys):
    settings, said = converted("CartPole-v1", monkeypatch, capsys)
    assert (settings["num_envs"], settings["rollout_steps"], said) == (1, 2048, "")
    assert not settings["normalize_obs"] and not settings["normalize_reward"]
    assert (settings["log_std_init"], settings["schedule"]) == (0, {"learning_rate": "constant"})
    with pytest.raises(SystemExit, match="Did you mean CartPole-v1"):
        converted("CartPole-v0", monkeypatch, capsys)


OFF_POLICY = """
Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 300
  n_envs: 2
  learning_starts: 100
  train_freq: 8
  gradient_steps: 4
  tau: 0.02
  ent_coef: auto_0.5
  policy_kwargs: "dict(net_arch=dict(pi=[8], qf=[4]), n_critics=3)"
"""


def convert_file(name, text, monkeypatch, capsys, *words):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    monkeypatch.setattr(sys, "argv", ["zoo", name, *words])
    zoo.main()
    Path("mine.yaml").write_text(output := capsys.readouterr().out)
    return yaml.safe_load(output)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac.yml", "my_sac.yml", "tuned.yml"])
def test_an_off_policy_entry_is_converted_under_any_name(name, monkeypatch, capsys):
    settings = convert_file(name, OFF_POLICY, monkeypatch, capsys, "Pendulum-v1")
    assert settings["sac"] == {
        "tau": 0.02,
        "temperature": 0.5,
        "learn_temperature": True,
        "critics": 3,
        "atoms": None,
        "critic_layer_norm": False,
        "policy_delay": 1,
    }
    assert settings["replay_buffer"] == {"start": 100, "updates_per_frame": 0.25}
    assert (settings["rollout_steps"], settings["critic_hidden_size"]) == (8, [4])
    assert train(config_file="mine.yaml", use_wandb=False, eval_interval=None)["loss/critic"]


def test_an_algorithm_is_never_guessed(monkeypatch, capsys):
    with pytest.raises(
        SystemExit, match="seems to be for ppo, which takes no such learning_starts"
    ):
        convert_file("ppo.yml", OFF_POLICY, monkeypatch, capsys, "Pendulum-v1")
    text = "CartPole-v1: {policy: MlpPolicy, n_timesteps: 9}"
    with pytest.raises(SystemExit, match="--algorithm"):
        convert_file("a.yml", text, monkeypatch, capsys, "CartPole-v1")
    settings = convert_file("a.yml", text, monkeypatch, capsys, "CartPole-v1", "--algorithm", "dqn")
    assert (settings["dqn"]["target_interval"], settings["dqn"]["double"]) == (2500, False)


def test_the_config_beside_a_saved_agent_is_converted(monkeypatch, capsys):
    text = yaml.dump(collections.OrderedDict(policy="MlpLstmPolicy", n_envs=4, frame_stack=2))
    name = "ppo_lstm/CartPole-v1_1/CartPole-v1/config.yml"
    settings = convert_file(name, text, monkeypatch, capsys)
    assert (settings["env"], settings["recurrent"]) == ("CartPole-v1", "lstm")
    assert (settings["rollout_steps"], settings["minibatch_size"]) == (128, 128)
