"""Soft actor-critic, with a learned temperature (Haarnoja et al. 2018, arXiv:1812.05905).

Its preset has categorical critics on scaled rewards (Lee et al. 2025, arXiv:2502.15280).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from briskrl.agents import Output
from briskrl.algorithms.networks import (
    NO_VALUES,
    ActorCritic,
    Critics,
    NetworkOptions,
    auxiliary_loss,
    keeping_statistics,
    smallest,
    squared_errors,
    uniform_from,
)
from briskrl.algorithms.off_policy import ActorCriticLearner, OffPolicyParts, Statistics
from briskrl.algorithms.replaying import ActorCriticAlgorithm
from briskrl.networks.bounded import SquashedGaussian, log_tanh_slope
from briskrl.networks.categorical import cross_entropy, project
from briskrl.networks.distributions import HALF_LOG_2_PI
from briskrl.networks.encoders import Observations
from briskrl.networks.normalizers import BoundedRewardNormalizer
from briskrl.policies import Policies
from briskrl.replay.batches import Transitions
from briskrl.replay.selection import Arrays
from briskrl.settings.options import POLICY, option
from briskrl.spaces.layout import Layout

_LOG_STDS = (-20, 2)
# In units of the normalised reward: the last atom, and the largest return so far. The gap is for
# the entropy bonus, and for a policy that is better than any that has played.
_SUPPORT, _LARGEST_RETURN = 5.0, 4.0


# fmt: off
@dataclass
class SACSettings:
    """Soft actor-critic."""

    section = "sac"
    tau: float = option(0.005, "The Polyak coefficient of the target critics, applied at each gradient step.", above=0, most=1)
    policy_delay: int = option(1, "Critic updates per actor update.", least=1)
    temperature: float = option(1.0, "The initial entropy coefficient (alpha), in units of any normalised reward.", above=0)
    learn_temperature: bool = option(True, "Tune the temperature automatically, so that the entropy stays near target_entropy.")
    target_entropy: float | None = option(None, "The target entropy, for actions scaled to [-1, 1]. null means minus the action dimension.", needs=lambda run: run.sac_learn_temperature)
    critics: int = option(2, "The number of Q-networks. Their minimum is used.", least=1, most=64, shapes=POLICY)
    critic_layer_norm: bool = option(False, "Like layer_norm, but only in the critics.", shapes=POLICY)
    atoms: int | None = option(None, "Categorical critics: the number of atoms in each return distribution. They suit normalize_reward. null learns only the mean.", least=2, most=1001, shapes=POLICY)
# fmt: on


class SACAgent(ActorCritic):
    """Its policy is the tanh of a Gaussian, whose mean and deviation the actor computes."""

    def __init__(self, layout: Layout, options: NetworkOptions, settings: SACSettings) -> None:
        support = torch.linspace(-_SUPPORT, _SUPPORT, settings.atoms) if settings.atoms else None
        super().__init__(layout, options, 2, settings.critics, settings.critic_layer_norm, support)
        if settings.atoms and options.normalize_reward:
            self.reward_normalizer = BoundedRewardNormalizer(
                _LARGEST_RETURN, options.reward_clip, options.normalize_epsilon
            )
        self.log_temperature = nn.Parameter(
            torch.tensor(math.log(settings.temperature)), requires_grad=settings.learn_temperature
        )

    @property
    def is_categorical(self) -> bool:
        return getattr(self.critic, "support", None) is not None  # a subclass may have its own

    def gaussian(self, observations: Observations) -> tuple[Tensor, Tensor]:
        mean, log_std = self.actor(observations).chunk(2, dim=1)
        return mean, log_std.clamp(*_LOG_STDS)

    def sample(self, observations: Observations, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return actions in [-1, 1] and their log probabilities, both with gradients."""
        mean, log_std = self.gaussian(observations)
        points = mean + log_std.exp() * noise
        log_slopes = log_tanh_slope(points)
        log_probs = -0.5 * noise.square() - log_std - HALF_LOG_2_PI - log_slopes
        return points.tanh(), log_probs.sum(dim=1)

    def forward(
        self, observations: Observations, state: Tensor, starts: Tensor, with_values: bool = True
    ) -> Output:
        observations = self.normalize(observations)
        mean, log_std = self.gaussian(observations)

        def explore(noise: Tensor) -> Tensor:
            to_uniform = uniform_from(noise).atanh() - mean
            return torch.where(self.is_warming_up > 0, to_uniform, log_std.exp() * noise)

        policy = SquashedGaussian(mean, (), log_std, None, explore, self.action_bounds)
        values = smallest(self.critic(observations, mean.tanh())) if with_values else NO_VALUES
        return Output(policy, values, state)


def critic_loss(agent: SACAgent, target: Critics, batch: Transitions) -> tuple[Tensor, Statistics]:
    """Each critic learns the soft Bellman target of the most cautious target critic."""
    with torch.no_grad():
        after, actions, penalties = _next_step(agent, batch)
        targets = batch.returns + batch.discounts * (smallest(target(after, actions)) - penalties)

    values = agent.critic(agent.normalize(batch.observations), agent.to_unit(batch.actions))
    total, errors = squared_errors(values, targets, batch.weights)
    loss = 0.5 * total
    statistics = {"critic": loss, "q_value": values[0], "td_error": errors}
    return loss + auxiliary_loss(agent.critic.encoder), statistics


