"""Behavioural cloning: make a dataset's actions likely (Pomerleau 1991, Neural Computation 3).

Its rollouts come from the dataset, by `DatasetSampler`. The critic is left untrained.
"""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from briskrl.acting import Acting
from briskrl.agents import Agent
from briskrl.backends.choose import BackendOptions, choose_backend
from briskrl.backends.contract import Backend, BackendInfo, LossSettings
from briskrl.datasets.dataset import Dataset
from briskrl.distributed import ProcessGroup
from briskrl.errors import require_finite_statistics
from briskrl.interfaces import Actor
from briskrl.learner import Learner
from briskrl.rollouts import Batch, RolloutStorage
from briskrl.state import State

_MOST_HELD_OUT = 5000  # steps, since their loss is computed in every round
_ROWS_AT_ONCE = 1024


def bc_loss(agent: Agent, batch: Batch, settings: LossSettings) -> tuple[Tensor, dict[str, Tensor]]:
    """The negative log-likelihood of the actions, less any entropy bonus."""
    policy, _, _ = agent(batch.observations, batch.state, batch.starts)
    cloning, entropy = -policy.log_prob(batch.actions).mean(), policy.entropy().mean()
    loss = cloning - settings.entropy_coef * entropy + agent.auxiliary_loss()
    return loss, {"cloning": cloning, "entropy": entropy}


def hold_out(dataset: Dataset, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Split the steps into those to learn from and those to judge by, the same for every seed.

    Neighbouring steps are nearly alike, so whole episodes are held out; of only one, its end.
    """
    steps, lengths = dataset.steps, dataset.lengths
    if np.count_nonzero(lengths) == 1:
        cut = len(steps) - min(int(share * len(steps)), _MOST_HELD_OUT)
        return steps[:cut], steps[cut:]
    order = np.random.default_rng(0).permutation(np.flatnonzero(lengths))
    count = min(max(round(share * len(order)), share > 0), len(order) - 1)
    before = np.cumsum(lengths[order]) - lengths[order]
    chosen = order[:count][before[:count] < _MOST_HELD_OUT]
    is_held = np.isin(np.repeat(np.arange(len(lengths)), lengths), chosen)
    return steps[~is_held], steps[is_held]


class BC(Learner):
    """Args:
    is_fresh: whether the agent is untrained, and its normaliser should take in the dataset.
    """

    checkpoint_key = "bc"
    averages_over_ranks = sets_mode = True
    frames_per_round = 10_240

    def __init__(
        self,
        agent: Agent,
        optimizer: torch.optim.Optimizer,
        rollouts: RolloutStorage,
        dataset: Dataset,
        options: BackendOptions,
        group: ProcessGroup,
        generator: np.random.Generator,
        *,
        minibatch_size: int,
        entropy_coef: float,
        bc_held_out: float,
        is_fresh: bool,
    ) -> None:
        super().__init__(agent, optimizer, rollouts)
        self.dataset, self._options, self._group = dataset, options, group
        self._generator, self._minibatch_size, self._is_fresh = generator, minibatch_size, is_fresh
        self._learnt, self._held_out = hold_out(dataset, bc_held_out)
        self.settings = LossSettings(math.inf, False, entropy_coef, 0.0, False)

    def loss(
        self, agent: Agent, batch: Batch, settings: LossSettings
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return bc_loss(agent, batch, settings)

    def start(self) -> None:
        """The warm-up's random steps stay in, or an input that the expert never moves would have
        no scale."""
        if self._is_fresh and (normalizer := self.agent.obs_normalizer):
            vectors = self.dataset.observations["vector"]
            for rows in np.array_split(self._learnt, 1 + len(self._learnt) // 100_000):
                normalizer.merge(torch.from_numpy(vectors[rows]).to(self.rollouts.device))

    def prepare(self, rollouts: RolloutStorage) -> None:
        if self.agent.state_size:  # the states from which the sequences start
            self.backend.critic.recompute()

    def update(self, rollouts: RolloutStorage) -> dict[str, float]:
        for minibatch in rollouts.minibatches(self._minibatch_size, self._generator):
            self.backend.gradients(minibatch, self.settings)
            self._group.all_reduce(self.backend.gradient)
            self.backend.apply()
        return {}

    def end_round(self) -> dict[str, float]:
        statistics = require_finite_statistics(self.backend.statistics())
        return statistics | ({"held_out": self._held_out_loss()} if len(self._held_out) else {})

    @torch.no_grad()
    def _held_out_loss(self) -> float:
        """Its steps are played as one sequence. The end of an only episode has no earlier state."""
        dataset, acting, total = self.dataset, Acting(self.agent.eval()), 0.0
        assert dataset.actions is not None
        state: Tensor = torch.zeros(1, self.agent.state_size)
        for rows in np.array_split(self._held_out, 1 + len(self._held_out) // _ROWS_AT_ONCE):
            fields = {name: field[rows] for name, field in dataset.observations.items()}
            inputs = acting.on_device(fields, state, np.isin(rows, dataset.firsts))
            policy, state = acting.policy(*inputs)
            actions = torch.as_tensor(dataset.actions[rows], device=state.device)
            total -= policy.log_prob(actions).sum().item()
        return total / len(self._held_out)

    def hyperparameters(self) -> dict[str, float]:
        return super().hyperparameters() | {"entropy_coef": self.settings.entropy_coef}

    def set_hyperparameter(self, name: str, value: float) -> None:
        if name == "entropy_coef":
            self.settings.entropy_coef = value
        else:
            super().set_hyperparameter(name, value)

    # The back end

    @cached_property
    def backend(self) -> Backend:
        return choose_backend(
            self.agent,
            self.optimizer,
            self.rollouts,
            self._options,
            loss=self.loss,
            has_own_update=type(self).update is not BC.update,
            settings=self.settings,
            minibatch_size=self._minibatch_size,
        )

    @cached_property
    def actor(self) -> Actor:
        return self.backend.actor

    @property
    def backend_info(self) -> BackendInfo:
        return self.backend.info

    def state_dict(self) -> State:
        return {"generator": self._generator.bit_generator.state}

    def load_state_dict(self, state: State) -> None:
        self._generator.bit_generator.state = state["generator"]
