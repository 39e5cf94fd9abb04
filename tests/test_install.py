"""From a checkout, a wheel or a git URL, briskrl works beside modules that share its names."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from briskrl.backends.tape.native.library import cache_folders
from tests.helpers import ROOT, arguments, summary_of

EXAMPLES = [f"custom_{part}" for part in ("agent", "distribution", "loss", "buffer", "aggregator")]
EXAMPLES.append("reinforce")
ENVIRONMENT = """
import config, ppo
from agents.mine import LENGTH
from conf import settings
import gymnasium as gym, numpy as np

class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        reward = config.REWARD + ppo.REWARD + settings.REWARD
        return np.zeros(1, np.float32), reward, self.steps == LENGTH, False, {}
"""
SCRIPT = """
from briskrl import Trainer
from briskrl.agents import Agent
import config
from my_env import Mine

assert config.REWARD == 1

class MyTrainer(Trainer):
    @classmethod
    def make_env(cls):
        return Mine()

MyTrainer.cli()
"""
# Runs the scripts in one process, since each further one would import torch again.
IN_TURN = """
import os, runpy, sys

scripts, *settings = sys.argv[1:]
for script in scripts.split(","):
    sys.argv, sys.path[0] = [script, *settings, f"log_dir=runs/{script}"], os.path.dirname(script)
    runpy.run_path(script, run_name="__main__")
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setenv("BRISKRL_CACHE_DIR", str(cache_folders()[0]))  # to compile no kernels again
    files = {"config.py": "REWARD = 1", "ppo.py": "REWARD = 10", "agents/mine.py": "LENGTH = 3"}
    files |= {"conf/__init__.py": "", "conf/settings.py": "REWARD = 100"}
    files |= {"my_env.py": ENVIRONMENT, "script.py": SCRIPT}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)


def assert_trains(*command):
    settings = arguments(log_dir="run", num_workers=1, num_frames=1)
    subprocess.run(
        [*command, "experiment=acrobot", "env=my_env:Mine", "minibatch_size=64", *settings],
        check=True,
    )
    assert summary_of("run")["train/return"] == 333
    shutil.rmtree("run")


def install(folder, by_git):
    """Install a copy of the source in a new environment, and return that one's programs."""
    source, prefix = folder / "source", folder / "venv"
    for name in ("briskrl", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (
        *ROOT.glob("*.py"),
        ROOT / "pyproject.toml",
        ROOT / "README.md",
        ROOT / "MANIFEST.in",
    ):
        shutil.copy(path, source)
    requirement = str(source)
    if by_git:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
            subprocess.run([*git, *words], check=True, capture_output=True)
        requirement = f"git+{source.as_uri()}"
    venv.create(prefix)
    # The new environment borrows this one's libraries, but not its link to the checkout.
    (site,) = prefix.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "--quiet"]
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    subprocess.run([*pip, *options, requirement], check=True)
    shutil.rmtree(source)
    assert (site / "briskrl/ppo.py").exists() and not (site / "briskrl/ppo.pyi").exists()
    assert not (site / "config.py").exists() and not (site / "conf").exists()
    return prefix / "bin"


@pytest.mark.slow
def test_from_a_wheel(project, tmp_path_factory):
    programs = install(tmp_path_factory.mktemp("wheel"), by_git=False)
    assert_trains(programs / "briskrl")
    assert_trains(programs / "python", "script.py")
    unrelated = subprocess.run(
        [programs / "python", "-I", "-c", "import config"], capture_output=True
    )
    assert b"No module named 'config'" in unrelated.stderr
    shutil.copytree(ROOT / "examples/project", "project")
    scripts = [shutil.copy(ROOT / f"examples/{name}.py", ".") for name in EXAMPLES]
    scripts.append("project/train.py")
    settings = arguments(experiment="pendulum", minibatch_size=64, num_frames=1)
    subprocess.run([programs / "python", "-c", IN_TURN, ",".join(scripts), *settings], check=True)
    for script in scripts:
        assert summary_of(f"runs/{script}")["status"] == "finished"


@pytest.mark.slow
def test_from_a_git_url(project, tmp_path_factory):
    programs = install(tmp_path_factory.mktemp("git"), by_git=True)
    assert_trains(programs / "python", "-m", "briskrl")


@pytest.mark.slow
def test_from_a_checkout(project, monkeypatch):
    assert_trains(sys.executable, ROOT / "trainer.py")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    assert_trains(sys.executable, "script.py")


@pytest.mark.slow
@pytest.mark.parametrize("first", ["trainer", "briskrl", "ppo"])
def test_in_a_checkout_a_top_level_module_is_the_packages_own(first):
    code = f"import {first}; from trainer import Trainer; from ppo import PPO; import briskrl.ppo"
    code += "; assert Trainer is briskrl.Trainer and PPO is briskrl.ppo.PPO"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
