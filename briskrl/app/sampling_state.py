"""The `sampler` entry of a checkpoint: all that the episodes in progress have accumulated."""

from dataclasses import dataclass

import torch

from briskrl.curricula.scores import EpisodeScores
from briskrl.interfaces import Sampler
from briskrl.rollouts import RolloutStorage
from briskrl.state import State


@dataclass(frozen=True)
class SamplingState:
    """The sampler's state, with the learner's running totals for each episode in progress."""

    sampler: Sampler
    rollouts: RolloutStorage
    scores: EpisodeScores

    def state_dict(self) -> State:
        rollouts = self.rollouts
        carried = torch.tensor(rollouts.carried_by_env) if rollouts.is_lagged else rollouts.carried
        return self.sampler.state_dict() | {"carried": carried, "advantages": self.scores.totals}

    def load_state_dict(self, state: State) -> None:
        self.sampler.load_state_dict(state)
        self.rollouts.carried.copy_(state["carried"])
        self.rollouts.carried_by_env[:] = state["carried"].numpy()
        self.scores.totals[:] = state["advantages"]
