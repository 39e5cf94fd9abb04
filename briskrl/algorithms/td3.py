"""Twin delayed DDPG (Fujimoto et al. 2018, arXiv:1802.09477).

With one critic, no delay and no smoothing it is DDPG (Lillicrap et al. 2016, arXiv:1509.02971).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from briskrl.agents import Output
from briskrl.algorithms.networks import (
    NO_VALUES,
    ActorCritic,
    NetworkOptions,
    auxiliary_loss,
    smallest,
    squared_errors,
    uniform_from,
)
from briskrl.algorithms.off_policy import ActorCriticLearner, OffPolicyParts, Statistics
from briskrl.algorithms.replaying import ActorCriticAlgorithm
from briskrl.networks.distributions import ActionDistribution
from briskrl.networks.encoders import Observations
from briskrl.replay.batches import Transitions
from briskrl.replay.selection import Arrays
from briskrl.settings.options import POLICY, option
from briskrl.spaces.layout import Layout

_LEAST_STD = 1e-6  # which the policy reports, so that its density exists


# fmt: off
@dataclass
class TD3Settings:
    """TD3 and DDPG."""

    section = "td3"
    tau: float = option(0.005, "The Polyak coefficient of the target networks, applied at each actor update.", above=0, most=1)
    policy_delay: int = option(2, "Critic updates per actor update.", least=1)
    action_noise: float = option(0.1, "The standard deviation of the exploration noise, for actions scaled to [-1, 1].", least=0, shapes=POLICY)
    target_noise: float = option(0.2, "The standard deviation of the target policy smoothing noise.", least=0)
    target_noise_clip: float = option(0.5, "Clip the target policy smoothing noise to plus or minus this value.", least=0, needs=lambda run: run.td3_target_noise)
    critics: int = option(2, "The number of Q-networks. Their minimum is used.", least=1, most=64, shapes=POLICY)
    critic_layer_norm: bool = option(False, "Like layer_norm, but only in the critics.", shapes=POLICY)
# fmt: on


class TD3Agent(ActorCritic):
    """Its action is the tanh of the actor's output. It explores by adding Gaussian noise."""

    def __init__(self, layout: Layout, options: NetworkOptions, settings: TD3Settings) -> None:
        super().__init__(layout, options, 1, settings.critics, settings.critic_layer_norm)
        self.action_noise = settings.action_noise

    def forward(
        self, observations: Observations, state: Tensor, starts: Tensor, with_values: bool = True
    ) -> Output:
        observations, bounds = self.normalize(observations), self.action_bounds
        actions = self.actor(observations).tanh()

        def explore(noise: Tensor) -> Tensor:
            noisy = (actions + self.action_noise * noise).clamp(-1, 1)
            chosen = torch.where(self.is_warming_up > 0, uniform_from(noise), noisy)
            return bounds.reach * (chosen - actions)

        log_std = bounds.reach.log() + math.log(max(self.action_noise, _LEAST_STD))
        policy = ActionDistribution(bounds.from_unit(actions), (), log_std, None, explore)
        values = smallest(self.critic(observations, actions)) if with_values else NO_VALUES
        return Output(policy, values, state)


def critic_loss(
    agent: TD3Agent, target: nn.ModuleDict, batch: Transitions, settings: TD3Settings
) -> tuple[Tensor, Statistics]:
    """Each critic learns the most cautious target's value of a noisy target action."""
    assert batch.noise is not None
    with torch.no_grad():
        after, limit = agent.normalize(batch.next_observations), settings.target_noise_clip
        noise = (settings.target_noise * batch.noise).clamp(-limit, limit)
        actions = (target["actor"](after).tanh() + noise).clamp(-1, 1)
        targets = batch.returns + batch.discounts * smallest(target["critic"](after, actions))

    values = agent.critic(agent.normalize(batch.observations), agent.to_unit(batch.actions))
    loss, errors = squared_errors(values, targets, batch.weights)
    statistics = {"critic": loss, "q_value": values[0], "td_error": errors}
    return loss + auxiliary_loss(agent.critic.encoder), statistics


def actor_loss(agent: TD3Agent, batch: Transitions) -> tuple[Tensor, Statistics]:
    """The actor climbs the first critic."""
    observations = agent.normalize(batch.observations)
    (values,) = agent.critic(observations, agent.actor(observations).tanh(), count=1)
    loss = -values.mean()
    return loss + auxiliary_loss(agent.encoder), {"actor": loss}


class TD3(ActorCriticLearner):
    checkpoint_key = "td3"
    agent: TD3Agent
    settings: TD3Settings

    def __init__(self, parts: OffPolicyParts, settings: TD3Settings) -> None:
        super().__init__(parts, settings)
        self.noise_shape = (parts.agent.layout.actions.continuous,)

    def critic_loss(
        self, agent: TD3Agent, batch: Transitions, settings: TD3Settings
    ) -> tuple[Tensor, Statistics]:
        return critic_loss(agent, self.target, batch, settings)

    def actor_loss(
        self, agent: TD3Agent, batch: Transitions, settings: TD3Settings
    ) -> tuple[Tensor, Statistics]:
        return actor_loss(agent, batch)

    def target_names(self) -> tuple[str, ...]:
        return "actor", "critic"

    def learn(self, drawn: Arrays) -> None:
        self.take(self.critic_step, drawn)
        if self.updates % self.settings.policy_delay == 0:
            self.take(self.actor_step, drawn)
            self.update_target(self.settings.tau)


class TD3Algorithm(ActorCriticAlgorithm):
    Settings, agent_class, learner_class = TD3Settings, TD3Agent, TD3
    search_space: ClassVar[Mapping[str, str]] = {
        **ActorCriticAlgorithm.search_space,
        "td3.tau": "tag(log, interval(0.001, 0.05))",
    }


class DDPGAlgorithm(TD3Algorithm):
    pass
