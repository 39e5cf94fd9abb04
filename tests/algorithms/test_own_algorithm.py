"""An algorithm from outside: examples/pqn.py in a user's folder, and a constrained PPO."""

import ast
import shutil
import sys
from dataclasses import dataclass, make_dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces

import briskrl
from briskrl import (
    Callback,
    MinibatchLearner,
    PPOAlgorithm,
    Trainer,
    UserError,
    load_policy,
    option,
    train,
)
from briskrl.algorithms.sac import SACAlgorithm, SACSettings
from briskrl.app.configuration import configure
from briskrl.settings.composition import from_keywords
from briskrl.settings.yaml_files import read_yaml
from briskrl.studies.groups import group_results
from briskrl.studies.results import find_results
from examples.pqn import PQN
from tests.helpers import ROOT, Crash, CrashAt, Watch, checkpoint_of, have_same_weights

QUIET = {"use_wandb": False, "html_report": False, "num_workers": 0, "num_threads": 1}
SMALL = QUIET | {"num_envs": 4, "rollout_steps": 16, "num_frames": 256, "eval_interval": None}
SMALL |= {"num_minibatches": 2, "hidden_size": 16}


def configured(trainer=Trainer, **settings):
    return configure(trainer, from_keywords(settings)).config


def command_line(monkeypatch, *words, **settings):
    plain = {"None": "null", "False": "false"}
    typed = [f"{key}={plain.get(str(x), x)}" for key, x in settings.items()]
    monkeypatch.setattr(sys, "argv", ["trainer.py", *words, *typed])
    Trainer.cli()


@pytest.fixture
def mine(monkeypatch):
    """The example, copied into the working directory."""
    shutil.copy(ROOT / "examples/pqn.py", "my_methods.py")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield "my_methods:PQN"
    sys.modules.pop("my_methods", None)


def test_the_example_is_short_and_uses_only_public_names():
    text = (ROOT / "examples/pqn.py").read_text()
    imports = [each for each in ast.walk(ast.parse(text)) if isinstance(each, ast.ImportFrom)]
    (ours,) = [each for each in imports if "briskrl" in each.module]
    assert ours.module == "briskrl" and {each.name for each in ours.names} <= {*briskrl.__all__}
    assert len(text.splitlines()) <= 125


@pytest.mark.slow
def test_it_solves_cartpole_fused_and_is_loaded_and_exported(mine):
    summary = train(algorithm=mine, log_dir="a", stop_at=500, eval_interval=20_000, **QUIET)
    assert (summary["backend"], summary["eval/return"]) == ("fused", 500)
    assert train(mode="eval", load_path="a", **QUIET)["eval/return"] == 500
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(train(mode="export", load_path="a")["path"])
    observations = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
    (actions,) = session.run(["action"], {"observation": observations})
    assert (actions == load_policy("a").predict(observations)[0]).all()


def test_it_resumes_exactly_with_only_its_folder_given(mine, backend):
    own = SMALL | {"algorithm": mine, "pqn": {"epsilon_frames": 200}, "backend": backend}
    with pytest.raises(Crash):
        train(**own, log_dir="a", callbacks=[CrashAt(128)])
    assert train(log_dir="a", callbacks=[], num_workers=0, num_threads=1)["frames"] == 256
    train(**own, log_dir="b")
    assert have_same_weights("a", "b")
    assert read_yaml(Path("a/config.yaml"))["pqn"]["epsilon_frames"] == 200
    with pytest.raises(UserError, match=r"pqn\.epochs: 4 in the run, 1 now"):
        train(log_dir="a", pqn={"epochs": 1}, num_frames=512)


def test_the_tape_agrees_with_pytorch():
    for backend in ("fused", "torch"):
        train(algorithm=PQN, **SMALL | {"num_frames": 64}, backend=backend, log_dir=backend)
    weights = (checkpoint_of(each)["agent"] for each in ("fused", "torch"))
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)


def test_someone_elses_folder_does_not_import_its_algorithm(mine, monkeypatch, tmp_path):
    train(algorithm=mine, log_dir="a", **SMALL)
    del sys.modules["my_methods"]
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    for opening in (lambda: load_policy("a"), lambda: train(log_dir="a")):
        with pytest.raises(UserError, match="algorithm: 'my_methods:PQN'"):
            opening()
    assert "my_methods" not in sys.modules
    assert load_policy("a", trust_code=True).predict([0.0] * 4)[0] in (0, 1)
    with pytest.raises(UserError, match="trust_code"):  # trusting it once is not giving it
        load_policy("a")


