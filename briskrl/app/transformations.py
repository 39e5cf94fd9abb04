"""What lies between an environment and its policy, for the start-up message."""

from collections.abc import Iterator

import numpy as np

from briskrl.agents import Agent
from briskrl.envs.contract import Identity
from briskrl.networks.normalizers import normalizers_of
from briskrl.spaces.parts import name_of
from briskrl.spaces.tree import dotted


def transformations(agent: Agent, env: Identity) -> Iterator[str]:
    observations, actions = agent.layout.observations, agent.layout.actions
    if env.wrappers:
        yield f"it is under {', '.join(env.wrappers)}"
    if observations.ignored:
        yield f"left out of the observation: {', '.join(map(dotted, observations.ignored))}"
    if hidden := [dotted(part.path) for part in observations.every_part if part.critic_only]:
        yield f"only the critic sees {', '.join(hidden)}"
    for each in observations.sets:
        yield f"{name_of(each.path)} is padded to {each.capacity:,} elements"
    if choosing := agent.layout.choosing:
        yield f"the action picks one of {name_of(choosing.elements.path)}"
    if normalizers_of(agent):
        yield "observations are normalised"
    if any(part.space.dtype == np.uint8 for part in observations.images):
        yield "images are scaled"
    if agent.layout.masked:
        yield "actions are masked"
    if np.isfinite(actions.reach).any():
        bounds = f"{actions.bounds[0].min():.4g} to {actions.bounds[1].max():.4g}"
        if getattr(agent, "spans_bounds", False):
            yield f"actions are scaled from [-1, 1] to their bounds, {bounds}"
        else:
            yield f"actions are clipped to their bounds, {bounds}"
    if actions.is_whole.any():
        yield "actions of an integer Box become whole numbers"
    if env.bootstraps_every_ending:
        yield "every ending is bootstrapped, as ManiSkill's PPO does"
