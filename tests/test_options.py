"""The options of the network and its inputs, in whole runs."""

import json

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

from briskrl import Callback, load_policy, tokenize
from briskrl.sampling import worker_side
from tests import tasks
from tests.helpers import Watch, checkpoint_of, have_same_weights, rows, timeless_rows

OPTIONS = {
    "layer norm": {"layer_norm": True, "activation": "gelu", "exploration": "colored"},
    "squashed": {"action_distribution": "squashed", "state_dependent_std": True},
    "beta": {"action_distribution": "beta", "activation": "silu", "orthogonal_init": False},
    "gsde": {"exploration": "gsde", "gsde_interval": 5, "log_std_init": -2},
    "previous action": {"observe_previous_action": True, "recurrent": "gru", "recurrent_size": 8},
    "text": {"env": tasks.Errand, "text_length": 6, "observe_previous_action": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_an_option_is_on_the_tape_resumes_and_exports(options, fit, capsys, monkeypatch):
    settings = {"env": "Pendulum-v1", "max_episode_steps": 20, "entropy_coef": 0.01} | options
    settings |= {"rollout_steps": 8, "num_envs": 8, "num_frames": 256}
    whole = fit(**settings)
    assert "learning on the tape: all" in (said := capsys.readouterr().err)
    assert "acting on the tape: all" in said
    in_torch = checkpoint_of(fit(**settings, backend="torch")["dir"])["agent"]
    torch.testing.assert_close(checkpoint_of(whole["dir"])["agent"], in_torch, atol=2e-4, rtol=1e-3)

    monkeypatch.setattr(worker_side, "_SECONDS_IN_LOCKSTEP", 0)
    folder = fit(**settings | {"num_frames": 128})["dir"]
    fit(**settings, log_dir=folder, num_workers=2)
    assert have_same_weights(folder, whole["dir"])
    assert fit(mode="export", load_path=folder)["status"] == "finished"  # it checks its outputs


@pytest.mark.parametrize("inference", ["workers", "central"])
def test_wider_noise_reaches_asynchronous_actors(inference, fit):
    settings = {"sampler": "async", "num_workers": 1, "actors": {"inference": inference}}
    run = fit(
        env="Pendulum-v1", **OPTIONS["gsde"], **settings, learning_rate=0, normalize_obs=False
    )
    assert run["loss/approx_kl"] < 1e-6 and run["train/action_std"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("options", list(OPTIONS.values())[:4], ids=list(OPTIONS)[:4])
def test_each_continuous_policy_finds_a_target_off_the_middle(options, fit):
    settings = {"num_frames": 6000, "learning_rate": 5e-3, "eval_interval": 2000}
    run = fit(env=tasks.Aim, **options, **settings, log_interval=128)
    assert run["best"] > -0.02  # at this rate the mean may wander off again
    deviations = [row["train/action_std"] for row in rows(run["dir"])[1:]]
    assert deviations[-1] < 0.8 * deviations[0]


def test_the_logged_deviation_is_the_policys_and_changes_nothing(fit):
    run = fit(env="Pendulum-v1", log_std_init=-1, learning_rate=0)
    assert run["train/action_std"] == pytest.approx(np.exp(-1))
    assert "train/action_std" not in timeless_rows(fit()["dir"])[-1]
    often, seldom = (fit(env="Pendulum-v1", log_interval=n)["dir"] for n in (1, 10**6))
    assert have_same_weights(often, seldom)


def test_the_start_is_orthogonal_unless_asked_otherwise(fit):
    def is_orthogonal(**settings):
        weight = checkpoint_of(fit(learning_rate=0, **settings)["dir"])["agent"]["actor.2.weight"]
        return torch.allclose(weight @ weight.T, 2 * torch.eye(64), atol=1e-4)

    assert is_orthogonal() and not is_orthogonal(orthogonal_init=False)


def vector_source():
    return gym.vector.SyncVectorEnv([tasks.Alternate] * 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        {"env": tasks.Alternate},
        {"env": tasks.Alternate, "vec_env": "dummy"},
        {"env": vector_source},
    ],
)
def test_the_previous_action_solves_a_task_that_needs_it(source, fit):
    settings = {"num_frames": 3000, "learning_rate": 1e-2, "eval_interval": 10**6}
    watch = Watch()
    run = fit(**source, **settings, observe_previous_action=True, callbacks=[watch])
    assert run["eval/return"] == 5
    rollouts = watch.run.rollouts
    taken = torch.cat([rollouts.actions, torch.ones(32, 4, 1)], dim=2)
    assert torch.equal(rollouts.next_observations()["previous_action"], taken)
    expected = taken * ~rollouts.starts[1:, :, None]
    assert torch.equal(rollouts.observations["previous_action"][1:], expected)

    policy, state, actions = load_policy(run["dir"]), None, []
    for is_start in (True, False, False, True):
        action, state = policy.predict(np.zeros(1), state, is_start)
        actions.append(action)
    assert actions[0] == actions[2] == actions[3] != actions[1]


@pytest.mark.slow
def test_an_agent_follows_its_mission_also_when_exported(fit):
    settings = {"env": tasks.Errand, "num_frames": 4000, "learning_rate": 5e-3, "eval_episodes": 30}
    assert fit(**settings, eval_interval=10**6, text_length=0)["eval/return"] < 0.7
    run = fit(**settings, eval_interval=10**6, text_length=8)
    assert run["eval/return"] == 1
    missions = {"mission": list(tasks.Errand.MISSIONS), "view": np.zeros((3, 1), np.float32)}
    assert load_policy(run["dir"]).predict(missions)[0].tolist() == [0, 1, 2]
    model = onnxruntime.InferenceSession(fit(mode="export", load_path=run["dir"])["path"])
    tokens = np.array([tokenize(each, 8) for each in missions["mission"]])
    inputs = {"observation.mission": tokens, "observation.view": missions["view"]}
    assert model.run(None, inputs)[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("reads_text", [False, True])
def test_a_users_encoder_gets_tokens_only_if_it_asks(reads_text, fit):
    class Net(nn.Module):
        def forward(self, parts):
            assert ("mission" in parts) == reads_text
            return torch.cat([each.float().sin() for each in parts.values()], dim=1)

    Net.reads_text, watch = reads_text, Watch()
    fit(env=tasks.Errand, encoder=Net, text_length=5, callbacks=[watch], num_frames=1)
    assert watch.run.agent.encoder.actor_size == 1 + (5 if reads_text else 32)


def test_a_text_that_is_cut_is_named_once(fit, capsys):
    fit(env=tasks.Errand, text_length=2)
    assert capsys.readouterr().err.count("over 2 words") == 1


class Transitions(Callback):
    def on_rollout(self, run, rollouts):
        real = torch.from_numpy(~rollouts.void)
        expected = rollouts.observations["vector"][:-1] + 1
        assert torch.equal(rollouts.next_observations()["vector"][real], expected[real])
        run.log("ends", (rollouts.terminated.sum() > 0) & (rollouts.truncated.sum() > 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_workers": 2, "stagger_steps": 3},
        {"num_workers": 1, "sampler": "async"},
        {"vec_env": "dummy"},
        *(
            {
                "env": lambda mode=mode: gym.vector.SyncVectorEnv(
                    [tasks.Ending] * 4, autoreset_mode=mode
                )
            }
            for mode in gym.vector.AutoresetMode
        ),
    ],
)
def test_next_observations_are_the_true_ones_however_an_episode_ends(settings, fit):
    assert fit(**{"env": tasks.Ending, **settings}, callbacks=[Transitions()])["ends"] == 1


def test_a_terminal_observation_need_not_be_valid(fit):
    class Careless(tasks.Task):
        observation_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return 1, {}

        def step(self, action):
            return 7, 1, True, False, {}

    watch = Watch()
    fit(env=Careless, callbacks=[watch])
    assert (watch.run.rollouts.next_observations()["index"] == 1).all()


@pytest.mark.slow
def test_export_names_the_wrappers_that_stay_outside(fit, capsys):
    rescale = {"_target_": "gymnasium.wrappers.RescaleAction", "min_action": 0, "max_action": 1}
    folder = fit(env="Pendulum-v1", wrappers=[rescale], frame_stack=3, num_frames=1)["dir"]
    model = onnxruntime.InferenceSession(fit(mode="export", load_path=folder)["path"])
    names = json.loads(model.get_modelmeta().custom_metadata_map["wrappers"])
    assert names == ["RescaleAction", "FrameStackObservation (frame_stack=3)"]
    assert f"trained under {', '.join(names)}" in capsys.readouterr().err
