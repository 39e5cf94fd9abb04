"""The metric `train/action_std`."""

import torch

from briskrl.acting import Acting
from briskrl.agents import Agent
from briskrl.rollouts import RolloutStorage
from briskrl.seeding import separate_randomness

_MOST_STEPS, _ENOUGH_ROWS = 16, 64


@torch.no_grad()
def action_spread(agent: Agent, rollouts: RolloutStorage) -> dict[str, float]:
    """Return the policy's mean standard deviation over the rollout's first steps, if it has one."""
    if not agent.layout.actions.continuous:
        return {}
    steps = min(rollouts.steps, _MOST_STEPS, max(1, _ENOUGH_ROWS // rollouts.num_envs))
    observations = {name: x[:steps].flatten(0, 1) for name, x in rollouts.observations.items()}
    starts = rollouts.starts[:steps].flatten()
    state = rollouts.states[0] if agent.state_size else rollouts.states[:steps].flatten(0, 1)
    with separate_randomness(0):
        policy, _ = Acting(agent.eval()).policy(observations, state, starts)
        deviations = policy.stddev() if callable(getattr(policy, "stddev", None)) else None
    return {} if deviations is None else {"train/action_std": deviations.mean().item()}
