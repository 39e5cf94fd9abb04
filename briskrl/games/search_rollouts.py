"""What a search asks of the network, and what it leaves for the learner."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from briskrl.acting import Acting
from briskrl.backends.inference import fields_in
from briskrl.errors import UserError
from briskrl.networks.distributions import ActionDistribution, Distribution
from briskrl.rollouts import RolloutStorage
from briskrl.spaces.layout import Layout


def priors_of(policy: Distribution) -> Tensor:
    """Return the logarithm of every move's probability."""
    if not isinstance(policy, ActionDistribution):
        raise UserError(f"A search needs the built-in distribution, not {type(policy).__name__}.")
    return policy.heads[0]


def evaluating(acting: Acting, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    agent = acting.agent
    policy, values, _ = agent(fields_in(agent, inputs), inputs["states"], inputs["starts"])
    return {"priors": priors_of(policy).exp(), "values": values}


class SearchRollouts(RolloutStorage):
    """A column is a game, and its observations are those of whoever is to move.

    Attributes:
        rewards: half of what the first seat has been paid beyond the second.
        visits: each move's share of the search's simulations.
        signs: 1 where the first seat moves, and -1 where the second does.
        search_values: for the mover.
    """

    def __init__(
        self, steps: int, num_envs: int, layout: Layout, state_size: int, device: torch.device
    ) -> None:
        super().__init__(steps, num_envs, layout, state_size, device)
        self.extras.withhold("a search keeps only the episodes' sums of step_infos")
        self.visits = np.zeros((steps, num_envs, layout.actions.logits), np.float32)
        self.signs, self.search_values = np.zeros((2, steps, num_envs), np.float32)
