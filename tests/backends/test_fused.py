"""PPO's backend on the tape against PyTorch's autograd, over random shapes and options."""

import copy
import gc
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces

from briskrl import Callback
from briskrl.agents import Agent
from briskrl.backends.contract import LossSettings
from briskrl.backends.engine import BackendOptions, Engine
from briskrl.optimizers import parameter_groups
from briskrl.ppo import ppo_loss
from briskrl.rollouts import RolloutStorage
from briskrl.spaces.layout import Encoding, Layout
from tests.backends.samples import fill_observations, fill_targets, shaken
from tests.helpers import checkpoint_of, have_same_weights


def random_case(seed):
    generator = np.random.default_rng(seed)
    torch.manual_seed(seed)

    def one_of(*choices):
        return choices[generator.integers(len(choices))]

    def size():
        return one_of(1, 2, 3, 7, 16, 33, 64, 200)

    def box():
        return spaces.Box(-1, 1, (int(generator.integers(1, 20)),))

    both = spaces.Dict(a=box(), b=spaces.MultiDiscrete([3, 5]), c=box(), d=spaces.Discrete(4))
    observations = one_of(box(), box(), spaces.Discrete(9), both)
    mixed = spaces.Tuple([box(), spaces.MultiDiscrete([2, 1, 4]), spaces.MultiBinary(2)])
    actions = one_of(spaces.Discrete(size() + 1), box(), mixed)
    hidden = one_of((), ("c", "d")) if observations is both else ()
    layout = Layout(observations, actions, Encoding(critic_only_keys=hidden), one_of(True, False))
    recurrent = one_of(None, None, "gru", "lstm")
    shared = [size() for _ in range(0 if recurrent or hidden else one_of(0, 0, 1, 2))]
    agent = Agent(
        layout,
        actor_widths=shared + [size() for _ in range(generator.integers(4 - len(shared)))],
        critic_widths=shared + [size() for _ in range(generator.integers(4 - len(shared)))],
        shared_layers=len(shared),
        activation=one_of("tanh", "relu", "elu"),
        recurrent=recurrent,
        recurrent_size=one_of(1, 5, 32, 80),
        normalize_obs=one_of(True, False),
    )
    steps, num_envs = one_of(1, 5, 20), one_of(2, 3, 9)
    rollouts = RolloutStorage(steps, num_envs, layout, agent.state_size, torch.device("cpu"))
    rollouts.void[:] = generator.random(rollouts.void.shape) < one_of(0, 0, 0.2)
    rollouts.void[0, 0] = False
    settings = LossSettings(
        one_of(0.1, 0.3),
        one_of(False, True, 0.7),
        one_of(0, 0.05),
        one_of(0.5, 2),
        one_of(True, False),
    )
    kind, options = one_of(
        (torch.optim.Adam, {"eps": 1e-3}),
        (torch.optim.SGD, {"momentum": one_of(0, 0.9), "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.5, "nesterov": True}),
        (torch.optim.Adam, {"eps": 1e-3, "betas": (0.5, 0.9), "weight_decay": 0.1}),
        (torch.optim.AdamW, {"eps": 1e-3, "weight_decay": 0.1}),
        (torch.optim.RMSprop, {"eps": 1e-3, "alpha": 0.9, "weight_decay": one_of(0, 0.1)}),
    )
    steps_options = kind, options, one_of(None, 0.5), one_of(1, 7, 64, 300)
    return shaken(agent), rollouts, settings, steps_options


def close(found, expected, what, rounding=1e-6):
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(
        found, expected, rtol=0, atol=1e-4 * scale + rounding, msg=lambda m: f"{what}: {m}"
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(50))
def test_fused_equals_autograd(seed, monkeypatch):
    monkeypatch.setattr("briskrl.backends.tape.taped._agree", lambda *_: True)  # no second chance
    agent, rollouts, settings, (kind, options, max_norm, size) = random_case(seed)
    twin, twin_rollouts = copy.deepcopy(agent), copy.deepcopy(rollouts)
    optimizers = [
        kind(parameter_groups(each, 3e-3 if seed % 2 else None), lr=1e-3, **options)
        for each in (agent, twin)
    ]
    in_pytorch = Engine(agent, optimizers[0], BackendOptions("torch", max_norm))
    on_tape = Engine(twin, optimizers[1], BackendOptions("fused", max_norm, num_threads=2))
    reference = in_pytorch.on_policy(rollouts, ppo_loss, settings, size)
    fused = on_tape.on_policy(twin_rollouts, ppo_loss, settings, size)
    assert fused.info.name == "fused" and "PyTorch" not in fused.info.reason
    for storage in (rollouts, twin_rollouts):
        fill_observations(storage, np.random.default_rng(seed))

    generator = np.random.default_rng(seed)
    noise = rollouts.layout.actions.noise.draw(generator, rollouts.steps, rollouts.num_envs)
    finals = {name: field[-1].numpy() for name, field in rollouts.observations.items()}
    for backend in (reference, fused):
        backend.actor.begin(noise)
        for step in range(rollouts.steps):
            assert backend.actor.act(step) is not None
        backend.critic.compute_values(finals, np.arange(rollouts.num_envs)[::-1].copy())
    for name in ("actions", "log_probs", "values", "final_values", "states"):
        close(getattr(twin_rollouts, name), getattr(rollouts, name), name)
    for backend, storage in ((reference, rollouts), (fused, twin_rollouts)):
        collected = {name: getattr(storage, name).clone() for name in ("log_probs", "values")}
        storage.log_probs.zero_(), storage.values.zero_(), storage.states[1:].zero_()
        backend.critic.recompute()
        backend.critic.compute_values(finals, np.arange(0))
        for name, expected in collected.items():
            close(getattr(storage, name), expected, f"{name} on a second visit")

    fill_targets(rollouts, generator)
    for name in ("actions", "log_probs", "values", "advantages", "returns"):
        getattr(twin_rollouts, name).copy_(getattr(rollouts, name))
    pairs = list(zip(agent.named_parameters(), twin.parameters(), strict=True))
    for minibatch in (3 * list(rollouts.minibatches(size, generator)))[:3]:
        minibatch = minibatch._replace(moments=None if seed % 3 else (0.5, 2.0))
        divergences = [float(each.gradients(minibatch, settings)) for each in (fused, reference)]
        assert divergences[0] == pytest.approx(divergences[1], rel=1e-3, abs=1e-5)
        # A small gradient may be a difference of large terms, and carries their rounding.
        rounding = 1e-6 * (1 + reference.gradient.abs().max().item())
        for (name, expected), found in pairs:
            close(found.grad, expected.grad, f"gradient of {name}", rounding)
        reference.apply()
        fused.apply()
    assert fused.statistics() == pytest.approx(reference.statistics(), rel=1e-3, abs=1e-5)
    for (name, expected), found in pairs:
        close(found.detach(), expected.detach(), name)
        for key, state in optimizers[0].state[expected].items():
            close(optimizers[1].state[found][key], state, f"{key} of {name}", rounding)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_whole_runs_agree(fit, env):
    settings = {"env": env, "clip_value": True, "entropy_coef": 0.01, "max_episode_steps": 20}
    settings |= {"schedule": {"learning_rate": "linear", "clip_param": "cosine"}}
    fused, reference = (fit(backend=each, **settings) for each in ("fused", "torch"))
    for key in reference:
        if key.startswith(("loss/", "train/")):
            assert fused[key] == pytest.approx(reference[key], rel=1e-3, abs=1e-5), key
    states = [checkpoint_of(run["dir"])["agent"] for run in (fused, reference)]
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [
        {"minibatch_size": 64},
        {"minibatch_size": 64, "recurrent": "gru", "ppo_epoch": 2},
        {"minibatch_size": 100, "env": "Pendulum-v1", "clip_value": True},  # the last is smaller
        {"minibatch_size": 64, "hidden_size": 200},
    ],
)
def test_two_threads_give_the_bits_of_one(fit, sizes, capsys, monkeypatch):
    for module in ("backends.engine", "app.resources"):
        monkeypatch.setattr(f"briskrl.{module}.usable_cores", lambda: 2)
    settings = {"num_envs": 4, "rollout_steps": 128, "num_frames": 4096, "ppo_epoch": 10}
    one, two = (fit(**settings | sizes, num_threads=count) for count in (1, "auto"))
    assert have_same_weights(one["dir"], two["dir"])
    assert one["loss/value"] == two["loss/value"]
    assert "2 threads." in capsys.readouterr().err


def test_minibatches_too_small_to_share_get_no_thread(fit, capsys, monkeypatch):
    monkeypatch.setattr("briskrl.backends.engine.usable_cores", lambda: 2)
    fit(minibatch_size=8, num_threads="auto", num_frames=1)
    assert "1 thread." in capsys.readouterr().err


def test_the_thread_ends_with_its_run(fit):
    helpers, earlier = set(), set(threading.enumerate())

    class Look(Callback):
        def on_update(self, run):
            helpers.update(x for x in set(threading.enumerate()) - earlier if x.name == "tape")

    fit(num_threads=2, callbacks=[Look()])
    gc.collect()
    for thread in helpers:
        thread.join(10)
    assert helpers and not any(thread.is_alive() for thread in helpers)
