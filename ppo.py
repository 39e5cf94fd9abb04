"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347).

A2C and IMPALA are this with one pass and no clip: at a ratio of 1, the gradient of the ratio is
that of the log probability.

Change the loss in `ppo_loss`. It is the only definition: the fused backend records it, and plays
the recording. `PPOAlgorithm`, in briskrl/algorithms/on_policy.py, says which keys apply.
"""

from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from briskrl.agents import Agent
from briskrl.backends.contract import Backend, Loss, LossSettings
from briskrl.distributed import ProcessGroup
from briskrl.errors import UserError, require_finite_statistics
from briskrl.learner import MinibatchLearner, scaled_rewards, update_normalizer
from briskrl.policies import Parts
from briskrl.rollouts import Array, Batch, RolloutStorage, numpy_if_cpu
from briskrl.state import State


def ppo_loss(
    agent: Agent, batch: Batch, settings: LossSettings
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the loss of one minibatch, and the statistics that are logged as `loss/<name>`."""
    policy, values, _ = agent(batch.observations, batch.state, batch.starts)
    log_ratio = policy.log_prob(batch.actions)[batch.real] - batch.log_probs
    entropy = policy.entropy()[batch.real].mean()
    values = values[batch.real]

    advantages = batch.advantages
    if settings.normalize_advantage and len(advantages) > 1:
        mean, deviation = batch.moments or (advantages.mean(), advantages.std())
        advantages = (advantages - mean) / (deviation + 1e-8)
        if settings.advantage_noise:  # once a task is solved, only the critic's noise is left
            advantages = advantages * (deviation**2 / (deviation**2 + settings.advantage_noise**2))

    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - settings.clip_param, 1 + settings.clip_param)
    policy_loss = -torch.min(ratio * advantages, clipped_ratio * advantages).mean()

    value_errors = (values - batch.returns).square()
    if (limit := settings.value_limit) is not None:
        clipped_values = values.clamp(batch.values - limit, batch.values + limit)
        value_errors = torch.max(value_errors, (clipped_values - batch.returns).square())
    value_loss = value_errors.mean()

    loss = policy_loss + settings.value_loss_coef * value_loss + agent.auxiliary_loss()
    if settings.entropy_coef:
        loss = loss - settings.entropy_coef * entropy

    with torch.no_grad():
        approx_kl = (ratio - 1 - log_ratio).mean()  # unbiased, and never negative
        clip_fraction = (ratio != clipped_ratio).float().mean()
    return loss, {
        "policy": policy_loss,
        "value": value_loss,
        "entropy": entropy,
        "approx_kl": approx_kl,
        "clip_fraction": clip_fraction,
    }


@dataclass
class PPO:
    """The algorithm: its settings, its loss and its epochs."""

    agent: Agent
    settings: LossSettings
    gamma: float
    gae_lambda: float
    ppo_epoch: int
    minibatch_size: float  # a fraction, where the number of minibatches does not divide a rollout
    target_kl: float | None
    generator: np.random.Generator
    vtrace_limits: tuple[float, float] = (1.0, 1.0)
    group: ProcessGroup = field(default_factory=ProcessGroup)
    loss_function: Loss | None = field(default=None, kw_only=True)  # in place of `ppo_loss`

    def loss(
        self, agent: Agent, batch: Batch, settings: LossSettings
    ) -> tuple[Tensor, dict[str, Tensor]]:
        result = (self.loss_function or ppo_loss)(agent, batch, settings)
        if isinstance(result, Tensor):
            raise UserError("A loss must return a pair: the tensor, and a dict of statistics.")
        return result

    def update(self, rollouts: RolloutStorage, backend: Backend) -> dict[str, float]:
        """Improve the agent on a rollout, and return the mean statistics of the minibatches."""
        rewards = scaled_rewards(self.agent, rollouts, self.gamma, self.group)
        rollouts.compute_targets(rewards, self.gamma, self.gae_lambda, self.vtrace_limits)
        minibatches = chain.from_iterable(
            rollouts.minibatches(self.minibatch_size, self.generator) for _ in range(self.ppo_epoch)
        )
        # `group` is the ranks under torchrun. With one process, its methods change nothing.
        for minibatch in self.group.align(minibatches, rollouts.advantages):
            # The loss and its backward pass. backends/torch_step.py has this in plain PyTorch.
            approx_kl = backend.gradients(minibatch, self.settings)
            if self.target_kl is not None:
                if approx_kl is None:
                    raise UserError("target_kl needs an approx_kl among the loss's statistics.")
                if self.group.mean(approx_kl) > 1.5 * self.target_kl:
                    break
            self.group.all_reduce(backend.gradient)
            backend.apply()  # clip the gradient to `max_grad_norm`, and step the optimiser

        remedy = ", or normalize_obs=true normalize_reward=true"
        statistics = require_finite_statistics(backend.statistics(), remedy=remedy)
        update_normalizer(self.agent, rollouts, self.group)
        return statistics | explained_variance(rollouts)

    def state_dict(self) -> State:
        return {"generator": self.generator.bit_generator.state}

    def load_state_dict(self, state: State) -> None:
        self.generator.bit_generator.state = state["generator"]


class PPOLearner(MinibatchLearner):
    """Joins `PPO` to the training loop, and to the backend that computes it."""

    checkpoint_key = "ppo"
    corrects_lag = computes_advantages = takes_decay = True  # `Learner` says what these mean

    def __init__(self, parts: Parts, ppo: PPO) -> None:
        super().__init__(parts, ppo.settings, ppo.minibatch_size)
        self.ppo, ppo.group = ppo, parts.group

    def loss(
        self, agent: Agent, batch: Batch, settings: LossSettings
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return self.ppo.loss(agent, batch, settings)

    def prepare(self, rollouts: RolloutStorage) -> None:
        """Compute the values, the bootstraps, and for a lagged rollout V-trace's ratios."""
        if rollouts.is_lagged:
            acted = rollouts.log_probs.clone()
            self.backend.critic.recompute()
        super().prepare(rollouts)
        if rollouts.is_lagged:
            rollouts.log_rhos = rollouts.log_probs - acted
            rollouts.carry_between_columns(self.ppo.gamma)

    def update(self, rollouts: RolloutStorage) -> dict[str, float]:
        return self.ppo.update(rollouts, self.backend)

    def hyperparameters(self) -> dict[str, float]:
        settings = self.ppo.settings
        own = {"entropy_coef": settings.entropy_coef, "clip_param": settings.clip_param}
        return super().hyperparameters() | own

    def set_hyperparameter(self, name: str, value: float) -> None:
        if name in ("entropy_coef", "clip_param"):
            setattr(self.ppo.settings, name, value)
        else:
            super().set_hyperparameter(name, value)

    def state_dict(self) -> State:
        return self.ppo.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.ppo.load_state_dict(state)


def explained_variance(rollouts: RolloutStorage) -> dict[str, float]:
    """Return the share of the returns' variance that the critic foresaw, if they vary at all."""
    returns, values = numpy_if_cpu(rollouts.returns), numpy_if_cpu(rollouts.values)[:-1]
    if rollouts.void.any():
        returns, values = rollouts.real(rollouts.returns), rollouts.real(rollouts.values)
    spread = _sum_of_squares(returns.ravel())
    if not spread:
        return {}
    return {"explained_variance": 1 - _sum_of_squares((returns - values).ravel()) / spread}


def _sum_of_squares(numbers: Array) -> float:
    """About their mean."""
    shifted = numbers - numbers[:1]  # so that equal numbers give exactly 0
    centred = shifted - shifted.sum() / max(1, len(shifted))
    return float(centred @ centred)
