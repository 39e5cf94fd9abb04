"""Whatever the kernels cannot do runs in PyTorch, and the start-up line says why."""

import os
import shutil

import pytest
import torch

from briskrl import Callback, Trainer, UserError, ppo
from briskrl.agents import Agent
from tests.helpers import ROOT, arguments, checkpoint_of, have_same_weights, run_cli, summary_of


@pytest.fixture
def checkout(tmp_path, fit):
    """A copy of the source with its compiled kernels, which a test may edit."""
    fit(num_frames=1)
    copy = tmp_path / "checkout"
    for folder in ("briskrl", "conf"):
        shutil.copytree(ROOT / folder, copy / folder)
    for module in ROOT.glob("*.py"):
        shutil.copy(module, copy)
    return copy


def test_an_edit_of_the_loss_takes_effect(fit, checkout):
    source = (checkout / "ppo.py").read_text()
    line = "policy_loss = -torch.min(ratio * advantages, clipped_ratio * advantages).mean()"
    assert line in source
    (checkout / "ppo.py").write_text(source.replace(line, "policy_loss = 0 * ratio.mean()"))
    done = run_cli(*arguments(log_dir="edited"), script=checkout / "trainer.py")
    assert "backend torch" in done.stderr
    assert "the loss in ppo.py" in done.stderr
    assert summary_of("edited")["loss/policy"] == 0


def test_a_read_only_install_compiles_says_so_and_trains(checkout, monkeypatch):
    # Root may write anywhere, so a file stands in the way of each place where Numba would cache.
    fused = checkout / "briskrl/backends/fused/__pycache__"
    shutil.rmtree(fused, ignore_errors=True)
    fused.touch()
    environment = {**os.environ, "HOME": str(fused), "XDG_CACHE_HOME": str(fused)}
    environment.pop("NUMBA_CACHE_DIR", None)
    environment["NUMBA_OPT"] = "0"  # it compiles sooner
    done = run_cli(*arguments(log_dir="a"), script=checkout / "trainer.py", env=environment)
    assert done.stderr.count("compiling the fused kernels") == 1
    assert summary_of("a")["backend"] == "fused"


def test_kernels_are_cached_between_processes(fit):
    fit()
    done = run_cli(*arguments())
    assert "backend fused" in done.stderr
    assert "compiling" not in done.stderr


def _with_term(term):
    original = ppo.ppo_loss

    def edited(agent, batch, settings):
        loss, statistics = original(agent, batch, settings)
        policy, values, _ = agent(batch.observations, batch.state, batch.starts)
        ratio = (policy.log_prob(batch.actions) - batch.log_probs).exp()
        return loss + term(agent, policy, values, ratio), statistics

    return edited


@pytest.mark.parametrize(
    "term",
    [
        lambda agent, policy, values, ratio: 1e-3 * policy.entropy().mean(),
        lambda agent, policy, values, ratio: 1e-4 * agent.actor[0].weight.square().sum(),
        lambda agent, policy, values, ratio: 1e-3 * values.square().mean(),
        lambda agent, policy, values, ratio: (ratio - 3).relu().mean(),
    ],
    ids=["entropy", "weight penalty", "value penalty", "only at large ratios"],
)
def test_a_small_further_term_is_noticed(fit, monkeypatch, term):
    monkeypatch.setattr(ppo, "ppo_loss", _with_term(term))
    assert fit(num_frames=1)["backend"] == "torch"
    with pytest.raises(UserError, match=r"backend=fused is not possible: the loss in ppo\.py"):
        fit(backend="fused")


def test_a_subclass_replaces_the_optimiser(fit, capsys):
    class Frozen(Trainer):
        @classmethod
        def build_optimizer(cls, agent):
            return torch.optim.SGD(agent.parameters(), lr=0.0)

    run = fit(Frozen)
    assert "backend torch, in PyTorch (the optimiser is your own)" in capsys.readouterr().err
    assert run["loss/approx_kl"] < 1e-7


def _trainer_with(change):
    class Changed(Trainer):
        @classmethod
        def build_agent(cls):
            agent = super().build_agent()
            return change(agent) or agent

    return Changed


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda agent: agent.actor.register_forward_hook(lambda *_: None) and None, "has a hook"),
        (lambda agent: agent.critic[0].requires_grad_(False) and None, "is frozen"),
        (lambda agent: agent.actor.insert(1, torch.nn.LayerNorm(64)) and None, "is a LayerNorm"),
        (lambda agent: agent.actor.__setitem__(1, torch.nn.ReLU()), "not a plain multilayer"),
        (lambda agent: agent.critic.__setitem__(0, agent.actor[0]), "shared parameters"),
        (lambda agent: type("Mine", (Agent,), {})(agent.layout), "the agent is your own"),
    ],
)
def test_a_changed_agent_runs_in_pytorch(fit, capsys, change, reason):
    assert fit(_trainer_with(change), num_frames=1)["backend"] == "torch"
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"optimizer": "RMSprop"}, "fused"),
        ({"optimizer": "adamw", "optimizer_kwargs": {"weight_decay": 0.1}}, "fused"),
        ({"optimizer": "sgd"}, "torch"),
        ({"optimizer_kwargs": {"amsgrad": True}}, "torch"),
        ({"bf16": True}, "torch"),
        ({"callbacks": [Callback()], "hidden_size": [8, 9, 10], "activation": "ELU"}, "fused"),
    ],
)
def test_the_choice_follows_the_settings(fit, settings, expected):
    assert fit(**settings)["backend"] == expected


def test_a_callback_that_replaces_weights_or_optimiser_state_is_followed(fit):
    class Replace(Callback):
        def on_update(self, run):
            run.optimizer.load_state_dict(run.optimizer.state_dict())
            for parameter in run.agent.parameters():
                parameter.data = parameter.data.clone()

    assert have_same_weights(fit(callbacks=[Replace()])["dir"], fit()["dir"])


def test_a_layer_frozen_during_the_run_is_not_ignored(fit):
    class Freeze(Callback):
        def on_update(self, run):
            if run.frames == 128:
                self.weight = run.agent.actor[0].weight.requires_grad_(False).clone()

    with pytest.raises(UserError, match="needs backend=torch"):
        fit(callbacks=[Freeze()])
    freeze = Freeze()
    run = fit(callbacks=[freeze], backend="torch")
    assert torch.equal(checkpoint_of(run["dir"])["agent"]["actor.0.weight"], freeze.weight)
