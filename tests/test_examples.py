"""Each example runs by the command in its docstring."""

import ast
import shlex
import subprocess
import sys

import pytest

from examples.custom_trainer import MyTrainer
from tests.helpers import ROOT, checkpoint_of, summary_of


def run_example(name, *more):
    docstring = ast.get_docstring(ast.parse((ROOT / "examples" / f"{name}.py").read_text()))
    _, *words = shlex.split(docstring.splitlines()[-1])
    words = [str(ROOT / word) if word == "trainer.py" else word for word in words]
    subprocess.run([sys.executable, *words, "use_wandb=false", "log_dir=a", *more], check=True)
    return summary_of("a")


def test_the_custom_environment_is_solved():
    assert run_example("custom_env", "num_frames=20_000")["eval/success"] == 1


def test_the_callback_stops_the_run():
    assert run_example("callback")["frames"] < 100_000
    assert checkpoint_of("a")["callbacks"]["StopOnStreak.0"]["streak"] > 0


def test_the_subclass_has_its_own_options_network_and_optimiser():
    assert run_example("custom_trainer", "num_frames=1")["backend"] == "fused"
    rates = [group["lr"] for group in checkpoint_of("a")["optimizer"]["groups"]]
    assert rates == pytest.approx([3e-4, 3e-3])
    assert MyTrainer.load_policy("a").agent.encoder.actor_size == 32


def test_the_rare_cases_fill_the_failure_buffer():
    assert run_example("rare_cases", "num_frames=1")["failure_buffer/size"] > 0


def test_reinforce_learns():
    summary = run_example("reinforce", "num_frames=40_000", "html_report=false")
    assert summary["eval/return"] > 100 and "loss/value" not in summary
