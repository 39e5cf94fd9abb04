"""From observations to actions with an agent in PyTorch, for whoever needs no values."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from briskrl.agents import Agent
from briskrl.imports import named_by
from briskrl.networks.distributions import Distribution
from briskrl.networks.encoders import Observations


class Decision(NamedTuple):
    actions: Tensor
    policy: Distribution
    state: Tensor  # after the step


class Acting:
    """An agent's policy alone. Evaluation, `load_policy`, export and central inference use it."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        # A subclass's `forward` need not have the parameter.
        self._without_values = named_by(agent.forward, {"with_values": False})

    def policy(
        self, observations: Observations, state: Tensor, starts: Tensor
    ) -> tuple[Distribution, Tensor]:
        """Return the distribution and the next state. The arguments are `Agent.forward`'s."""
        policy, _, state = self.agent(observations, state, starts, **self._without_values)
        return policy, state

    @torch.no_grad()
    def decide(
        self,
        observations: Mapping[str, np.ndarray],
        state: np.ndarray | Tensor,
        starts: np.ndarray,
        noise: np.ndarray | None,
    ) -> Decision:
        """Draw actions from the noise, or without any take the likeliest."""
        policy, state = self.policy(*self.on_device(observations, state, starts))
        if noise is None:
            return Decision(policy.mode(), policy, state)
        return Decision(policy.sample(torch.as_tensor(noise, device=state.device)), policy, state)

    def act(
        self,
        observations: dict[str, np.ndarray],
        state: np.ndarray,
        starts: np.ndarray,
        noise: np.ndarray | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `decide`, but return only the actions and the next state, as new arrays."""
        actions, _, after = self.decide(observations, state, starts, noise)
        return actions.cpu().numpy().copy(), after.float().cpu().numpy()

    def on_device(
        self, observations: Mapping[str, np.ndarray], state: np.ndarray | Tensor, starts: np.ndarray
    ) -> tuple[Observations, Tensor, Tensor]:
        device = next(self.agent.parameters()).device
        return (
            {name: torch.as_tensor(field, device=device) for name, field in observations.items()},
            torch.as_tensor(state, device=device),
            torch.as_tensor(starts, device=device),
        )
