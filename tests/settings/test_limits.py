"""Sizes that would hang are refused, large ones take linear work, and other tools' ways are met."""

import sys

import numpy as np
import pytest
from stable_baselines3.common import vec_env

from briskrl import Trainer, UserError
from briskrl.curricula import tasks
from briskrl.envs import vectorize
from briskrl.reporting.aggregators import InfosAggregator
from briskrl.settings.yaml_files import read_yaml
from briskrl.spaces.actions import ActionLayout
from tests.helpers import Watch, arguments
from tests.tasks import Level, Task

ALIASES = "".join(f"  a{n}: &a{n} [{f'*a{n - 1}, ' * 9 if n else 0}]\n" for n in range(9))
REFERENCES = "".join(f"  a{n}: x{f'${{env_kwargs.a{n - 1}}}' * 9 * bool(n)}\n" for n in range(9))
FILES = {
    "nested": ("env_kwargs: " + "{a: " * 100 + "1" + "}" * 100, "deeper than the limit of 32"),
    "itself": ("env_kwargs: &a {b: *a}", "holds itself"),
    "aliases": (f"env_kwargs:\n{ALIASES}", "aliases written out"),
    "references": (f"env_kwargs:\n{REFERENCES}", "references written out"),
    "relative": (f"env_kwargs:\n{REFERENCES}".replace("{env_kwargs", "{"), "references written"),
}


def cli(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["trainer.py", *words])
    Trainer.cli()


@pytest.mark.parametrize("key", ["num_envs", "num_layers", "eval_episodes", "frame_stack"])
def test_a_size_has_a_stated_limit(fit, key):
    with pytest.raises(UserError, match=f"{key}=.* at most"):
        fit(**{key: 10**9})


@pytest.mark.parametrize("name", FILES)
def test_a_small_file_cannot_grow_without_limit(fit, tmp_path, name, monkeypatch, capsys):
    text, message = FILES[name]
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/big.yaml").write_text(f"# @package _global_\n{text}")
    with pytest.raises(UserError, match=message):
        fit(config_file=tmp_path / "experiment/big.yaml")
    with pytest.raises(SystemExit):
        cli(monkeypatch, "--config-dir", str(tmp_path), "experiment=big")
    assert message in capsys.readouterr().err


def test_neither_can_the_command_line_or_an_argument(fit, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        cli(monkeypatch, "env_kwargs.a=" + "[" * 100 + "]" * 100)
    assert "deeper than the limit" in capsys.readouterr().err
    itself = {}
    itself["a"] = itself
    with pytest.raises(UserError, match="holds itself"):
        fit(env_kwargs=itself)


def test_a_sweep_agents_none_and_dict_are_read(monkeypatch, tmp_path):
    words = "target_kl=None", "env_kwargs={'length': 3}", "schedule={'learning_rate': 'linear'}"
    cli(monkeypatch, *arguments(env="tests.tasks:Task", log_dir="a"), *words)
    config = read_yaml(tmp_path / "a/config.yaml")
    assert (config["target_kl"], config["env_kwargs"]) == (None, {"length": 3})
    assert config["schedule"]["learning_rate"] == "linear"


def test_a_large_array_in_an_info_is_kept_only_for_code_that_can_read_it(fit, monkeypatch):
    class Heavy(Task):
        def info(self):
            return {"map": np.zeros(10_000)}

    seen, watch = [], Watch()
    monkeypatch.setattr(InfosAggregator, "update", lambda _, episodes: seen.extend(episodes))
    fit(env=Heavy)
    assert seen[0].info == {"map": None}
    fit(env=Heavy, callbacks=[watch])
    assert watch.episodes[0].info["map"].shape == (10_000,)


def test_a_resume_decodes_each_action_once_however_many_environments(fit, monkeypatch):
    settings = {"env": lambda: Task(99), "num_envs": 50, "rollout_steps": 8, "normalize_obs": False}
    folder, rows, decoder = fit(**settings, num_frames=400)["dir"], [], ActionLayout.decoder

    def counting(self):
        return lambda actions: rows.append(len(actions)) or decoder(self)(actions)

    monkeypatch.setattr(ActionLayout, "decoder", counting)
    fit(**settings, num_frames=800, log_dir=folder)
    assert sum(rows) == 400 + 400


def test_many_tasks_are_not_compared_in_pairs(fit, monkeypatch):
    comparisons = []
    monkeypatch.setattr(tasks.Task, "__eq__", lambda *pair: comparisons.append(pair))
    listed = [{"options": {"level": level}} for level in range(300)]
    fit(env=Level, curriculum={"kind": "adaptive", "tasks": listed})
    assert len(comparisons) < 300


def test_subproc_forks_only_on_linux(monkeypatch):
    methods = []
    monkeypatch.setattr(vec_env, "SubprocVecEnv", lambda _, method: methods.append(method))
    for platform in ("linux", "darwin"):
        monkeypatch.setattr(sys, "platform", platform)
        vectorize._sb3_vec_env(Task, 0, vectorize.Vectorization(2, vec_env="subproc"))
    assert methods == ["fork", None]
