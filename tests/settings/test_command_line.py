"""`python trainer.py`, mostly in real processes."""

import os
import pty
import subprocess
import sys

import pytest

from briskrl import Trainer
from briskrl.app import schema
from briskrl.app.help import help_text
from briskrl.settings.yaml_files import read_yaml
from tests.helpers import (
    arguments,
    command,
    have_same_weights,
    run_cli,
    run_forked,
    start_forked,
    summary_of,
)


def test_help_gives_each_key_with_its_meaning():
    texts = (help_text(Trainer, [f"algorithm={name}", "all"]) for name in schema.ALGORITHMS)
    text = " ".join(" ".join(texts).split())
    for option in schema.OPTIONS.values():
        assert f" {option.name}=" in text and option.help in text


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("+learning_rat=0.1", "Did you mean learning_rate?"),
        ("learning_rat=0.1", "Did you mean learning_rate?"),
        ("env=Cartpole-v1", "Did you mean CartPole-v1?"),
        ("experiment=lunar", "lunar_lander"),
        ("seed=1,2", "--multirun"),
        ("hidden_size=[1,", "Cannot read hidden_size=[1,"),
        ("gamma", "Write key=value"),
    ],
)
def test_a_mistake_is_a_few_plain_lines(mistake, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["trainer.py", mistake])
    with pytest.raises(SystemExit, match=r"^1$"):
        Trainer.cli()
    printed = capsys.readouterr().err
    assert message in printed
    assert "Traceback" not in printed
    assert len(printed.splitlines()) < 16


@pytest.mark.slow
def test_a_constructor_that_exits_is_a_failure(num_workers):
    settings = {"env": "tests.tasks:Faulty", "num_workers": num_workers, "log_dir": "a"}
    done = run_forked(*arguments(**settings), "env_kwargs.fault=exit in constructor")
    assert done.returncode == 1
    assert "Environment 0: it called exit() while being built" in done.stderr
    assert "tasks.py" in done.stderr
    assert summary_of("a")["status"] == "failed"


def test_a_users_environment_file_and_settings_as_typed(tmp_path):
    (tmp_path / "my_envs.py").write_text("from tests.tasks import Task as Maze\n")
    (tmp_path / "mine.yaml").write_text("gamma: 0.5\nseed: 7\nenv_kwargs: {length: 2}\n")
    typed = ["env=my_envs:Maze", "+env_kwargs.length=9", "config_file=mine.yaml", "seed=0"]
    typed += ["log_dir=~/runs/é, (1)", "name=1.10", "group=false", "log_interval=1e3", "cuda=false"]
    done = run_forked(*arguments(), *typed, env={**os.environ, "HOME": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    saved = read_yaml(tmp_path / "runs/é, (1)/config.yaml")
    assert [saved[key] for key in ("gamma", "seed", "name", "group")] == [0.5, 0, "1.10", "false"]
    assert "log_dir" not in saved
    assert summary_of(tmp_path / "runs/é, (1)")["train/length"] == 9
    assert not (tmp_path / "outputs").exists()


@pytest.mark.slow
def test_runs_that_start_together_get_a_folder_each_and_print_plain_lines(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [start_forked(*arguments(), **pipes) for _ in range(2)]
    outputs = [process.communicate()[0] for process in processes]
    assert len(list(tmp_path.glob("outputs/*/*/checkpoint.pt"))) == 2
    assert "\x1b" not in outputs[0]
    assert " fps | 0:00:00 left" in outputs[0]


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar():
    reader, writer = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(command(*arguments()), stdout=writer, env=environment)
    os.close(writer)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):  # how a terminal says that it has closed
        while True:
            shown += os.read(reader, 4096) or os.read(-1, 1)
    assert process.wait() == 0
    assert all(piece in shown.decode() for piece in ("━", "return", "fps", "left"))


@pytest.mark.slow
def test_a_sweeps_jobs_equal_runs_made_alone_and_one_failure_stops_no_other(fit, tmp_path):
    done = run_forked("-m", *arguments(log_dir="sweep"), "env=Nothing-v0,CartPole-v1", "seed=1,2")
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert "Nothing-v0" in (tmp_path / "sweep/env=Nothing-v0,seed=2/error.txt").read_text()
    assert have_same_weights(tmp_path / "sweep/env=CartPole-v1,seed=2", fit(seed=2)["dir"])


def test_main_runs_in_a_users_own_hydra_app(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "num_frames: 64\nrollout_steps: 8\nuse_wandb: false\nseed: 0\n"
    )
    (tmp_path / "app.py").write_text(
        "import hydra\nfrom briskrl import Trainer\n"
        "@hydra.main('.', 'mine', version_base='1.3')\ndef app(cfg): Trainer.main(cfg)\napp()\n"
    )
    done = run_forked("seed=3", "hydra.run.dir=out", script="app.py")
    assert done.returncode == 0, done.stderr
    assert (summary_of("out")["frames"], read_yaml(tmp_path / "out/config.yaml")["seed"]) == (64, 3)


@pytest.mark.slow
def test_the_command_that_continues_a_run_names_the_module_that_was_run(tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/__main__.py").write_text(
        "import signal\nfrom briskrl import Callback, Trainer\n"
        "class Stop(Callback):\n    def on_update(self, run): signal.raise_signal(signal.SIGTERM)\n"
        "Trainer.cli()\n"
    )
    words = arguments(log_dir="a", callbacks="[{_target_:__main__.Stop}]")
    done = run_cli("study", *words, script="-m")
    assert f"{sys.executable} -m study config_file=" in done.stderr
