import numpy as np
import pytest

from briskrl import Trainer, UserError
from briskrl.app import schema
from briskrl.app.configuration import configure
from briskrl.settings.composition import from_keywords
from briskrl.settings.layers import flatten
from briskrl.settings.presets import choices_of, read_preset
from tests import tasks
from tests.helpers import ROOT


def configured(**settings):
    return configure(Trainer, from_keywords(settings)).config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rat": 0.1}, "Unknown key learning_rat. Did you mean learning_rate?"),
        (
            {"schedule": {"rate": "linear"}},
            "Unknown key schedule.rate. Did you mean schedule.learning_rate?",
        ),
        ({"schedule": "linear"}, "schedule=linear is a section"),
        (
            {"env": "Cartpole-v1"},
            "env=Cartpole-v1 is not a registered environment. Did you mean CartPole-v1?",
        ),
        ({"env": "no_such_module:Env"}, "There is no module 'no_such_module'"),
        ({"env": "tests.tasks:Tsak"}, "Did you mean Task?"),
        ({"gamma": 1.5}, "gamma=1.5 is out of range: it must be at least 0 and at most 1."),
        ({"num_minibatches": 129}, "num_minibatches=129 is more than the 128 samples"),
        ({"minibatch_size": 8, "num_minibatches": 3}, "not both"),
        ({"num_envs": 2.5}, "num_envs=2.5 must be a whole number."),
        ({"num_envs": True}, "num_envs=True must be a whole number."),
        ({"learning_rate": float("nan")}, "learning_rate=nan must be a number."),
        ({"hidden_size": [64, 0]}, "it must be at least 1"),
        (
            {"activation": "rellu"},
            "must be tanh or relu or elu or gelu or silu. Did you mean relu?",
        ),
        ({"optimizer": "addam"}, "Did you mean adam?"),
        ({"optimizer_kwargs": {"beta": 1}}, "refuses optimizer_kwargs"),
        ({"encoder": "natrue"}, "Did you mean nature?"),
        ({"device": "cuda:99"}, "PyTorch finds"),
        ({"mode": "eval"}, "mode=eval needs load_path"),
        ({"load_path": "nowhere"}, "There is no run folder or checkpoint at"),
        ({"experiment": "lunar"}, "experiment=lunar must be one of"),
        ({"num_frames": None, "schedule.learning_rate": "linear"}, "but num_frames=null"),
        ({"schedule.clip_param": [[5, 1], [0, 1]]}, "with rising frames"),
        ({"num_processes": 3}, "num_processes is another spelling of num_envs"),
        ({"stop_at": 1}, "but eval_interval=null"),
        ({"gamma": "${nothing}"}, "Cannot resolve gamma"),
        ({"rollout_steps": 1e12}, "GiB of memory"),
    ],
)
def test_a_mistake_is_named_before_any_environment_is_made(fit, settings, message):
    def make():
        raise AssertionError("an environment was made")

    with pytest.raises(UserError) as caught:
        fit(**{"env": make, "num_workers": 2} | settings)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "settings", [{"hidden_size": 1e6}, {"rollout_steps": 1e7, "frame_stack": 5000}]
)
def test_what_cannot_fit_in_memory_is_refused_with_its_size(fit, settings):
    with pytest.raises(UserError, match=r"would need [\d,.]+ GiB of memory"):
        fit(env=tasks.Task, **settings)


def test_values_are_taken_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    typed = {"num_frames": 1e6, "save_interval": "1_000", "learning_rate": "3e-4", "cuda": False}
    typed |= {"activation": "ReLU", "normalize_obs": "False", "recurrent": True, "log_dir": "~/é a"}
    config = configured(**typed, num_processes=2, train_steps=16, synchronous=True)
    expected = {"num_frames": 10**6, "save_interval": 1000, "learning_rate": 3e-4, "device": "cpu"}
    expected |= {"activation": "relu", "normalize_obs": False, "recurrent": "gru", "num_envs": 2}
    expected |= {"rollout_steps": 16, "num_workers": 0, "log_dir": tmp_path / "é a"}
    assert {key: config[key] for key in expected} == expected
    assert type(config["num_frames"]) is int


def test_sections_are_flattened_and_other_mappings_stay_whole():
    flat = flatten(
        {"schedule": {"clip_param": "linear"}, "env_kwargs": {"a": {"b": 1}}}, schema.OPTIONS
    )
    assert flat == {"schedule_clip_param": "linear", "env_kwargs": {"a": {"b": 1}}}


def test_an_unknown_key_may_be_there_to_be_interpolated():
    config = configured(
        width=32, hidden_size=["${width}", 8], env_kwargs={"g": "${gamma}", "t": (1, 2)}
    )
    assert (config["hidden_size"], config["env_kwargs"]) == ([32, 8], {"g": 0.99, "t": (1, 2)})


def test_a_file_lies_over_a_preset_and_under_the_arguments(tmp_path):
    file = tmp_path / "mine.yml"
    file.write_text("gamma: 0.5\nppo_epoch: 3\nnum_minibatches: 2\nenv_kwargs: {a: 1, b: 1}\n")
    config = configured(
        experiment="lunar_lander", config_file=file, ppo_epoch=10, env_kwargs={"b": 2}
    )
    assert (config["gae_lambda"], config["gamma"], config["ppo_epoch"]) == (0.98, 0.5, 10)
    assert (config["minibatch_size"], config["num_minibatches"]) == (None, 2)
    assert config["env_kwargs"] == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    file = tmp_path / "my settings.yml"
    text = "name: café\nnum_frames: 1e6\nlearning_rate: 1e-3\nschedule:\n  learning_rate: Linear\n"
    file.write_text(text, encoding, newline=newline)
    config = configured(config_file=file)
    found = [
        config[key] for key in ("name", "num_frames", "learning_rate", "schedule_learning_rate")
    ]
    assert found == ["café", 10**6, 1e-3, "linear"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gamma=0.9\n", "key: value"),
        ("- gamma\n", "key: value"),
        ("gamma: 0.9\ngamma: 0.8\n", "duplicate key gamma"),
        ("schedule:\n\tlearning_rate: linear\n", "line 2"),
        ("gamma: 0,9\n", "gamma='0,9' must be a number"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        configured(config_file="a.yaml")


@pytest.mark.slow
@pytest.mark.parametrize(
    "experiment",
    [
        x
        for x in choices_of("experiment")
        if "algorithm" not in read_preset(f"experiment/{x}").settings
    ],
)
def test_every_preset_of_ppos_trains(fit, experiment):
    np.savez("cheetah.npz", observations=np.zeros((9, 17)), actions=np.zeros((9, 6)))
    paths = {"gail_drawing": ROOT / "examples/digits.npz", "gail_half_cheetah": "cheetah.npz"}
    own = {"dataset": {"path": paths[experiment]}} if experiment in paths else {}
    summary = fit(experiment=experiment, minibatch_size=64, num_frames=1, stop_at=None, **own)
    assert summary["status"] == "finished"
