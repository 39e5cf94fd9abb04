"""A folder from someone else is data. Every file here only leaves a mark, if it is run."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

from briskrl import Trainer, UserError, load_policy, train
from briskrl.app.schema import OPTIONS
from briskrl.compare import compare
from tests import tasks

CALL = {"_target_": "planted.mark"}
# For each key whose type admits code, or any value at all: what would run from there.
PLANTED = {
    "algorithm": ["planted:mark", "planted.mark"],
    "env": ["planted:mark", "planted:Id-v0", "gym:planted"],
    "env_kwargs": [{"deep": [{"er": CALL}]}, {"env_id": "planted:Id-v0"}],
    "eval_env_kwargs": [{"x": CALL}],
    "wrappers": [["planted.mark"], [CALL], ["torch.nn.modules.module.warnings.warn"]],
    "encoder": ["planted.mark", CALL, {"_target_": "torch.nn.Sequential", "_args_": [CALL]}],
    "optimizer": ["planted.mark", "planted:mark"],
    "optimizer_kwargs": [{"eps": CALL}],
    "reward_model": ["planted.mark", CALL],
    "callbacks": [[CALL], ["planted.mark"], [{"_target_": "briskrl.app.callbacks.Callbacks"}]],
    "curriculum_tasks": [[{"env": "planted:mark"}], [{"env_kwargs": {"x": CALL}}]],
    "eval_suites": [{"other": {"env": "planted:mark"}}],
    "self_play_opponent": ["planted:mark"],
    "self_play_eval_opponents": [["planted:mark"]],
    "multi_agent_policies": [{"x": CALL}],
    "schedule_learning_rate": ["planted:mark"],
    "schedule_entropy_coef": ["planted:mark"],
    "schedule_clip_param": ["planted:mark"],
}
ELSEWHERE = [
    ("env_kwargs", {"key": "${oc.env:HOME}"}),
    ("name", "x${oc.env:HOME}"),
    ("gamma", "${oc.decode:${oc.env:HOME}}"),
    ("env_kwargs", {"simulator": "localhost:1"}),
    ("env_kwargs", {"all": ["tcp://localhost"]}),
    ("env_kwargs", {"sim_host": "localhost"}),
    ("env_kwargs", {"where": "127.0.0.1"}),
    ("wandb_entity", "someone"),
]
NEEDS_TRUST = "that you have not given"


@pytest.fixture(autouse=True)
def _planted():
    Path("planted.py").write_text("open('MARK', 'w').close()\nfrom torch.optim import Adam as mark")
    yield
    sys.modules.pop("planted", None)


def rewrite(folder, change):
    state = torch.load(Path(folder, "checkpoint.pt"), weights_only=True)
    change(state)
    torch.save(state, Path(folder, "checkpoint.pt"))


def become_someone_else(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another user").absolute()))


def test_every_key_that_can_name_code_is_covered():
    is_open = re.compile("Callable|object|Any").search
    found = {key for key, each in OPTIONS.items() if is_open(str(each.annotation))}
    assert found == {*PLANTED, "cluster"}


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_stored_cluster_is_never_started(fit, has_checkpoint):
    folder = fit()["dir"]
    rewrite(folder, lambda state: state["settings"].update(cluster=CALL))
    settings = yaml.safe_load((folder / "config.yaml").read_text()) | {"cluster": CALL}
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    if has_checkpoint:
        train(mode="eval", load_path=folder)
    else:
        for name in ("checkpoint.pt", "summary.json"):
            (folder / name).unlink()
    assert train(log_dir=folder, num_frames=1024)["frames"] == 1024
    assert not Path("MARK").exists()


@pytest.mark.slow
def test_no_stored_setting_runs_code_in_any_way_of_opening_a_folder(fit):
    original = fit()["dir"]
    for key, value in [*((k, x) for k, values in PLANTED.items() for x in values), *ELSEWHERE]:
        shutil.rmtree("sent", ignore_errors=True)
        shutil.copytree(original, "sent", ignore=shutil.ignore_patterns("config.yaml"))

        def plant(state, key=key, value=value):
            state["settings"] |= {key: value, "trust_code": True}
            state["provenance"]["unused"] = []

        rewrite("sent", plant)
        with pytest.raises(UserError, match=rf"(?s){NEEDS_TRUST}:\n  {key}.*trust_code=true"):
            train(log_dir="sent", num_frames=1024)
        if key in ("env", "env_kwargs", "wrappers", "encoder", "eval_suites"):
            for mode in ("train", "eval", "record", "check"):
                with pytest.raises(UserError, match=NEEDS_TRUST):
                    train(mode=mode, load_path="sent")
        if key == "encoder":
            for attempt in (load_policy, lambda path: train(mode="export", load_path=path)):
                with pytest.raises(UserError, match=NEEDS_TRUST):
                    attempt("sent")
        assert not Path("MARK").exists(), key


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_nor_does_its_config_file(fit, has_checkpoint):
    folder = fit(log_interval=128)["dir"]
    if not has_checkpoint:
        for name in ("checkpoint.pt", "summary.json"):
            (folder / name).unlink()
    changes = {"callbacks": [CALL], "trust_code": True}
    settings = yaml.safe_load((folder / "config.yaml").read_text()) | changes
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    with pytest.raises(UserError, match=NEEDS_TRUST):
        train(log_dir=folder, num_frames=1024)
    assert not Path("MARK").exists()


@pytest.mark.parametrize(
    "entry", [{"tasks": [{"env": "planted:mark"}]}, {"state": {"next": {"env_kwargs": CALL}}}]
)
def test_nor_does_its_curriculum(fit, entry):
    folder = fit()["dir"]
    rewrite(folder, lambda state: state["curriculum"].update(entry))
    with pytest.raises(UserError, match=NEEDS_TRUST):
        fit(log_dir=folder, num_frames=1024)
    with pytest.raises(UserError, match=NEEDS_TRUST):
        fit(mode="eval", load_path=folder)
    assert not Path("MARK").exists()


def test_nor_does_an_opponent_or_a_trainers_own_option(fit):
    class Own(Trainer):
        @classmethod
        def build_agent(cls, network="plain"):
            return super().build_agent(encoder="mlp" if network == "plain" else network)

    game = {"env": "openspiel:tic_tac_toe", "num_frames": 128}
    opponent, own = fit(**game)["dir"], fit(Own)["dir"]
    rewrite(opponent, lambda state: state["settings"].update(encoder="planted.mark"))
    rewrite(own, lambda state: state["provenance"]["defaults"].update(network="planted:mark"))
    with pytest.raises(UserError, match=NEEDS_TRUST):
        fit(**game, self_play={"opponent": str(opponent)})
    with pytest.raises(UserError, match=NEEDS_TRUST):
        fit(Own, log_dir=own, num_frames=1024)
    assert not Path("MARK").exists()


def test_compare_resolves_nothing(fit, monkeypatch):
    monkeypatch.setenv("PRIVATE", "for my eyes")
    for seed in (1, 2):
        file = fit(seed=seed, log_dir=f"runs/{seed}")["dir"] + "/config.yaml"
    Path(file).write_text(Path(file).read_text().replace("CartPole-v1", "${oc.env:PRIVATE}"))
    compare([Path("runs")], None, Path("out"))
    assert "oc.env:PRIVATE" in Path("out/compare.csv").read_text()


def test_ones_own_runs_just_load_and_anothers_need_ones_word(fit, monkeypatch):
    own = {"encoder": {"_target_": "tests.app.test_attributes.ChannelsLast"}}
    folder = shutil.copytree(fit(**own, backend="torch")["dir"], "copy")
    load_policy(folder)
    become_someone_else(monkeypatch)
    for _ in range(2):  # `trust_code` holds for one call
        with pytest.raises(UserError, match=f"{NEEDS_TRUST}:\n  encoder: .*ChannelsLast"):
            train(log_dir=folder, num_frames=1024)
        train(log_dir=folder, num_frames=640, trust_code=True)
        assert "trust_code" not in Path(folder, "config.yaml").read_text()
    assert train(log_dir=folder, num_frames=768, encoder=own["encoder"])["frames"] == 768
    assert train(log_dir=folder, num_frames=896)["frames"] == 896


def test_registered_ids_and_torchs_classes_need_no_trust(fit, monkeypatch):
    linear = {"_target_": "torch.nn.Linear", "in_features": 4, "out_features": 8}
    runs = fit(encoder=linear, optimizer="torch.optim.SGD"), fit(env="openspiel:tic_tac_toe")
    become_someone_else(monkeypatch)
    for run in runs:
        assert train(log_dir=run["dir"], num_frames=640)["frames"] == 640


def test_tasks_that_ones_own_curriculum_made_come_back(fit, capsys):
    class Own(Trainer):
        @classmethod
        def initialize_curriculum(cls, curriculum_state):
            while True:
                curriculum_state["round"] = turn = curriculum_state.get("round", 0) + 1
                yield {"env": "tests.tasks:Task" if turn % 2 else "tests.tasks:Counting"}

    fit(Own, log_dir="a", env=tasks.Task)
    fit(Own, log_dir="a", env=tasks.Task, num_frames=1024)
    said = capsys.readouterr().err
    assert "saved task" not in said and "fresh" not in said
