"""The kernels against PyTorch's autograd, over random shapes and options."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

from briskrl.agents import Agent
from briskrl.backends.agreement import disagreement, fill_observations, fill_targets, shaken
from briskrl.backends.contract import LossSettings
from briskrl.backends.fused import activations
from briskrl.backends.fused.backend import fused_backend
from briskrl.backends.fused.product import add_product
from briskrl.backends.pytorch import torch_backend
from briskrl.optimizers import parameter_groups
from briskrl.ppo import ppo_loss
from briskrl.rollouts import RolloutStorage
from briskrl.spaces.layout import Encoding, Layout
from tests.helpers import checkpoint_of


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
    steps, num_envs = one_of(1, 5, 40), one_of(2, 3, 9)
    rollouts = RolloutStorage(steps, num_envs, layout, agent.state_size, torch.device("cpu"))
    fill_observations(rollouts, generator)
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
        (torch.optim.Adam, {}),
        (torch.optim.Adam, {"betas": (0.5, 0.9), "weight_decay": 0.1}),
        (torch.optim.AdamW, {"weight_decay": 0.1}),
        (torch.optim.RMSprop, {"alpha": 0.9, "weight_decay": one_of(0, 0.1)}),
    )
    steps_options = kind, options, one_of(None, 0.5), one_of(1, 7, 64, 300)
    return shaken(agent), rollouts, settings, steps_options


def close(found, expected, what, rounding=1e-6):
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(
        found, expected, rtol=0, atol=1e-4 * scale + rounding, msg=lambda m: f"{what}: {m}"
    )


@pytest.mark.parametrize("seed", range(120))
def test_fused_equals_autograd(seed):
    agent, rollouts, settings, (kind, options, max_norm, size) = random_case(seed)
    twin, twin_rollouts = copy.deepcopy(agent), copy.deepcopy(rollouts)
    optimizers = [
        kind(parameter_groups(each, 3e-3 if seed % 2 else None), lr=1e-3, eps=1e-3, **options)
        for each in (agent, twin)
    ]
    reference = torch_backend(agent, rollouts, ppo_loss, optimizers[0], max_norm)
    fused = fused_backend(twin, twin_rollouts, optimizers[1], max_norm)

    generator = np.random.default_rng(seed)
    noise = rollouts.layout.actions.draw_noise(generator, rollouts.steps, rollouts.num_envs)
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


def test_the_product_equals_numpys_at_every_edge_and_writes_nothing_beyond():
    generator = np.random.default_rng(0)
    for height, width in np.ndindex(19, 100):
        depth = int(generator.integers(1, 9))
        a, b = (generator.random(shape, np.float32) for shape in ((depth, height), (depth, width)))
        memory = np.ones(height * width + 32, np.float32)
        c = memory[:-32].reshape(height, width)
        add_product(a.T if width % 2 else a.T.copy(), b, c)
        np.testing.assert_allclose(c, 1 + a.T @ b, rtol=1e-5)
        assert (memory[-32:] == 1).all()


@pytest.mark.parametrize("seed", range(60))
def test_the_start_up_check_raises_no_false_alarm(seed):
    agent, rollouts, settings, _ = random_case(1000 + seed)
    assert disagreement(agent, rollouts, ppo_loss, settings) is None


@pytest.mark.parametrize(
    ("code", "exact"),
    [
        (activations.TANH, torch.tanh),
        (activations.RELU, torch.relu),
        (activations.ELU, torch.nn.ELU()),
    ],
)
def test_activations_are_accurate_to_float32(code, exact):
    sizes = np.concatenate(
        [np.linspace(0, 30, 30_001), np.logspace(-20, 30, 500), [np.inf, np.nan]]
    )
    values = np.concatenate([sizes, -sizes]).astype(np.float32)
    expected = exact(torch.tensor(values, dtype=torch.float64)).numpy()
    activations.activate(values, code)
    np.testing.assert_allclose(values, expected, rtol=1e-6, atol=0, equal_nan=True)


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
