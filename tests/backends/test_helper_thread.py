"""The second thread does the critic's work, changes no bit, and ends with its run."""

import gc
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces

from briskrl import Callback
from briskrl.agents import Agent
from briskrl.backends.agreement import fill_observations, fill_targets
from briskrl.backends.fused.helper_thread import await_result, offer
from briskrl.backends.fused.networks import FusedNetworks
from briskrl.backends.fused.steps import Options
from briskrl.rollouts import RolloutStorage
from briskrl.spaces.layout import Encoding, Layout
from tests.helpers import have_same_weights


def test_the_helpers_side_does_a_job_as_the_first_thread_would():
    layout = Layout(spaces.Box(-1, 1, (5,)), spaces.Discrete(3), Encoding(), False)
    rollouts = RolloutStorage(8, 8, layout, 0, torch.device("cpu"))
    for fill in (fill_observations, fill_targets):
        fill(rollouts, np.random.default_rng(0))
    agent = Agent(layout)
    space, rows = FusedNetworks(agent, rollouts).workspace(64, 0), np.arange(64)
    loss = space.learn(rows, Options(0.0, 1.0, 0.2, 0.0, 0.7, 0.5))[1]
    expected = [each.grad.clone() for each in agent.critic.parameters()]
    agent.zero_grad(set_to_none=False)

    offer(space.board, rows, 0.7, 0.5)
    thread = threading.Thread(target=space.serve)
    thread.start()
    assert await_result(space.board) == loss > 0
    thread.join()
    found = [each.grad for each in agent.critic.parameters()]
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize(
    "sizes",
    [
        {"minibatch_size": 64},
        {"minibatch_size": 100, "env": "Pendulum-v1", "clip_value": True},  # the last is smaller
        {"minibatch_size": 64, "hidden_size": 200},  # both threads call the BLAS
    ],
)
def test_two_threads_give_the_bits_of_one(fit, sizes, capsys, monkeypatch):
    for module in ("backends.choose", "app.resources"):
        monkeypatch.setattr(f"briskrl.{module}.usable_cores", lambda: 2)
    settings = {"num_envs": 4, "rollout_steps": 128, "num_frames": 4096, "ppo_epoch": 10}
    one, two = (fit(**settings, **sizes, num_threads=count) for count in (1, "auto"))
    assert have_same_weights(one["dir"], two["dir"])
    assert one["loss/value"] == two["loss/value"]
    assert "2 threads." in capsys.readouterr().err


def test_minibatches_too_small_to_share_get_no_thread(fit, capsys, monkeypatch):
    monkeypatch.setattr("briskrl.backends.choose.usable_cores", lambda: 2)
    fit(minibatch_size=16, num_threads="auto", num_frames=1)
    assert "1 thread." in capsys.readouterr().err


def test_the_thread_ends_with_its_run(fit):
    helpers = set()

    class Look(Callback):
        def on_update(self, run):
            helpers.update(each for each in threading.enumerate() if each.name == "critic")

    fit(num_threads=2, callbacks=[Look()])
    gc.collect()
    for thread in helpers:
        thread.join(10)
    assert helpers and not any(thread.is_alive() for thread in helpers)