def test_an_edit_of_the_algorithm_is_noticed(mine):
    train(algorithm=mine, log_dir="a", **SMALL)
    file = Path("my_methods.py")
    file.write_text(file.read_text().replace("loss = 0.5 *", "loss = 0.25 *"))
    del sys.modules["my_methods"]
    with pytest.raises(UserError, match="other code for: algorithm"):
        train(algorithm=mine, log_dir="a", **SMALL)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pqn": {"q_lambda": 2}}, "pqn.q_lambda=2 is out of range"),
        ({"pqn": {"epoch": 2}}, "Unknown key pqn.epoch. Did you mean pqn.epochs"),
        ({"clip_param": 0.1}, "clip_param does not apply to algorithm=examples.pqn:PQN"),
        ({"layer_norm": False}, "diverges without layer_norm"),
        ({"algorithm": "ppo", "pqn": {"epochs": 2}}, "Unknown key pqn"),
        ({"algorithm": "examples.pqn:QLambda"}, "no subclass of briskrl.Algorithm"),
        ({"algorithm": "briskrl:Algorithm"}, "needs the method learner"),
        ({"algorithm": "moved:PQN"}, "algorithm=moved:PQN: There is no module"),
        ({"algorithm": "PQN"}, "or a class as module:Class"),
    ],
)
def test_its_keys_are_checked(settings, message):
    with pytest.raises(UserError, match=message):
        configured(**{"algorithm": "examples.pqn:PQN"} | settings)


def test_a_subclass_adds_to_its_parents_keys_and_defaults():
    class Gentle(SACAlgorithm):
        class Settings(SACSettings):  # it need not say that it is a dataclass
            penalty: float = 0.1
            sizes: tuple[int, ...] = (1, 2)

        defaults = {"gamma": 0.9}

    config = configured(algorithm=Gentle, sac={"tau": 0.5}, gentle={"penalty": "1e-2"})
    assert (config["gamma"], config["hidden_size"]) == (0.9, 128)
    settings = Gentle(config).settings
    assert (settings.tau, settings.penalty, settings.sizes) == (0.5, 0.01, (1, 2))
    with pytest.raises(UserError, match="must subclass its parent's Settings"):
        type("Forgetful", (SACAlgorithm,), {"Settings": PQN.Settings})


def test_a_subclass_of_ppo_has_its_own_loss_and_resumes(fit):
    class Decayed(PPOAlgorithm):
        class Settings:
            decay: float = 0.5

        def loss(self, agent, batch, settings):
            loss, statistics = super().loss(agent, batch, settings)
            penalty = self.settings.decay * agent.actor[0].weight.square().sum()
            return loss + penalty, statistics | {"penalty": penalty}

    whole = fit(algorithm=Decayed)
    assert whole["backend"] == "fused" and whole["loss/penalty"] > 0
    half = fit(algorithm=Decayed, num_frames=256)["dir"]
    assert have_same_weights(fit(algorithm=Decayed, log_dir=half)["dir"], whole["dir"])


def test_presets_may_name_a_method(mine, monkeypatch, capsys):
    presets = {"algorithm/short": f"algorithm: {mine}\npqn: {{epochs: 2}}"}
    presets["experiment/pqn"] = f"algorithm: {mine}\npqn: {{epochs: 3}}\ngamma: 0.5"
    presets["experiment/relu"] = f"algorithm: {__name__}:Relu\nactivation: elu"
    for name, text in presets.items():
        Path(f"own/{name}").parent.mkdir(parents=True, exist_ok=True)
        Path(f"own/{name}.yaml").write_text(f"# @package _global_\n{text}")

    def shown(*words):
        command_line(monkeypatch, *words, "--config-dir", "own", "--cfg", "job")
        return yaml.safe_load(capsys.readouterr().out)

    assert [shown(x)["pqn"]["epochs"] for x in ("algorithm=short", "experiment=pqn")] == [2, 3]
    assert shown("experiment=relu")["activation"] == "elu"
    assert "pqn" not in (ppo := shown("experiment=pqn", "algorithm=ppo")) and ppo["gamma"] == 0.5


@pytest.mark.parametrize(
    ("name", "members", "message"),
    [
        ("Mine", {"defaults": {"gama": 0.5}}, "Unknown key gama. Did you mean gamma"),
        ("Mine", {"defaults": {"callbacks": []}}, "which a user's would replace"),
        ("Mine", {"Settings": make_dataclass("S", [("kind", range, range(1))])}, "a file can hold"),
        ("Mine", {"shared_keys": {"gama"}}, "has no key gama. Did you mean gamma"),
        (
            "Eval",
            {"Settings": type("S", (), {"__annotations__": {"steps": int}, "steps": 1})},
            "taken",
        ),
    ],
)
def test_a_mistake_in_the_class_is_named(name, members, message):
    with pytest.raises(UserError, match=message):
        configured(algorithm=type(name, (PPOAlgorithm,), members))


class Relu(Trainer):
    defaults = {"activation": "relu"}

    @classmethod
    def build_callbacks(cls, bonus: float = 0.0):
        return [Bonus(bonus)]


class Bonus(Callback):
    def __init__(self, bonus):
        self.bonus = bonus

    def on_update(self, run):
        run.log("bonus", self.bonus)


