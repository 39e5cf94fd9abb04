"""The off-policy learners share the trainer's settings, hooks, samplers and modes."""

import json
import os
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from torch import nn

from briskrl import Trainer, UserError, load_policy, train
from briskrl.algorithms.sac import SAC
from briskrl.settings.presets import choices_of, read_preset
from briskrl.studies.groups import group_results
from briskrl.studies.results import find_results
from examples.bit_flipping import BitFlipping
from tests.algorithms.conftest import small
from tests.algorithms.tasks import Endless
from tests.helpers import ROOT, Watch, checkpoint_of, rows, run_forked
from tests.tasks import Level, Strict


class OneGoalAtATime(BitFlipping):
    def compute_reward(self, achieved, desired, info):
        return float(np.array_equal(achieved, desired)) - 1


QUIET = {"use_wandb": False, "html_report": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("dqn", {"dqn": {"atoms": 5, "value_range": [0, 9], "dueling": True, "tau": 0.3}}),
        ("r2d1", {"rollout_steps": 4, "replay_buffer": {"updates_per_frame": 0.25}}),
        ("sac", {"optimizer": "adamax", "replay_buffer": {"priority": 0.5, "n_step": 3}}),
    ],
)
def test_the_tape_agrees_with_pytorch(learn, algorithm, settings):
    runs = [learn(algorithm, **settings, num_frames=112, backend=x) for x in ("fused", "torch")]
    ours, theirs = (checkpoint_of(each["dir"]) for each in runs)
    assert ours[algorithm]["updates"] >= 12
    torch.testing.assert_close(ours["agent"], theirs["agent"], atol=2e-5, rtol=1e-4)
    targets = ours[algorithm]["target"], theirs[algorithm]["target"]
    torch.testing.assert_close(*targets, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("sac", {"clip_param": 0.2}, "clip_param does not apply to algorithm=sac. It is for ppo"),
        ("ddpg", {"sac": {"tau": 0.1}}, "sac.tau does not apply"),
        ("dqn", {"recurrent": "lstm"}, "It is for .*r2d1"),
        ("r2d1", {"dqn": {"atoms": 51}}, "dqn.atoms does not apply"),
        ("r2d1", {"recurrent": False}, "algorithm=dqn"),
        ("dqn", {"dqn": {"atoms": 51}}, "needs dqn.value_range"),
        ("dqn", {"dqn": {"atoms": 51}, "normalize_reward": True}, "own units"),
        ("sac", {"replay_buffer": {"hindsight": 4}, "frame_stack": 2}, "needs frame_stack=1"),
        ("dqn", {"env": OneGoalAtATime, "replay_buffer": {"hindsight": 4}}, "a batch of goals"),
        ("dqn", {"env": "Pendulum-v1"}, "Use algorithm=sac"),
        ("sac", {"env": "CartPole-v1"}, "Use algorithm=dqn"),
        ("td3", {"env": lambda: Strict(None, spaces.Box(0, np.inf))}, "finite bounds.*=ppo"),
        ("dqn", {"env": lambda: Strict(None, spaces.MultiBinary(2))}, "Use algorithm=ppo"),
        ("dqn", {"replay_buffer": {"size": 1e13}}, "GiB of memory.*replay_buffer.size"),
        ("r2d1", {"replay_buffer": {"size": 10}}, "too small"),
        ("dqn", {"replay_buffer": {"hindsight": 4, "n_step": 1}}, "achieved_goal"),
        ("dqn", {"failure_buffer": {"size": 5, "priority": "plr"}}, "computes advantages"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_out(learn, algorithm, settings, message):
    with pytest.raises(UserError, match=message):
        learn(algorithm, **settings)


def test_ppo_refuses_their_keys_and_does_not_record_them(fit):
    with pytest.raises(UserError, match=r"replay_buffer\.size does not apply to algorithm=ppo"):
        fit(replay_buffer={"size": 1_000_000})
    assert "replay_buffer" not in (fit(num_frames=1)["dir"] / "config.yaml").read_text()


def test_an_experiment_lies_over_its_own_algorithm_and_under_another(capsys):
    short = {"num_frames": 1, "eval_interval": None, "backend": "torch", **QUIET}

    def config_of(**settings):
        folder = train(**short, **settings)["log_dir"]
        return yaml.safe_load((ROOT / folder / "config.yaml").read_text())

    tuned = read_preset("experiment/dqn_cartpole").settings
    assert tuned["learning_rate"] != read_preset("algorithm/dqn").settings["learning_rate"]
    for chosen in ({}, {"algorithm": "dqn"}):
        config = config_of(experiment="dqn_cartpole", **chosen)
        assert (config["algorithm"], config["num_envs"]) == ("dqn", 1)
        assert config["learning_rate"] == float(tuned["learning_rate"])
    assert "ppo_epoch" not in config_of(experiment="pendulum", algorithm="td3")
    assert "without its advantage_noise, entropy_coef, gae_lambda," in capsys.readouterr().err


def test_every_experiment_with_an_algorithm_of_its_own_is_sound():
    from briskrl.app.configuration import configure
    from briskrl.settings.composition import from_keywords

    names = [
        x
        for x in choices_of("experiment")
        if "algorithm" in read_preset(f"experiment/{x}").settings
    ]
    assert names
    for name in names:
        router = configure(Trainer, from_keywords({"experiment": name}))
        assert router.config["algorithm"] == read_preset(f"experiment/{name}").settings["algorithm"]


@pytest.mark.slow
def test_a_saved_run_is_evaluated_replayed_and_trained_on_with_no_further_settings(learn):
    passes = {"eval_interval": 10**6, "eval_episodes": 2}
    first = learn("sac", sac={"critics": 3}, **passes)
    played = train(mode="eval", load_path=first["dir"], eval_episodes=2, **QUIET)
    own = first["eval/return" if first["policy"] == "checkpoint.pt" else "best"]
    assert played["eval/return"] == pytest.approx(own)
    again = train(config_file=first["dir"] / "config.yaml")
    assert again["eval/return"] == first["eval/return"]
    tuned = train(load_path=first["dir"], num_frames=1, eval_episodes=2, **QUIET)
    assert rows(tuned["log_dir"])[0]["eval/return"] == pytest.approx(own)
    with pytest.raises(UserError, match="trained with algorithm=sac"):
        train(load_path=first["dir"], algorithm="ppo", **QUIET)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_a_partial_load_keeps_the_policy_when_an_input_is_added(learn, algorithm):
    def env(*keys):
        actions = spaces.Discrete(3) if algorithm == "dqn" else spaces.Box(-2, 2, (2,))
        return lambda: Strict(spaces.Dict({key: spaces.Box(0, 1, (2,)) for key in keys}), actions)

    own = {"dqn": {"dueling": True}} if algorithm == "dqn" else {}
    first = learn(algorithm, env=env("b"), num_frames=100, **own)["dir"]
    later = learn(algorithm, env=env("a", "b"), num_frames=1, load_path=first, load_partial=True)
    observation = {"b": np.array([0.2, 0.9])}
    expected = load_policy(first).value(observation)
    assert load_policy(later["dir"]).value(observation | {"a": np.ones(2)}) == pytest.approx(
        expected, abs=1e-5
    )


def test_a_check_takes_gradient_steps(learn):
    class Faulty(SAC):
        def learn(self, drawn):
            raise UserError("it has come to learn")

    class Own(Trainer):
        @classmethod
        def build_learner(cls):
            return super().build_learner(learner_class=Faulty)

    with pytest.raises(UserError, match="learner for algorithm=sac"):
        learn("td3", Own)
    with pytest.raises(UserError, match="it has come to learn"):
        learn("sac", Own, mode="check", replay_buffer={"start": 10**6})


def test_runs_are_compared_by_algorithm_and_one_that_never_learns_says_so(
    learn, fit, tmp_path, capsys
):
    learn("dqn", num_frames=60)
    assert "nothing will be learnt" in capsys.readouterr().err
    own = {"num_frames": 60, "num_envs": 8, "minibatch_size": None, "rollout_steps": 32}
    fit(**own, log_dir=tmp_path / "ppo")
    groups = group_results(find_results([tmp_path]), "train/return")
    assert sorted(each.label for each in groups) == ["algorithm=dqn", "algorithm=ppo"]


@pytest.mark.slow
def test_export(learn):
    onnxruntime = pytest.importorskip("onnxruntime")
    folder = learn("r2d1", num_frames=100, backend="torch")["dir"]
    session = onnxruntime.InferenceSession(train(mode="export", load_path=folder)["path"])
    observations = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    memory = {"state": np.zeros((5, 16), np.float32), "episode_start": np.ones(5, bool)}
    actions, state = session.run(["action", "next_state"], {"observation": observations, **memory})
    expected = load_policy(folder).predict(observations)
    assert (actions == expected[0]).all() and np.allclose(state, expected[1], atol=1e-5)


def test_callbacks_see_each_rollout_and_their_rewards_are_learnt(learn):
    class Doubling(Watch):
        rollouts = 0

        def on_rollout(self, run, rollouts):
            self.rollouts += 1
            rollouts.rewards = 2 * rollouts.rewards

    watch = Doubling()
    own = {"replay_buffer": {"updates_per_frame": 1}, "learning_rate": 1e-2, "gamma": 0}
    summary = learn("dqn", env=Endless, callbacks=[watch], **own)
    assert (watch.rollouts, len(watch.episodes), len(watch.updates)) == (100, 133, 2)
    assert summary["train/return"] == 3 and summary["replay_buffer/updates"] == 400 - 64
    assert load_policy(summary["dir"]).value(np.zeros(1)) == pytest.approx(2, abs=0.05)


def test_a_curriculum_and_a_failure_buffer_work(learn):
    tasks = [{"setting": level} for level in (0, 1)]
    own = {"curriculum": {"kind": "staged", "tasks": tasks, "window": 5}, "success_return": -1e9}
    summary = learn("dqn", env=Level, failure_buffer={"size": 5}, **own)
    assert summary["curriculum/level"] == 1


def test_a_users_encoder_and_loss_run_on_the_tape(learn):
    class Smooth(SAC):
        def actor_loss(self, agent, batch, settings):
            loss, statistics = super().actor_loss(agent, batch, settings)
            size = agent.gaussian(agent.normalize(batch.observations))[0].square().mean()
            return loss + size, statistics | {"size": size}

    class Own(Trainer):
        @classmethod
        def build_learner(cls):
            return super().build_learner(learner_class=Smooth)

    watch, encoder = Watch(), nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.SiLU())
    summary = learn("sac", Own, encoder=encoder, num_frames=100, callbacks=[watch])
    assert summary["backend"] == "fused" and summary["loss/size"] > 0
    agent, target = watch.run.agent, watch.run.learner.target["critic"]
    assert agent.actor.encoder.module is not agent.critic.encoder.module
    statistics = (each.encoder.module[1].running_mean for each in (agent.critic, target))
    assert torch.equal(*statistics) and target.encoder.module[1].running_mean.any()


def test_a_loss_that_is_not_finite_stops_the_run(learn):
    with pytest.raises(UserError, match="not finite"):
        learn("td3", learning_rate=1e30)


def test_filler_steps_of_a_vector_environment_are_not_learnt_from(learn):
    watch = Watch()
    summary = learn("dqn", env=lambda: gym.make_vec("CartPole-v1", 4), callbacks=[watch])
    assert summary["replay_buffer/size"] <= 400 - len(watch.episodes) + 4 < 400
    ring = watch.run.learner.replay_buffer.ring
    assert (ring.get("rewards", np.flatnonzero(ring.is_drawable)) == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "inference"), [("dqn", "workers"), ("r2d1", "central")])
