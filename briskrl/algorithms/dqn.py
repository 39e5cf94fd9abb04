"""Deep Q-learning (Mnih et al. 2015, Nature 518), with its usual improvements as options.

Double Q-learning: van Hasselt et al. 2016, arXiv:1509.06461. Dueling heads: Wang et al. 2016,
arXiv:1511.06581. Categorical values (C51): Bellemare et al. 2017, arXiv:1707.06887.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from briskrl.agents import Output
from briskrl.algorithms.networks import (
    NO_VALUES,
    NetworkOptions,
    OffPolicyAgent,
    auxiliary_loss,
    keeping_statistics,
)
from briskrl.algorithms.off_policy import OffPolicyLearner, OffPolicyParts, Statistics
from briskrl.algorithms.replaying import OffPolicyAlgorithm
from briskrl.config import Config
from briskrl.errors import UserError
from briskrl.networks.categorical import cross_entropy, expected, project, share_outside
from briskrl.networks.distributions import EpsilonGreedy, best_legal
from briskrl.networks.encoders import Encoder, Observations, UserEncoder
from briskrl.networks.layers import initialize_as_pytorch
from briskrl.networks.memory import Memory
from briskrl.replay.batches import Transitions
from briskrl.replay.selection import Arrays
from briskrl.settings.options import POLICY, option
from briskrl.spaces.layout import Layout


# fmt: off
@dataclass
class QSettings:
    """Q-learning."""

    section = "dqn"
    double: bool = option(True, "Double DQN: the online network chooses the next action, and the target network evaluates it.")
    dueling: bool = option(False, "Dueling DQN: learn Q as a state value plus an advantage for each action.", shapes=POLICY)
    target_interval: int = option(100, "Gradient steps between updates of the target network.", least=1)
    tau: float = option(1.0, "The Polyak coefficient of each target network update. 1 copies the weights.", above=0, most=1)
    epsilon_start: float = option(1.0, "Epsilon, the probability of a random action, at frame 0.", least=0, most=1)
    epsilon_end: float = option(0.05, "Epsilon after epsilon_frames.", least=0, most=1)
    epsilon_frames: int | None = option(10_000, "The number of frames over which epsilon decays linearly. null is a tenth of num_frames, as in SB3.", least=1)


@dataclass
class DQNSettings(QSettings):
    """Q-learning."""

    section = "dqn"
    atoms: int | None = option(None, "Distributional DQN: the number of atoms in the return distribution (51 for C51). null learns only the mean.", least=2, most=1001, shapes=POLICY)
    value_range: list[float] | None = option(None, "With dqn.atoms: the lowest and highest discounted return, as [low, high].", shapes=POLICY)
# fmt: on


class QNetwork(nn.Module):
    """Gives (batch, actions, atoms): one Q-value for each action, or the logits of several."""

    def __init__(self, layout: Layout, options: NetworkOptions, dueling: bool, atoms: int) -> None:
        super().__init__()
        self.encoder, self.dueling, self.atoms = options.build_encoder(layout), dueling, atoms
        inputs, self.memory = self.encoder.actor_size, None
        if options.recurrent:
            self.memory = Memory(options.recurrent, inputs, options.recurrent_size)
            inputs = options.recurrent_size
        if not options.orthogonal_init:
            initialize_as_pytorch(self.memory)
        heads = layout.actions.logits + (1 if dueling else 0)  # the state's value comes first
        outputs = heads * atoms
        self.layers = options.build_mlp(inputs, options.actor_widths, outputs, 1.0)

    def forward(self, observations: Observations) -> Tensor:
        return self.head(self.encoder(observations)[0])

    def unroll(
        self, observations: Observations, state: Tensor, starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `forward`, through any memory. The arguments are `Agent.forward`'s."""
        features = self.encoder(observations)[0]
        if self.memory:
            features, state = self.memory(features, state, starts)
        return self.head(features), state

    def head(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.layers(features).float().unflatten(1, (-1, self.atoms))
        if not self.dueling:
            return outputs
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(dim=1, keepdim=True)


class QAgent(OffPolicyAgent):
    """Acts greedily on its Q-values, and with probability `epsilon` at random."""

    values_follow_masks = True
    epsilon: Tensor
    support: Tensor | None  # the returns to which a categorical network gives probabilities

    def __init__(self, layout: Layout, options: NetworkOptions, settings: DQNSettings) -> None:
        super().__init__(layout, options)
        actions = layout.actions
        if actions.continuous or len(actions.categories) != 1:
            others = "algorithm=ppo" if actions.categories else "algorithm=sac, td3 or ppo"
            raise UserError(
                f"DQN and R2D1 need one Discrete action, and this is {actions.space}. Use {others}."
            )
        self.network = QNetwork(layout, options, settings.dueling, settings.atoms or 1)
        self.state_size = self.network.memory.state_size if self.network.memory else 0
        self.register_buffer("epsilon", torch.tensor(float(settings.epsilon_end)))
        support = None
        if settings.atoms and settings.value_range:
            support = torch.linspace(
                settings.value_range[0], settings.value_range[1], settings.atoms
            )
        self.register_buffer("support", support)

    @property
    def encoder(self) -> Encoder | UserEncoder:  # type: ignore[override]
        return self.network.encoder

    def q_values(self, outputs: Tensor) -> Tensor:
        """Turn a `QNetwork`'s outputs into (batch, actions)."""
        if self.support is None:
            return outputs.squeeze(-1)
        return expected(outputs, self.support)

    def forward(
        self, observations: Observations, state: Tensor, starts: Tensor, with_values: bool = True
    ) -> Output:
        outputs, state = self.network.unroll(self.normalize(observations), state, starts)
        q_values = self.q_values(outputs)
        policy = EpsilonGreedy(q_values, self.epsilon, observations.get("mask"))
        values = q_values.gather(1, policy.greedy).squeeze(1) if with_values else NO_VALUES
        return Output(policy, values, state)


def of_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """Pick (batch, atoms) from (batch, actions, atoms), by (batch, 1) indices."""
    return outputs.gather(1, actions[:, :, None].expand(-1, 1, outputs.shape[2])).squeeze(1)


def dqn_loss(
    agent: QAgent, target: nn.Module, batch: Transitions, settings: DQNSettings
) -> tuple[Tensor, Statistics]:
    """Return the loss of one batch, and the statistics that are logged as `loss/<name>`."""
    with torch.no_grad(), keeping_statistics(agent.network):
        after = agent.normalize(batch.next_observations)
        next_outputs = target(after)
        choosing = agent.network(after) if settings.double else next_outputs
        best = best_legal(agent.q_values(choosing), after.get("mask"))
        next_outputs = of_actions(next_outputs, best)
    outputs = of_actions(agent.network(agent.normalize(batch.observations)), batch.actions.long())
    values, statistics = agent.q_values(outputs), {}

    if agent.support is None:
        targets = batch.returns + batch.discounts * next_outputs.squeeze(1)
        losses, errors = smooth_l1_loss(values, targets, reduction="none"), (values - targets).abs()
    else:
        returns = batch.returns[:, None] + batch.discounts[:, None] * agent.support
        chances = next_outputs.softmax(dim=1)
        targets = project(chances, returns, agent.support)
        losses = errors = cross_entropy(outputs, targets)
        statistics["clipped"] = share_outside(chances, returns, agent.support)

    loss = (batch.weights * losses).mean()
    statistics |= {"critic": loss, "q_value": values, "td_error": errors}
    return loss + auxiliary_loss(agent.encoder), statistics


class DQN(OffPolicyLearner):
    checkpoint_key = "dqn"
    agent: QAgent
    settings: DQNSettings

    def __init__(self, parts: OffPolicyParts, settings: DQNSettings) -> None:
        super().__init__(parts, settings)
        self._epsilon: float | None = None

    def loss(
        self, agent: QAgent, batch: Transitions, settings: DQNSettings
    ) -> tuple[Tensor, Statistics]:
        return dqn_loss(agent, self.target["network"], batch, settings)

    def target_names(self) -> tuple[str, ...]:
        return ("network",)

    def build_steps(self) -> None:
        self.q_step = self.gradient_step(self.loss, sets_priorities=True)

    def learn(self, drawn: Arrays) -> None:
        self.take(self.q_step, drawn)
        if self.updates % self.settings.target_interval == 0:
            self.update_target(self.settings.tau)

    def explore(self) -> None:
        settings, epsilon = self.settings, self.settings.epsilon_end
        if self.frames < self.parts.start:
            epsilon = 1.0
        elif settings.epsilon_frames and self.frames < settings.epsilon_frames:
            remaining = 1 - self.frames / settings.epsilon_frames
            epsilon += remaining * (settings.epsilon_start - settings.epsilon_end)
        if epsilon != self._epsilon:
            self.agent.epsilon.fill_(epsilon)
            self._epsilon = epsilon

    def present_metrics(self) -> dict[str, float]:
        return super().present_metrics() | {"schedule/epsilon": self.agent.epsilon.item()}


class QAlgorithm(OffPolicyAlgorithm):
    search_space: ClassVar[Mapping[str, str]] = {
        **OffPolicyAlgorithm.search_space,
        "dqn.target_interval": "choice(10, 30, 100, 300, 1000)",
    }

    @classmethod
    def derived_settings(cls, flat: Mapping[str, Any], given: frozenset[str]) -> dict[str, object]:
        derived = super().derived_settings(flat, given)
        if flat["dqn_epsilon_frames"] is None:
            if flat["num_frames"] is None:
                raise UserError(
                    "dqn.epsilon_frames=null is a share of num_frames, which is null too."
                )
            derived["dqn_epsilon_frames"] = max(1, flat["num_frames"] // 10)
        return derived


class DQNAlgorithm(QAlgorithm):
    Settings, agent_class, learner_class = DQNSettings, QAgent, DQN

    def check(self, config: Config) -> None:
        super().check(config)
        atoms, bounds = self.settings.atoms, self.settings.value_range
        if atoms and config.normalize_reward:
            raise UserError(
                "dqn.value_range is in the rewards' own units. Leave normalize_reward out."
            )
        if atoms and not (bounds and len(bounds) == 2 and bounds[0] < bounds[1]):
            raise UserError(
                "dqn.atoms needs dqn.value_range=[low,high], the bounds of the discounted return."
                " For a reward of 1 at every step and gamma=0.99, they are [0,100]."
            )
        if bounds and not atoms:
            raise UserError("dqn.value_range is for categorical values. Add dqn.atoms=51.")
