"""A run stores the interpolation that gives a secret, and never its value."""

import os
from pathlib import Path

import gymnasium as gym
import pytest
import yaml
from omegaconf import OmegaConf

from briskrl import Trainer, UserError, train
from briskrl.settings.layers import interpolate
from briskrl.settings.stored_form import stored
from tests.helpers import QUICK, arguments, checkpoint_of, run_forked

SECRET = "FAKE-0123456789"


@pytest.fixture(autouse=True)
def _secret(monkeypatch):
    monkeypatch.setenv("SIMULATOR", SECRET)


def make(key, fails=False):
    assert type(key) is str and os.environ["SIMULATOR"] in key
    if fails:
        raise ConnectionError(f"401 for {key}")
    return gym.make("CartPole-v1")


def holders():
    files = [each for each in Path().rglob("*") if each.is_file()]
    assert any(each.name == "config.yaml" for each in files)
    return [str(each) for each in files if SECRET.encode() in each.read_bytes()]


ENV = "tests.settings.test_secrets:make"


@pytest.mark.slow
def test_no_file_holds_it_and_a_resume_reads_it_anew(monkeypatch):
    words = arguments(
        env=ENV, use_wandb=True, html_report=True, tensorboard=True, eval_interval=999
    )
    task = "curriculum.tasks=[{env_kwargs:{key:'task-${oc.env:SIMULATOR}'}}]"
    more = task, "curriculum=adaptive", "success_return=999", "failure_buffer.size=9"
    done = run_forked(*words, "env_kwargs.key=${oc.env:SIMULATOR}", *more)
    assert done.returncode == 0, done.stderr
    assert not holders() and list(Path().rglob("*.wandb")) and SECRET not in done.stderr
    (saved,) = Path().rglob("checkpoint.pt")
    settings = yaml.safe_load(saved.with_name("config.yaml").read_text())
    assert settings["env_kwargs"] == {"key": "${oc.env:SIMULATOR}"}

    monkeypatch.setenv("SIMULATOR", "a new key")
    assert train(log_dir=saved.parent, num_frames=640, use_wandb=False)["frames"] == 640
    monkeypatch.delenv("SIMULATOR")
    with pytest.raises(UserError, match=r"Cannot resolve.*SIMULATOR"):
        train(log_dir=saved.parent, num_frames=1024)


def test_nor_does_the_record_of_an_error(fit):
    with pytest.raises(UserError, match="401 for"):
        fit(env=ENV, env_kwargs={"key": "?k=${oc.env:SIMULATOR}", "fails": True}, log_dir="a")
    assert "401 for ?k=${oc.env:SIMULATOR}" in Path("a/error.txt").read_text() and not holders()


def test_nor_does_a_part_of_a_larger_config():
    own = {"env": ENV, "env_kwargs": {"key": "${simulator.key}"}, "log_dir": "a"}
    whole = OmegaConf.create({"simulator": {"key": "${oc.env:SIMULATOR}"}, "rl": QUICK | own})
    Trainer.main(whole.rl)
    assert not holders() and train(log_dir="a", num_frames=640)["frames"] == 640


def test_a_value_from_a_variable_with_a_secrets_name_is_recognised(fit, monkeypatch):
    monkeypatch.setenv("SIMULATOR_API_KEY", SECRET)
    fit(env=ENV, env_kwargs={"key": os.environ["SIMULATOR_API_KEY"]}, log_dir="a")
    assert not holders() and train(log_dir="a", num_frames=640)["frames"] == 640


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("${token}", "${oc.env:SIMULATOR}"),
        ("${user}:${token}@x", "me:${oc.env:SIMULATOR}@x"),
        ("${section}", {"key": "${oc.env:SIMULATOR}", "user": "me"}),
        ("${oc.env:ABSENT,${oc.env:SIMULATOR}}", "${oc.env:ABSENT,${oc.env:SIMULATOR}}"),
        ("${vault:a}", "${vault:a}"),
        ("${oc.decode:'[${oc.env:SIMULATOR}]'}", ["<secret object>"]),
        ("${oc.decode:${oc.env:ABSENT,'3'}}", 3),
        (r"\${oc.env:SIMULATOR}", r"\${oc.env:SIMULATOR}"),
        ("${user}", "me"),
    ],
)
def test_a_secret_is_followed_through_references(value, expected):
    OmegaConf.register_new_resolver("vault", lambda _: SECRET, replace=True)
    others = {"token": "${oc.env:SIMULATOR}", "user": "me"}
    others["section"] = {"key": "${token}", "user": "${user}"}
    assert stored(interpolate({"value": value, **others})["value"]) == expected


def connect(api_key):
    return make(api_key)


@pytest.mark.slow
def test_text_that_is_typed_under_a_secrets_name_must_be_given_again():
    env = "tests.settings.test_secrets:connect"
    done = run_forked(*arguments(env=env, use_wandb=True), f"env_kwargs.api_key={SECRET}")
    assert done.returncode == 0, done.stderr
    assert not holders() and list(Path().rglob("overrides.yaml"))
    (saved,) = Path().rglob("checkpoint.pt")
    with pytest.raises(UserError, match=r"env_kwargs\.api_key held a secret"):
        train(log_dir=saved.parent, num_frames=640)
    again = {"env_kwargs": {"api_key": SECRET}, "use_wandb": False}
    assert train(log_dir=saved.parent, num_frames=640, **again)["frames"] == 640 and not holders()


@pytest.mark.slow
@pytest.mark.parametrize("word", [f"key={SECRET}", f"header=Bearer-{SECRET}"])
def test_what_the_shell_has_expanded_is_neither_stored_nor_printed(word, monkeypatch):
    if "header" in word:
        monkeypatch.setenv("SIMULATOR_KEY", SECRET)
    Path("failing.py").write_text(
        "from tests.tasks import Task\nclass Failing(Task):\n    left = 900\n"
        "    def __init__(self, **given): super().__init__(); self.given = given\n"
        "    def pay(self, action):\n        Failing.left -= 1\n"
        "        assert Failing.left, f'401 for {self.given}'\n        return 0\n"
    )
    words = arguments(env="failing:Failing", use_wandb=True, num_frames=None)
    done = run_forked(*words, f"env_kwargs.{word}")
    assert "401 for" in done.stderr and "To continue the run" in done.stderr
    assert SECRET not in done.stderr and not holders()


def test_a_games_own_words_are_no_secrets():
    given = {"secret": "crane", "pad_token": "</s>", "key": "blue_door_of_room", "seed_key": 7}
    assert stored(given) == given


def test_the_failure_buffers_file_holds_no_secret_and_loads_with_the_same_tasks(fit):
    task = {"env_kwargs": {"api_key": SECRET}}
    settings = {
        "env": lambda api_key: gym.make("CartPole-v1") if api_key == SECRET else None,
        "curriculum": {"kind": "adaptive", "tasks": [task]},
        "success_return": 999,
        "num_frames": 128,
        "backend": "torch",
    }
    first = fit(**settings, failure_buffer={"size": 9})["dir"]
    assert not holders()
    second = fit(**settings, failure_buffer={"size": 99, "load_path": first}, seed=1)["dir"]
    assert len(checkpoint_of(second)["curriculum"]["tasks"]) == 1
    lines = [(each / "failure_buffer.jsonl").read_text().splitlines() for each in (first, second)]
    assert lines[0] and set(lines[0]) < set(lines[1])
