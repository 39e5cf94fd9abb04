"""Invented weights and rollouts, in which every clip binds for some samples."""

import copy

import numpy as np
import torch


def shaken(agent):
    """Copy the agent, far enough from its start that every term of the loss has a gradient."""
    agent = copy.deepcopy(agent)
    with torch.no_grad():
        for parameter in agent.parameters():
            spread = parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 0.3
            parameter.normal_(0, spread)
        if normalizer := agent.obs_normalizer:
            normalizer.shift.normal_()
            normalizer.scale.uniform_(0.5, 1.5)
    return agent


def fill_observations(rollouts, generator):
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


def fill_targets(rollouts, generator):
    """Move the collected outputs and invent targets, so that every clip both binds and does not."""

    def spread(scale: float) -> torch.Tensor:
        shape = rollouts.log_probs.shape
        sizes = scale * 10 ** generator.uniform(-2, 0, shape)
        return torch.from_numpy(sizes * generator.choice([-1, 1], shape)).float()

    rollouts.log_probs += spread(3)
    rollouts.values[:-1] += spread(5)
    rollouts.advantages[:] = spread(30) + 0.5
    rollouts.returns[:] = rollouts.values[:-1] + spread(30)