def categorical_critic_loss(
    agent: SACAgent, target: Critics, batch: Transitions
) -> tuple[Tensor, Statistics]:
    """As `critic_loss`, with the whole distribution of the most cautious target critic.

    What the support cuts off a target is learned as a plain value, so no value is ever clipped.
    """
    support = agent.critic.support
    assert support is not None
    with torch.no_grad():
        after, actions, penalties = _next_step(agent, batch)
        next_values, next_outputs = target.most_cautious(after, actions)
        rewards = batch.returns - batch.discounts * penalties
        targets = rewards + batch.discounts * next_values
        returns = rewards[:, None] + batch.discounts[:, None] * support
        chances = project(next_outputs[:, :-1].softmax(dim=1), returns, support)
        rests = targets - (chances * support).sum(dim=1)

    observations, actions = agent.normalize(batch.observations), agent.to_unit(batch.actions)
    outputs = agent.critic.outputs(observations, actions)
    entropies = reduce(torch.add, [cross_entropy(each[:, :-1], chances) for each in outputs])
    # The slope of each is its cube's error, so that the cube learns the mean.
    roots = reduce(torch.add, [each[:, -1] ** 4 / 4 - rests * each[:, -1] for each in outputs])
    values = agent.critic.value_of(outputs[0].detach())
    statistics = {"critic": entropies, "q_value": values, "td_error": (values - targets).abs()}
    loss = (batch.weights * (entropies + roots)).mean()
    return loss + auxiliary_loss(agent.critic.encoder), statistics


def _next_step(agent: SACAgent, batch: Transitions) -> tuple[Observations, Tensor, Tensor]:
    """Return the next observations, actions drawn for them, and minus their entropy bonus."""
    assert batch.noise is not None
    with keeping_statistics(agent.actor):
        after = agent.normalize(batch.next_observations)
        actions, log_probs = agent.sample(after, batch.noise[:, 0])
    return after, actions, agent.log_temperature.exp() * log_probs


def actor_loss(
    agent: SACAgent, batch: Transitions, settings: SACSettings
) -> tuple[Tensor, Statistics]:
    """The actor seeks value and entropy, and the temperature moves that entropy to its target."""
    assert batch.noise is not None
    observations = agent.normalize(batch.observations)
    actions, log_probs = agent.sample(observations, batch.noise[:, 1])
    temperature = agent.log_temperature.detach().exp()
    loss = (temperature * log_probs - smallest(agent.critic(observations, actions))).mean()

    entropy, wanted = -log_probs.detach().mean(), settings.target_entropy
    excess = entropy - (-actions.shape[1] if wanted is None else wanted)
    statistics = {"actor": loss, "entropy": entropy, "temperature": temperature}
    return loss + agent.log_temperature * excess + auxiliary_loss(agent.encoder), statistics


class SAC(ActorCriticLearner):
    checkpoint_key, takes_decay = "sac", True
    agent: SACAgent
    settings: SACSettings

    def __init__(self, parts: OffPolicyParts, settings: SACSettings) -> None:
        super().__init__(parts, settings)
        self.noise_shape = (2, parts.agent.layout.actions.continuous)

    def critic_loss(
        self, agent: SACAgent, batch: Transitions, settings: SACSettings
    ) -> tuple[Tensor, Statistics]:
        loss = categorical_critic_loss if agent.is_categorical else critic_loss
        return loss(agent, cast(Critics, self.target["critic"]), batch)

    def actor_loss(
        self, agent: SACAgent, batch: Transitions, settings: SACSettings
    ) -> tuple[Tensor, Statistics]:
        return actor_loss(agent, batch, settings)

    def target_names(self) -> tuple[str, ...]:
        return ("critic",)

    def learn(self, drawn: Arrays) -> None:
        self.take(self.critic_step, drawn)
        if self.updates % self.settings.policy_delay == 0:
            self.take(self.actor_step, drawn)
        self.update_target(self.settings.tau)


class SACAlgorithm(ActorCriticAlgorithm):
    Settings, agent_class, learner_class = SACSettings, SACAgent, SAC
    decays_learning_rate = True
    search_space: ClassVar[Mapping[str, str]] = {
        **ActorCriticAlgorithm.search_space,
        "sac.tau": "tag(log, interval(0.001, 0.05))",
    }

    @classmethod
    def derived_settings(cls, flat: Mapping[str, Any], given: frozenset[str]) -> dict[str, object]:
        """The preset's support suits scaled rewards, so on raw ones its critics are plain."""
        derived = super().derived_settings(flat, given)
        if flat["sac_atoms"] and "sac_atoms" not in given and _needs_raw_rewards(flat):
            derived["sac_atoms"] = None
            if "normalize_reward" not in given:
                derived["normalize_reward"] = False
        return derived

    def defaults_for(self, policies: Policies) -> dict[str, object]:
        """After too few random frames, a body with many joints keeps its first gait, however poor."""
        actions = max(each.layout.actions.continuous for each in policies.views().values())
        return {"replay_buffer_start": 1000 * min(actions, 5)}


def _needs_raw_rewards(flat: Mapping[str, Any]) -> bool:
    """Whether the run has rewards, or a temperature, that the played returns say nothing of."""
    is_relabelled = flat["replay_buffer_hindsight"] or flat["reward_model"] is not None
    return is_relabelled or not (flat["normalize_reward"] and flat["sac_learn_temperature"])
