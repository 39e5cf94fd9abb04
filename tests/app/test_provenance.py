"""A run knows what made it, and no other code passes for that."""

import csv
import json
import subprocess
from pathlib import Path

import gymnasium as gym
import pytest
import torch
import yaml
from torch import nn

from briskrl import Agent, Trainer, UserError, load_policy, ppo_loss
from briskrl.compare import compare
from briskrl.networks import layers
from briskrl.studies.groups import group_results
from briskrl.studies.results import find_results
from tests import tasks
from tests.helpers import arguments, checkpoint_of, run_forked, summary_of


class Gelu(Trainer):
    @classmethod
    def build_agent(cls):
        agent = super().build_agent()
        agent.actor[1] = nn.GELU()
        return agent


class OtherEnv(Trainer):
    @classmethod
    def make_env(cls):
        return gym.make("CartPole-v0")


def weighted(weight):
    class Weighted(Trainer):
        @classmethod
        def build_ppo(cls):
            def own_loss(agent, batch, settings):
                return weight * ppo_loss(agent, batch, settings)[0], {"weight": weight}

            return super().build_ppo(loss=own_loss)

    return Weighted


def record_of(folder):
    return json.loads((Path(folder) / "provenance.json").read_text())


def test_the_record_names_the_trainer_the_parts_the_versions_and_the_commit(tmp_path):
    script = tmp_path / "code" / "mine.py"
    script.parent.mkdir()
    script.write_text(
        "from examples.custom_agent import *\nclass Mine(ResidualTrainer): pass\nMine.cli()"
    )
    git = ["git", "-C", script.parent, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "All"], ["tag", "-am", "One", "v1"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    script.write_text(script.read_text() + "\n")
    assert run_forked(*arguments(log_dir="a", num_frames=1), script=script).returncode == 0
    record = record_of("a")
    assert record == checkpoint_of("a")["provenance"]
    assert (record["trainer"], record["hooks"]) == ("Mine", ["build_agent"])
    assert record["parts"] == {"agent": "ResidualAgent", "optimizer": "Adam"}
    assert record["git"] == {"commit": commit, "dirty": True} and record["defaults"] == {
        "blocks": 2
    }
    assert record["versions"]["torch"] == torch.__version__ and "briskrl" in record["versions"]


def test_another_network_with_the_same_weights_is_refused_everywhere(fit):
    folder = fit(Gelu)["dir"]
    before = (folder / "config.yaml").read_text(), summary_of(folder)
    for attempt in (
        lambda: load_policy(folder),
        lambda: fit(mode="export", load_path=folder),
        lambda: fit(mode="eval", load_path=folder),
        lambda: fit(load_path=folder),
        lambda: fit(log_dir=folder, num_frames=1024),
    ):
        with pytest.raises(UserError, match=r"another policy of them.*through Gelu"):
            attempt()
    assert ((folder / "config.yaml").read_text(), summary_of(folder)) == before
    assert isinstance(Gelu.load_policy(folder / "checkpoint.pt").agent.actor[1], nn.GELU)
    assert isinstance(load_policy(folder, load_partial=True).agent.actor[1], nn.Tanh)
    assert fit(log_dir=folder, num_frames=1024, resume_ignore=["code"])["frames"] == 1024
    assert [(x["trainer"], x["until_frames"]) for x in record_of(folder)["earlier"]] == [
        ("Gelu", 512)
    ]


def test_an_edit_that_no_record_shows_is_caught_too(fit, monkeypatch):
    folder = fit(env="Pendulum-v1")["dir"]
    monkeypatch.setitem(layers.ACTIVATIONS, "tanh", nn.Softsign)
    with pytest.raises(UserError, match="another policy"):
        load_policy(folder)


def test_a_setting_that_is_changed_on_purpose_is_only_named(fit, capsys):
    load_policy(fit()["dir"], activation="relu")
    assert "with another activation this is not the saved policy" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_another_environment_or_loss_loads_anywhere_but_continues_only_as_itself(fit, capsys):
    for trainer, cause in ((OtherEnv, "environment is CartPole-v0"), (weighted(2), "loss is own")):
        folder = fit(trainer)["dir"]
        assert load_policy(folder).predict([0, 0, 0, 0])[0] in (0, 1)
        with pytest.raises(UserError, match=f"trained by {trainer.__name__}: its {cause}"):
            fit(log_dir=folder, num_frames=1024)
    folder = fit(OtherEnv)["dir"]
    assert "4 x CartPole-v0 in" in capsys.readouterr().err
    fit(mode="eval", load_path=folder, eval_episodes=1)
    assert "the environment is CartPole-v1 (was CartPole-v0)" in capsys.readouterr().err


def test_other_code_under_the_same_name_is_named(fit, capsys):
    def said(trainer=Trainer, **settings):
        fit(trainer, **settings)
        return capsys.readouterr().err.partition("with other code for: ")[2].partition(".")[0]

    assert said(env=lambda: tasks.Task(), log_dir="a") == ""
    assert said(env=lambda: tasks.Task(), log_dir="a") == ""
    assert said(env=lambda: tasks.Counting(), log_dir="a", num_frames=640) == "env"
    assert said(weighted(2), log_dir="b") == said(weighted(2), log_dir="b", num_frames=640) == ""
    assert said(weighted(3), log_dir="b", num_frames=768) == "build_ppo"


def table(by="settings"):
    compare([Path("runs")], "train/return", Path("out"), by)
    with open("out/compare.csv") as file:
        return {row["settings"]: int(row["counted"]) for row in csv.DictReader(file)}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_compare_keeps_methods_apart_or_groups_as_asked(fit, capsys):
    for number, trainer in enumerate((Trainer, Gelu, OtherEnv, weighted(2), weighted(3))):
        for seed in (1, 2):
            name = "base" if trainer is Trainer else "mine"
            fit(trainer, seed=seed, num_frames=256, log_dir=f"runs/{number}/{seed}", name=name)
    rows = table()
    assert list(rows.values()) == [2] * 5
    labels = [label.partition("=")[0] for label in rows]
    assert labels == ["OtherEnv", "Trainer", "Gelu", "Weighted code", "Weighted code"]  # by task
    assert table("folder") == {f"runs/{number}": 2 for number in range(5)}
    assert table("name") == {"base": 2, "mine": 6}  # and 2 on the other task
    assert "mine mixes: Gelu; Weighted" in capsys.readouterr().out


def test_curves_end_at_the_tables_figures(fit):
    for seed, pause in ((1, 0), (2, 0.002)):
        folder = fit(seed=seed, log_dir=f"runs/{seed}", log_interval=128)["dir"]
        lines = [
            json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()
        ]
        slowed = [row | {"time/seconds": row["frames"] * (1e-3 + pause)} for row in lines]
        Path(folder, "metrics.jsonl").write_text("\n".join(map(json.dumps, slowed)))
    (group,) = group_results(find_results([Path("runs")]), "train/return")
    seconds, value, *_ = group.band("time/seconds")[:, -1]
    assert (seconds, value) == pytest.approx((1.536, group.last()[1].mean()))


class OwnAgent(Trainer):
    @classmethod
    def build_agent(cls, envs, activation):
        return Agent(envs.layout, activation=activation)


class Swallowing(Trainer):
    @classmethod
    def build_agent(cls, envs, **kwargs):
        return Agent(envs.layout)


class Passing(Trainer):
    @classmethod
    def build_agent(cls, **kwargs):
        return super().build_agent(**kwargs)

    @classmethod
    def make_env(cls, max_episode_steps):
        return gym.make("CartPole-v1", max_episode_steps=max_episode_steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "settings", "unused"),
    [
        (OwnAgent, {"recurrent": "lstm", "activation": "relu"}, "recurrent"),
        (Swallowing, {"recurrent": "lstm", "layer_norm": True}, "layer_norm, recurrent"),
        (Passing, {"hidden_size": 8, "max_episode_steps": 9, "frame_stack": 2}, "frame_stack"),
        (Passing, {"max_episode_steps": 9, "frame_stack": 2, "num_workers": 1}, "frame_stack"),
        (Trainer, {"log_std_init": -1, "noise_beta": 1, "gamma": 0.9}, "log_std_init, noise_beta"),
    ],
)
@pytest.mark.usefixtures("torch_in_workers")
def test_a_key_that_nothing_used_is_named_and_not_recorded(trainer, settings, unused, fit, capsys):
    folder = fit(trainer, **settings, num_frames=1)["dir"]
    assert f"nothing uses {unused}:" in capsys.readouterr().err
    recorded = yaml.safe_load((folder / "config.yaml").read_text())
    assert settings.keys() - recorded.keys() == set(unused.split(", "))
    assert trainer.train(config_file=folder / "config.yaml", log_dir=folder, num_frames=256)
    assert "nothing uses" not in capsys.readouterr().err
