"""PPO with a KL term to a reference policy, whose weights are a slow average of the policy's.

In a game of hidden information, plain self-play circles the equilibrium. With this term it
converges (magnetic mirror descent: Sokota et al. 2023, arXiv:2206.05825).
"""

from functools import cached_property

import torch
from torch import Tensor

from briskrl.acting import Acting
from briskrl.agents import Agent
from briskrl.backends.contract import Loss, LossSettings
from briskrl.games.settings import SelfPlaySettings
from briskrl.networks.distributions import ActionDistribution, Distribution
from briskrl.policies import Parts
from briskrl.ppo import PPO, PPOLearner
from briskrl.rollouts import Batch, RolloutStorage
from briskrl.state import State
from briskrl.storage.weights import copy_agent


def divergences(policy: Distribution, reference: Distribution, batch: Batch) -> Tensor:
    """Return KL(policy, reference) at each real step: exact for choices, and else an estimate."""
    is_categorical = type(policy) is ActionDistribution and policy.log_std is None
    if is_categorical:
        assert isinstance(policy, ActionDistribution) and isinstance(reference, ActionDistribution)
        pairs = zip(policy.heads, reference.heads, strict=True)
        terms = [(ours.exp() * (ours - theirs)).sum(dim=1) for ours, theirs in pairs]
        return sum(terms[1:], terms[0])[batch.real]
    ours, theirs = (each.log_prob(batch.actions)[batch.real] for each in (policy, reference))
    ratio = (ours - batch.log_probs).exp()
    return ratio * (ours - theirs) - ratio + 1


class AnchoredPPOLearner(PPOLearner):
    """Adds the KL term to PPO's loss, and moves the reference after each update."""

    def __init__(self, parts: Parts, ppo: PPO, settings: SelfPlaySettings) -> None:
        super().__init__(parts, ppo)
        self.kl_coef, self._interval = settings.kl_coef, settings.kl_interval

    @cached_property
    def reference(self) -> Agent:
        return copy_agent(self.agent).requires_grad_(False).eval()

    def _whole_loss(self) -> Loss:
        own, reference = Acting(self.agent), Acting(self.reference)
        return _AnchoredLoss(self.ppo.loss, own, reference, self.kl_coef)

    def update(self, rollouts: RolloutStorage) -> dict[str, float]:
        statistics = super().update(rollouts)
        share = min(1, rollouts.frames * self.ppo.group.size / self._interval)
        reference, agent = self.reference, self.agent
        with torch.no_grad():
            for slow, present in zip(reference.parameters(), agent.parameters(), strict=True):
                slow.lerp_(present, share)
            for copied, source in zip(reference.buffers(), agent.buffers(), strict=True):
                copied.copy_(source)
        return statistics

    def state_dict(self) -> State:
        return super().state_dict() | {"reference": self.reference.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.reference.load_state_dict(state["reference"])


class _AnchoredLoss:
    def __init__(self, loss: Loss, own: Acting, reference: Acting, kl_coef: float) -> None:
        self._loss, self._own, self._reference, self._kl_coef = loss, own, reference, kl_coef

    def __call__(
        self, agent: Agent, batch: Batch, settings: LossSettings
    ) -> tuple[Tensor, dict[str, Tensor]]:
        loss, statistics = self._loss(agent, batch, settings)
        inputs = batch.observations, batch.state, batch.starts
        policy, _ = self._own.policy(*inputs)
        with torch.no_grad():
            reference, _ = self._reference.policy(*inputs)
        divergence = divergences(policy, reference, batch).mean()
        return loss + self._kl_coef * divergence, statistics | {"reference_kl": divergence}