@pytest.mark.slow
def test_a_sweep_compares_methods_and_each_job_takes_its_own_keys(mine, monkeypatch):
    names = ["ppo", "dqn", mine, f"{__name__}:Relu"]
    words = ["-m", f"algorithm={','.join(names)}", "pqn.epochs=1", "dqn.tau=0.5", "bonus=2"]
    short = QUIET | {"num_frames": 1024, "eval_interval": None, "log_dir": "runs", "ppo_epoch": 1}
    command_line(monkeypatch, *words, **short)
    files = [read_yaml(each) for each in Path("runs").glob("*/config.yaml")]
    ppo, dqn, pqn, relu = (next(x for x in files if x["algorithm"] == name) for name in names)
    assert (ppo["ppo_epoch"], dqn["dqn"]["tau"], pqn["pqn"]["epochs"]) == (1, 0.5, 1)
    assert (ppo["activation"], relu["activation"], relu["bonus"]) == ("tanh", "relu", 2)
    assert not {"dqn", "pqn", "bonus"} & ppo.keys() and not {"dqn", "ppo_epoch"} & pqn.keys()
    labels = {each.label for each in group_results(find_results([Path("runs")]), "train/return")}
    assert {label.split()[-1] for label in labels} == {f"algorithm={name}" for name in names}
    with pytest.raises(SystemExit):  # no job of this sweep has the section
        command_line(
            monkeypatch, "-m", "algorithm=ppo,a2c", "dqn.tau=0.5", **short | {"log_dir": "b"}
        )
    assert "dqn.tau does not apply" in Path("b/algorithm=a2c/error.txt").read_text()


def test_help_shows_what_applies_with_the_algorithms_defaults(mine, monkeypatch, capsys):
    def shown(*words):
        command_line(monkeypatch, "--help", *words)
        return capsys.readouterr().out

    ppo, dqn, pqn = shown(), shown("algorithm=dqn"), shown(f"algorithm={mine}")
    assert "clip_param=0.2" in ppo and "dqn.tau" not in ppo and len(ppo.splitlines()) < 130
    assert "dqn.dueling=true" in dqn and "clip_param" not in dqn and "sac." not in dqn
    assert "The parallelised Q-network\n  pqn.q_lambda=0.95" in pqn and "num_envs=32" in pqn
    assert "0 is Q-learning." in shown(f"algorithm={mine}", "pqn") and "Q-learning." not in pqn
    command_line(monkeypatch, f"algorithm={mine}", "--cfg", "job")
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["num_envs"], config["pqn"]["epochs"]) == (32, 4) and not Path("outputs").exists()


class Throttle(gym.Env):
    """Going fast pays 1 and costs 1, for ten steps."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        observation = np.array([self.steps / 10], np.float32)
        return observation, float(action), self.steps == 10, False, {"cost": float(action)}


class Multiplier(Callback):
    def __init__(self, limit):
        self.limit, self.value = limit, 0.0

    def on_episode(self, run, episode):
        self.value = max(0.0, self.value + 1e-3 * (episode.info["sum/cost"] - self.limit))

    def on_targets(self, run, rollouts):
        cost = rollouts.extras["cost"]
        rollouts.extras["penalty"] = self.value * (cost - cost.mean())


class PolicyGradient(MinibatchLearner):
    computes_advantages = True

    def loss(self, agent, batch, settings):
        policy, _, _ = agent(batch.observations, batch.state, batch.starts)
        advantages = batch.returns - batch.returns.mean() - batch.extras["penalty"]
        loss = -(policy.log_prob(batch.actions) * advantages).mean() - 0.5 * policy.entropy().mean()
        return loss, {"policy": loss}

    def update(self, rollouts):
        self.compute_targets(gamma=0, gae_lambda=0)
        return self.run_epochs(1)


class Constrained(PPOAlgorithm):
    @dataclass
    class Settings:
        limit: float = option(3.0, "The most that an episode may cost.")

    defaults = {"step_infos": ["cost"], "normalize_reward": False, "learning_rate": 1e-2}

    def callbacks(self):
        return [Multiplier(self.settings.limit)]

    def learner(self, parts):
        return PolicyGradient(parts, self.settings, self.minibatch_size(parts))


@pytest.mark.slow
@pytest.mark.parametrize("limit", [3, 7])
def test_a_constrained_method_runs_fused_and_keeps_its_callback_beside_the_users(limit):
    watch, own = Watch(), {"constrained": {"limit": limit}, "num_frames": 30_000}
    summary = train(algorithm=Constrained, env=Throttle, callbacks=[watch], **SMALL | own)
    costs = [episode.info["sum/cost"] for episode in watch.episodes[-1500:]]
    assert summary["backend"] == "fused" and np.mean(costs) == pytest.approx(limit, abs=0.3)


def test_a_hook_builds_a_fused_learner_from_its_parts(fit):
    class Cloning(MinibatchLearner):
        def loss(self, agent, batch, settings):
            policy, _, _ = agent(batch.observations, batch.state, batch.starts)
            return -policy.log_prob(torch.ones_like(batch.actions)).mean(), {}

        def update(self, rollouts):
            return self.run_epochs(4)

    class Mine(Trainer):
        @classmethod
        def build_learner(cls, parts):
            return Cloning(parts, None, minibatch_size=32)

    summary = fit(Mine, env=Throttle, learning_rate=0.01, log_interval=128)
    assert summary["backend"] == "fused" and summary["train/return"] > 9.5