def test_the_asynchronous_sampler_holds_the_updates_per_frame(learn, algorithm, inference):
    own = {"sampler": "async", "num_envs": 2, "num_workers": 2, "actors": {"inference": inference}}
    buffer = {"updates_per_frame": 0.25, "start": 200, "size": 4000}
    summary = learn(
        algorithm,
        env=Endless,
        **own,
        replay_buffer=buffer,
        num_frames=1600,
        gamma=0.5,
        learning_rate=1e-2,
        schedule={"learning_rate": "linear"},
    )
    assert summary["replay_buffer/updates"] == (summary["frames"] - 200) // 4
    assert load_policy(summary["dir"]).value(np.zeros(1)) == pytest.approx(2, abs=0.1)


@pytest.mark.slow
def test_under_torchrun_each_rank_has_its_own_buffer(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    settings = small("sac", save_interval=200, log_dir=str(tmp_path / "run"))
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    script = tmp_path / "twice.py"
    script.write_text(
        "import os, briskrl\n"
        "briskrl.train(config_file='run.yaml', num_frames=int(os.environ['FRAMES']))\n"
    )

    def run(frames):
        meeting = "--rdzv-backend=c10d", "--local-addr=127.0.0.1", "--rdzv-endpoint=127.0.0.1:0"
        words = "torch.distributed.run", "--nproc-per-node=2", *meeting, script
        done = run_forked(*words, script="-m", env=os.environ | {"FRAMES": str(frames)})
        assert done.returncode == 0 and "ranks differ" not in done.stderr, done.stderr
        return checkpoint_of(tmp_path / "run")

    state = run(400)
    buffers = [each["replay_buffer"] for each in (state, *state["ranks"])]
    assert [each["frames"] for each in buffers] == [200, 200]
    assert not set(buffers[0]["chunks"]) & set(buffers[1]["chunks"])
    assert state["sac"]["updates"] == 200 - 32
    # Take back the last checkpoint, as a kill just before it would have.
    (tmp_path / "run/checkpoint-200.pt").replace(tmp_path / "run/checkpoint.pt")
    torch.testing.assert_close(run(400)["agent"], state["agent"], rtol=0, atol=0)
