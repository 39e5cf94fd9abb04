"""With cuda_graphs=true a run learns what it learns without, whatever the user changes."""

import time

import pytest
import torch
from torch import nn

from briskrl import Callback, Trainer, clock
from briskrl.ppo import ppo_loss
from tests import tasks
from tests.devices.simulators import NextStep
from tests.devices.test_training import SHORT, TINY, assert_close, everything

LONGER = TINY | {"num_frames": 128, "learning_rate": 3e-3}
SCHEDULES = dict.fromkeys(("learning_rate", "clip_param", "entropy_coef"), "linear")
EVERYTHING_GRAPHED = "acting as CUDA graphs; learning as CUDA graphs)"


class Halving(Callback):
    """Its loss has a weight that it halves, and later it freezes a layer and hooks another."""

    weight = 1.0

    def loss(self, agent, batch, settings):
        loss, statistics = ppo_loss(agent, batch, settings)
        return loss + self.weight * agent.actor[0].weight.square().sum(), statistics

    def on_update(self, run):
        self.weight /= 2
        run.agent.critic[0].requires_grad_(run.frames < 64)
        if run.frames == 96:
            run.agent.actor[0].weight.register_post_accumulate_grad_hook(self.reverse)

    def reverse(self, parameter):
        parameter.grad.neg_()


class Counting:
    calls = 0

    def loss(self, agent, batch, settings):
        self.calls += 1
        loss, statistics = ppo_loss(agent, batch, settings)
        return loss * self.calls, statistics


def reading_loss(agent, batch, settings):
    loss, statistics = ppo_loss(agent, batch, settings)
    return (loss if loss.item() > 0.3 else 2 * loss), statistics


def with_loss(loss):
    class Own(Trainer):
        @classmethod
        def build_ppo(cls):
            return super().build_ppo(loss=loss)

    return {"trainer": Own}


def halving():
    callback = Halving()
    return with_loss(callback.loss) | {"callbacks": [callback]}


CASES = {
    "images": (lambda: {"env": everything, "num_frames": 64}, EVERYTHING_GRAPHED),
    "memory": (lambda: {"recurrent": "lstm", "recurrent_size": 4}, EVERYTHING_GRAPHED),
    "batch norm": (
        lambda: {"encoder": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))},
        EVERYTHING_GRAPHED,
    ),
    "target_kl": (lambda: {"env": tasks.Aim, "target_kl": 1e-4}, EVERYTHING_GRAPHED),
    "fillers": (lambda: {"env": lambda: NextStep(4)}, EVERYTHING_GRAPHED),
    "Python state": (halving, EVERYTHING_GRAPHED),
    "rmsprop": (lambda: {"optimizer": "rmsprop"}, "the optimiser in PyTorch"),
    "a counter": (lambda: with_loss(Counting().loss), "changes Python state, calls"),
    "a branch": (lambda: with_loss(reading_loss), "reads a tensor's value"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_ppo(fit, device, capsys, name):
    settings, said = CASES[name]
    graphed = fit(device=device, cuda_graphs=True, **LONGER | settings())
    assert said in capsys.readouterr().err
    assert_close(graphed, fit(backend="torch", **LONGER | settings(), device=device))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dqn", "r2d1", "sac", "td3"])
def test_off_policy(learn, device, capsys, algorithm):
    settings = SHORT | {"replay_buffer": SHORT["replay_buffer"] | {"priority": 0.5}}
    settings |= {"num_frames": 48, "normalize_reward": True}
    graphed = learn(algorithm, device=device, cuda_graphs=True, **settings)
    assert EVERYTHING_GRAPHED in capsys.readouterr().err
    assert_close(graphed, learn(algorithm, backend="torch", **settings))


def test_schedules_take_effect_and_capture_nothing_anew(fit, accelerator):
    settings = LONGER | {"schedule": SCHEDULES, "entropy_coef": 0.5, "clip_param": 0.01}
    graphed = fit(device="simulated", cuda_graphs=True, **settings)
    assert accelerator.counts["captures"] == 3  # acting, the gradient and the optimiser
    assert accelerator.counts["replays"] == 32 + 16 + 15
    assert_close(graphed, fit(backend="torch", **settings))
    with pytest.raises(AssertionError):
        assert_close(graphed, fit(backend="torch", **settings | {"schedule": {}}))


@pytest.mark.slow
def test_compiling_is_announced_left_off_the_clock_and_not_repeated(fit, monkeypatch, capsys):
    compiled, skipped = [], [0.0]

    def slow_compiler(graph, inputs):
        compiled.append(graph)
        skipped[0] += 1000
        return graph.forward

    compile, now = torch.compile, time.perf_counter
    monkeypatch.setattr(torch, "compile", lambda loss: compile(loss, backend=slow_compiler))
    monkeypatch.setattr(time, "perf_counter", lambda: now() + skipped[0])
    monkeypatch.setattr(clock, "_left_out", 0.0)
    settings = TINY | {"num_frames": 320, "schedule": SCHEDULES, "entropy_coef": 0.1}
    run = fit(compile=True, **settings)
    assert "compiling the loss" in capsys.readouterr().err
    assert 1 <= len(compiled) <= 3 and 0 < run["time/update"] < run["time/seconds"] < 1000
    assert_close(run, fit(backend="torch", **settings))


def test_torchs_own_compiler_learns(fit, device):
    if device != "cuda":
        pytest.skip("it takes minutes on the CPU")
    settings = TINY | {"num_frames": 256, "learning_rate": 0.02, "eval_interval": 10**6}
    assert fit(env=tasks.NameIt, device=device, compile=True, **settings)["eval/return"] == 1
