"""Each example runs by the command in its docstring."""

import ast
import shlex

import pytest
import torch
from gymnasium import spaces
from torch import nn

from briskrl import Trainer, UserError, ppo_loss
from examples.custom_agent import ResidualTrainer
from examples.custom_aggregator import MedianTrainer
from examples.custom_buffer import WorstTrainer
from examples.custom_distribution import LaplaceTrainer
from examples.custom_encoder import NormalizedPixels
from examples.custom_loss import SmoothTrainer
from examples.custom_trainer import MyTrainer
from examples.reinforce import ReinforceTrainer
from tests import tasks
from tests.helpers import (
    ROOT,
    Crash,
    KillAt,
    checkpoint_of,
    have_same_weights,
    run_forked,
    summary_of,
    timeless_rows,
)


def run_example(name, *more):
    docstring = ast.get_docstring(ast.parse((ROOT / "examples" / f"{name}.py").read_text()))
    _, *words = shlex.split(docstring.splitlines()[-1])
    words = [str(ROOT / word) if word == "trainer.py" else word for word in words]
    done = run_forked(*words[1:], "use_wandb=false", "log_dir=a", *more, script=words[0])
    assert done.returncode == 0, done.stderr
    return summary_of("a")


@pytest.mark.slow
def test_the_custom_environment_is_solved():
    assert run_example("custom_env", "num_frames=20_000")["eval/success"] == 1


@pytest.mark.slow
def test_the_custom_game_is_won_where_it_can_be():
    summary = run_example("custom_game", "num_frames=20_000", "eval_episodes=100")
    assert summary["eval/win"] > 0.45  # against perfect play, one of the two sides can


@pytest.mark.slow
def test_the_callback_stops_the_run():
    assert run_example("callback")["frames"] < 100_000
    assert checkpoint_of("a")["callbacks"]["StopOnStreak.0"]["streak"] > 0


@pytest.mark.slow
def test_the_subclass_has_its_own_options_network_and_optimiser():
    assert run_example("custom_trainer", "num_frames=1")["backend"] == "fused"
    rates = [group["lr"] for group in checkpoint_of("a")["optimizer"]["groups"]]
    assert rates == pytest.approx([3e-4, 3e-3])
    assert MyTrainer.load_policy("a").agent.encoder.actor_size == 32


@pytest.mark.slow
def test_the_skewed_taxi_fills_the_failure_buffer():
    assert run_example("skewed_taxi", "num_frames=1")["failure_buffer/size"] > 0


@pytest.mark.slow
def test_reinforce_learns():
    summary = run_example("reinforce", "num_frames=40_000", "html_report=false")
    assert summary["eval/return"] > 100 and "loss/value" not in summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "metric"),
    [
        (ResidualTrainer, "loss/value"),
        (LaplaceTrainer, "train/action_std"),
        (SmoothTrainer, "loss/change"),
        (ReinforceTrainer, "loss/policy"),
        (WorstTrainer, "replay/return"),
        (MedianTrainer, "train/median_return"),
    ],
)
def test_each_own_part_evaluates_resumes_and_exports(trainer, metric, fit, tmp_path):
    settings = {"env": "Pendulum-v1", "max_episode_steps": 20, "num_frames": 768}
    settings |= {"eval_interval": 512, "eval_episodes": 2, "save_interval": 256}
    whole = fit(trainer, **settings)
    assert metric in whole
    assert whole["backend"] == ("torch" if trainer is ReinforceTrainer else "fused")
    folder = tmp_path / "stopped"
    with pytest.raises(Crash):
        fit(trainer, **settings, log_dir=folder, callbacks=[KillAt(384)])
    fit(trainer, **settings, log_dir=folder, callbacks=[])
    assert have_same_weights(folder, whole["dir"])
    assert timeless_rows(folder) == timeless_rows(whole["dir"])
    again = fit(trainer, mode="eval", load_path=folder / "checkpoint.pt", eval_episodes=2)
    assert again["eval/return"] == pytest.approx(whole["eval/return"])
    assert fit(trainer, mode="export", load_path=folder)["path"].endswith("policy.onnx")


def test_next_observations_on_the_tape_are_pytorchs_as_their_store_grows(fit):
    settings = {"env": "Pendulum-v1", "max_episode_steps": 7, "smoothness": 1e3}
    fused, plain = (fit(SmoothTrainer, **settings, backend=name) for name in ("fused", "torch"))
    assert fused["loss/change"] == pytest.approx(plain["loss/change"], rel=1e-3)


def test_a_loss_needs_no_statistics_and_may_give_plain_numbers(fit, backend):
    class Bare(Trainer):
        @classmethod
        def build_ppo(cls):
            return super().build_ppo(loss=lambda *given: (ppo_loss(*given)[0], {"half": 0.5}))

    assert fit(Bare, backend=backend)["loss/half"] == 0.5
    with pytest.raises(UserError, match="target_kl needs an approx_kl"):
        fit(Bare, backend=backend, target_kl=0.01)


def test_a_buffer_that_is_false_while_empty_is_used(fit):
    class Sized(WorstTrainer):
        @classmethod
        def build_failure_buffer(cls):
            buffer = super().build_failure_buffer()
            methods = {"__len__": lambda self: len(self.returns)}
            return type("Sized", (type(buffer),), methods)(buffer.size)

    assert "replay/return" in fit(Sized, env=tasks.Lottery)


def test_an_encoder_that_keeps_an_activation_is_evaluated_beside_training(fit):
    class Keeping(nn.Linear):
        def forward(self, observations):
            self.kept = {"features": super().forward(observations)}
            return self.kept["features"]

        def auxiliary_loss(self):
            return torch.square(self.kept["features"]).mean()

    settings = {"sampler": "async", "num_workers": 1, "backend": "torch", "eval_interval": 128}
    run = fit(encoder=Keeping(4, 8), **settings, eval_episodes=1)
    assert "eval/frames" in run and checkpoint_of(run["dir"])["probes"]


def test_normalised_pixels_lose_their_background_and_are_not_moved_by_acting():
    encoder, inputs = NormalizedPixels(spaces.Box(0, 255, (2, 36, 36), "uint8")), []
    encoder.convolutions.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    pixels = torch.rand(36, 36).repeat(8, 2, 1, 1)
    pixels[:4, :, 0, 0], pixels[4:, :, 0, 0] = 0.2, 0.4
    encoder(pixels)
    encoder.eval()(torch.rand_like(pixels))
    encoder(pixels)
    expected = torch.zeros_like(pixels)
    expected[:4, :, 0, 0], expected[4:, :, 0, 0] = -1, 1
    for each in inputs[::2]:
        torch.testing.assert_close(each, expected, atol=1e-3, rtol=0)
