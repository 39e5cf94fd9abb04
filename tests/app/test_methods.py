"""A trainer is one unit: its defaults take effect, and what its hooks decide is on record."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from torch import nn

import briskrl
from briskrl import Agent, Callback, Trainer, UserError, load_policy
from briskrl.app.configuration import configure
from briskrl.settings.composition import from_keywords
from briskrl.settings.yaml_files import read_yaml
from tests import tasks
from tests.helpers import checkpoint_of, have_same_weights


def configured(trainer, **settings):
    return configure(trainer, from_keywords(settings)).config


def layers_of(folder, trainer=Trainer):
    return {type(each) for each in trainer.load_policy(folder).agent.actor}


class Normed(Trainer):
    @classmethod
    def build_agent(cls, layer_norm=True, activation="relu"):
        return super().build_agent()


def test_a_default_in_a_signature_is_the_trainers_default_for_the_key(fit):
    folder = fit(Normed)["dir"]
    assert layers_of(folder) == {nn.Linear, nn.LayerNorm, nn.ReLU}
    assert have_same_weights(folder, fit(layer_norm=True, activation="relu")["dir"])
    assert layers_of(fit(Normed, activation="tanh", layer_norm=False)["dir"]) == {
        nn.Linear,
        nn.Tanh,
    }


def test_the_order_is_given_then_stored_then_the_trainer_then_a_preset(fit):
    class Child(Normed):
        defaults = {"algorithm": "dqn", "activation": "elu", "dqn": {"tau": 0.5}}

    found = configured(Child)
    assert (found["algorithm"], found["activation"], found["dqn_tau"]) == ("dqn", "elu", 0.5)
    assert configured(Child, experiment="sb3_dqn")["layer_norm"] is True
    assert configured(Child, algorithm="ppo")["dqn_tau"] == 1
    folder = fit()["dir"]
    assert configured(Normed, load_path=folder)["activation"] == "tanh"
    assert configured(Normed, log_dir=folder)["activation"] == "tanh"
    assert configured(Normed, load_path=folder, activation="gelu")["activation"] == "gelu"


def test_a_default_that_is_no_value_of_the_key_or_has_a_rival_is_refused():
    class Taken(Trainer):
        @classmethod
        def make_env(cls, exploration=0.1, seed=None):
            return tasks.Task()

    class Torn(Trainer):
        @classmethod
        def make_env(cls, gamma=0.5, seed=None): ...

        @classmethod
        def build_ppo(cls, gamma=0.9): ...

    with pytest.raises(UserError, match=r"exploration=0\.1, which is no value .* rename it"):
        configured(Taken)
    with pytest.raises(UserError, match="two defaults for gamma"):
        configured(Torn)


def test_own_options_may_have_the_names_of_what_only_built_in_hooks_get(fit):
    seen = []

    class Mine(Trainer):
        @classmethod
        def build_sampler(cls, method="a", parts=3, router=None, **kwargs):
            seen.append((method, parts, router))
            return super().build_sampler(**kwargs)

        @classmethod
        def build_ppo(cls, loss="huber"):
            seen.append(loss)
            return super().build_ppo()

    fit(Mine, num_frames=1, method="b", loss="square")
    assert seen == ["square", ("b", 3, None)]


class Fixed(Trainer):
    @classmethod
    def build_agent(cls):
        return super().build_agent(activation="relu")


def test_what_a_hook_passes_on_is_recorded_and_not_applied_twice(fit):
    class Doubling(Trainer):
        @classmethod
        def build_agent(cls, hidden_size):
            return super().build_agent(hidden_size=2 * hidden_size)

    folder = fit(Fixed, html_report=True)["dir"]
    assert json.loads((folder / "provenance.json").read_text())["passed"] == {"activation": "relu"}
    assert "activation" not in read_yaml(folder / "config.yaml")
    assert "relu" in (page := (folder / "report.html").read_text()) and "tanh" not in page

    folder = fit(Doubling, hidden_size=4)["dir"]
    assert checkpoint_of(folder)["provenance"]["passed"] == {"hidden_size": 8}
    again = Doubling.train(config_file=folder / "config.yaml", num_threads=1)["log_dir"]
    assert have_same_weights(folder, again)


def test_a_given_value_that_a_hook_discards_is_refused(fit):
    with pytest.raises(UserError, match="activation=elu would be discarded: a hook of Fixed"):
        fit(Fixed, activation="elu")
    assert fit(Fixed, activation="relu", num_frames=1)["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [True, False])
def test_advantages_are_edited_after_gae_and_not_before(fit, backend, in_place):
    def flatten(self, run, rollouts):
        if in_place:
            rollouts.advantages.mul_(0)
        else:
            rollouts.advantages = 0 * rollouts.advantages

    early, late = (type("Edit", (Callback,), {x: flatten}) for x in ("on_rollout", "on_targets"))
    with pytest.raises(UserError, match="Change them in on_targets"):
        fit(callbacks=[early])
    edited, still = fit(callbacks=[late], backend=backend), fit(learning_rate=0)
    ours, theirs = (checkpoint_of(each["dir"])["agent"] for each in (edited, still))
    assert torch.equal(ours["actor.0.weight"], theirs["actor.0.weight"])
    assert not torch.equal(ours["critic.0.weight"], theirs["critic.0.weight"])


def test_an_override_that_the_algorithm_never_calls_is_named(capsys):
    class Mine(Trainer):
        @classmethod
        def build_ppo(cls, decay=0.1): ...

    Mine.train(algorithm="dqn", num_frames=1, use_wandb=False, eval_interval=None)
    assert "Mine.build_ppo and its options have no effect" in capsys.readouterr().err


def test_on_targets_is_refused_where_it_would_never_be_called():
    never = type("Never", (Callback,), {"on_targets": lambda self, run: None})
    with pytest.raises(UserError, match="on_targets needs a learner"):
        briskrl.train(algorithm="dqn", callbacks=[never], use_wandb=False)


def test_an_agent_with_the_name_of_a_built_in_one_leads_to_its_trainer(fit):
    class Mine(Trainer):
        @classmethod
        def build_agent(cls):
            return super().build_agent(agent_class=type("QAgent", (Agent,), {}))

    with pytest.raises(UserError, match="Load it through Mine"):
        load_policy(fit(Mine, num_frames=1)["dir"])


@pytest.mark.slow
def test_the_version_is_ours():
    done = subprocess.run([sys.executable, "-m", "briskrl", "--version"], capture_output=True)
    assert done.stdout.decode().split() == ["briskrl", briskrl.__version__]
    assert briskrl.__version__ == version("briskrl")
