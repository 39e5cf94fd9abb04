"""Compare the kernels with the Python that they stand for, which the user may have edited."""

import dataclasses

import numpy as np
import torch

from briskrl.agents import Agent
from briskrl.backends.contract import Backend, Loss, LossSettings
from briskrl.backends.fused.backend import fused_backend
from briskrl.backends.pytorch import torch_backend
from briskrl.rollouts import Minibatch, RolloutStorage
from briskrl.seeding import separate_randomness
from briskrl.storage.weights import copy_agent

_STEPS, _ENVS = 8, 8
_TOLERANCE = 3e-5  # of the largest entry. Rounding gives about a tenth of it


def disagreement(
    agent: Agent, rollouts: RolloutStorage, loss: Loss, settings: LossSettings
) -> str | None:
    """Name a result on which the back ends differ, or return None. The agent is not changed."""
    # Once in a long while, rounding puts a sample on different sides of a clip or of ReLU's kink.
    # An edit shows on every draw, so a second draw tells the two apart.
    return _compare(agent, rollouts, loss, settings, 0) and _compare(
        agent, rollouts, loss, settings, 1
    )


def _compare(
    agent: Agent, like: RolloutStorage, loss: Loss, settings: LossSettings, seed: int
) -> str | None:
    with separate_randomness(seed):
        agent, rollouts = shaken(agent), like.resized(_STEPS, _ENVS)
        results = []
        for build in (
            lambda: torch_backend(agent, rollouts, loss),
            lambda: fused_backend(agent, rollouts),
        ):
            results.append(
                _exercise(build(), agent, rollouts, settings, np.random.default_rng(seed))
            )
    reference, fused = results
    if reference.keys() != fused.keys():
        return "the loss's list of statistics"
    for name, expected in reference.items():
        error = (expected - fused[name]).abs().max()
        if not error <= _TOLERANCE * expected.abs().max() + 1e-6:
            return name.rstrip("'")
    return None


def shaken(agent: Agent) -> Agent:
    """Copy the agent, far enough from its start that every term of the loss has a gradient."""
    agent = copy_agent(agent)
    with torch.no_grad():
        for parameter in agent.parameters():
            spread = parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 0.3
            parameter.normal_(0, spread)
        if normalizer := agent.obs_normalizer:
            normalizer.shift.normal_()
            normalizer.scale.uniform_(0.5, 1.5)
    return agent


def fill_observations(rollouts: RolloutStorage, generator: np.random.Generator) -> None:
    """Invent observations, with a few beyond the normaliser's clip, and episode starts."""
    layout, shape = rollouts.layout, tuple(rollouts.starts.shape)
    fields = {name: field.numpy() for name, field in rollouts.observations.items()}
    if "vector" in fields:
        fields["vector"][:] = generator.standard_normal(fields["vector"].shape)
        fields["vector"][0, :2, 0] = (25, -25)[: shape[1]]
    for part in layout.observations.parts:
        if part.field == "index":
            fields["index"][..., part.columns] = layout.observations.draw_index(
                part, generator, shape
            )
    if "mask" in fields:
        fields["mask"][:] = generator.random(fields["mask"].shape) < 0.7
        fields["mask"][..., np.cumsum(layout.actions.categories) - 1] = True
    rollouts.starts.numpy()[:] = generator.random(shape) < 0.2
    rollouts.states.numpy()[0] = generator.uniform(-1, 1, rollouts.states.shape[1:])


def fill_targets(rollouts: RolloutStorage, generator: np.random.Generator) -> None:
    """Move the collected outputs and invent targets, so that every clip both binds and does not."""

    def spread(scale: float) -> torch.Tensor:
        shape = rollouts.log_probs.shape
        sizes = scale * 10 ** generator.uniform(-2, 0, shape)
        return torch.from_numpy(sizes * generator.choice([-1, 1], shape)).float()

    rollouts.log_probs += spread(3)
    rollouts.values[:-1] += spread(5)
    rollouts.advantages[:] = spread(30) + 0.5
    rollouts.returns[:] = rollouts.values[:-1] + spread(30)


def _exercise(
    backend: Backend,
    agent: Agent,
    rollouts: RolloutStorage,
    settings: LossSettings,
    generator: np.random.Generator,
) -> dict[str, torch.Tensor]:
    fill_observations(rollouts, generator)
    backend.actor.begin(rollouts.layout.actions.draw_noise(generator, _STEPS, _ENVS))
    for step in range(_STEPS):
        backend.actor.act(step)
    finals = {name: field[1].numpy() for name, field in rollouts.observations.items()}
    backend.critic.compute_values(finals, np.arange(_ENVS))
    names = ("actions", "log_probs", "values", "final_values")
    results = {f"the agent's {name}": getattr(rollouts, name).clone() for name in names}

    fill_targets(rollouts, generator)
    minibatch = Minibatch(np.arange(_STEPS * _ENVS), _ENVS if agent.state_size else 0)
    # The run's own settings; then with every term on, as a schedule or a callback could set them.
    everything = dataclasses.replace(
        settings, entropy_coef=0.5, value_loss_coef=0.5, clip_param=0.2
    )
    for mark, variant in (("", settings), ("'", everything)):
        backend.gradients(minibatch, variant)
        for name, parameter in agent.named_parameters():
            assert parameter.grad is not None
            results[f"the gradient of {name}{mark}"] = parameter.grad.clone()
        for name, value in backend.statistics().items():
            results[f"loss/{name}{mark}"] = torch.tensor(value)
    return results
