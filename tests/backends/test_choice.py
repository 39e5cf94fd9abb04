"""Whatever the tape cannot do runs in PyTorch, and the start-up line says why."""

import os
import shutil
import typing

import pytest
import torch

from briskrl import Trainer, UserError
from tests.helpers import ROOT, arguments, run_cli, summary_of


class Sorted(torch.nn.Module):
    def forward(self, x):
        return x.sort(1).values


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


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


@pytest.mark.slow
def test_an_edit_of_the_loss_takes_effect(fit, checkout):
    source = (checkout / "ppo.py").read_text()
    line = "policy_loss = -torch.min(ratio * advantages, clipped_ratio * advantages).mean()"
    assert line in source
    (checkout / "ppo.py").write_text(source.replace(line, "policy_loss = 0 * ratio.mean()"))
    done = run_cli(*arguments(log_dir="edited"), script=checkout / "trainer.py")
    assert "backend fused" in done.stderr
    assert summary_of("edited")["loss/policy"] == 0


@pytest.mark.slow
def test_a_read_only_install_compiles_says_so_and_trains(checkout):
    # Root may write anywhere, so a file stands in the way of each place for the cache.
    cache = checkout / "briskrl/backends/tape/native/__pycache__"
    shutil.rmtree(cache, ignore_errors=True)
    cache.touch()
    environment = {k: v for k, v in os.environ.items() if not k.endswith("CACHE_DIR")}
    environment |= {"HOME": str(cache), "XDG_CACHE_HOME": str(cache)}
    done = run_cli(*arguments(log_dir="a"), script=checkout / "trainer.py", env=environment)
    assert done.stderr.count("compiling the fused kernels") == 1
    assert summary_of("a")["backend"] == "fused"


@pytest.mark.slow
def test_no_later_run_compiles_anything_or_imports_torchs_compiler(fit):
    fit()
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    done = run_cli(*arguments(optimizer="rmsprop", recurrent="gru"), env=environment)
    assert "backend fused" in done.stderr
    assert "compiling" not in done.stderr and "torch._dynamo" not in done.stderr


def test_a_subclass_replaces_the_optimiser(fit):
    class Frozen(Trainer):
        @classmethod
        def build_optimizer(cls, agent):
            return torch.optim.SGD(agent.parameters(), lr=0.0)

    run = fit(Frozen)
    assert run["backend"] == "fused" and run["loss/approx_kl"] < 1e-7


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"optimizer": "sgd"}, "operations); cpu"),
        ({"optimizer": "adagrad"}, "; Adagrad steps in PyTorch)"),
        ({"optimizer_kwargs": {"amsgrad": True}}, "; Adam steps in PyTorch)"),
        ({"encoder": Sorted}, "operations, and PyTorch does sort at test_choice.py:"),
        ({"encoder": Branching}, "backend torch, in PyTorch (test_choice.py:"),
        ({"bf16": True}, "backend torch, in PyTorch (bf16=true)"),
    ],
)
def test_the_start_up_line_names_what_is_not_on_the_tape(fit, capsys, settings, expected):
    fit(**settings)
    assert expected in capsys.readouterr().err


def test_fused_is_refused_with_the_line_that_prevents_it(fit):
    line = Branching.forward.__code__.co_firstlineno + 1
    with pytest.raises(UserError, match=f"not possible: test_choice.py:{line} reads a tensor's"):
        fit(encoder=Branching, backend="fused")


def test_a_generic_type_that_is_first_named_in_a_step_is_no_obstacle(fit):
    """Torch 2.11's autograd names one, and typing_extensions has patched `typing`."""

    class Casting(torch.nn.Flatten):
        def __init__(self, observation_space):
            super().__init__()

        def forward(self, x):
            return typing.cast(typing.Sequence[type("New", (), {})], x)

    assert fit(encoder=Casting)["backend"] == "fused"


def test_a_conversion_in_inference_mode_is_recorded(fit):
    class Signs(torch.nn.Flatten):
        def __init__(self, observation_space):
            super().__init__()

        def forward(self, x):
            with torch.inference_mode():
                signs = (x > 0).float()
            return x + signs

    fused, plain = (fit(encoder=Signs, backend=each) for each in ("fused", "torch"))
    assert fused["loss/value"] == pytest.approx(plain["loss/value"], rel=1e-3)
