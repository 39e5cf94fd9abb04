"""An algorithm in one file: the parallelised Q-network (Gallici et al. 2024, arXiv:2407.04811).

It is Q-learning with neither a replay buffer nor a target network. LayerNorm keeps it stable, and
it learns λ-returns from many environments at once.

    python trainer.py algorithm=examples.pqn:PQN
    python trainer.py -m algorithm=ppo,examples.pqn:PQN seed=0,1,2 pqn.q_lambda=0.9
"""

from dataclasses import dataclass
from typing import ClassVar

import torch

from briskrl import (
    Algorithm,
    EpsilonGreedy,
    MinibatchLearner,
    NetworkOptions,
    OffPolicyAgent,
    Output,
    UserError,
    option,
)


class QNetwork(OffPolicyAgent):
    """Acts greedily on its Q-values, and with probability `epsilon` at random."""

    def __init__(self, layout, network):
        super().__init__(layout, network)
        if layout.actions.continuous or len(layout.actions.categories) != 1:
            raise UserError(f"PQN needs one Discrete action, and this is {layout.action_space}.")
        self.encoder = network.build_encoder(layout)
        inputs, outputs = self.encoder.actor_size, layout.actions.logits
        self.layers = network.build_mlp(inputs, network.actor_widths, outputs, gain=1.0)
        self.register_buffer("epsilon", torch.ones(()))

    def q_values(self, observations):
        features, _ = self.encoder(self.normalize(observations))
        return self.layers(features)

    def forward(self, observations, state, starts, with_values=True):
        q_values = self.q_values(observations)
        policy = EpsilonGreedy(q_values, self.epsilon, observations.get("mask"))
        return Output(policy, q_values.gather(1, policy.greedy).squeeze(1), state)


class QLambda(MinibatchLearner):
    """With the greedy action's Q-value as a state's value, GAE's returns are Peng's Q(λ)."""

    computes_advantages = True

    def __init__(self, parts, settings, minibatch_size, gamma):
        super().__init__(parts, settings, minibatch_size)
        self.gamma = gamma
        self.frames = 0  # an attribute that changes is saved with the run

    def loss(self, agent, batch, settings):
        taken = agent.q_values(batch.observations).gather(1, batch.actions.long()).squeeze(1)
        values = taken[batch.real]
        loss = 0.5 * (values - batch.returns).square().mean()
        return loss, {"critic": loss, "q_value": values.mean()}

    def start(self):
        self.explore()

    def update(self, rollouts):
        self.compute_targets(self.gamma, self.settings.q_lambda)
        statistics = self.run_epochs(self.settings.epochs)
        self.frames += rollouts.frames * self.group.size
        self.explore()
        return statistics

    def explore(self):
        settings = self.settings
        remaining = max(0, 1 - self.frames / settings.epsilon_frames)
        self.agent.epsilon.fill_(settings.epsilon_end + remaining * (1 - settings.epsilon_end))

    def present_metrics(self):
        return {"schedule/epsilon": self.agent.epsilon.item()}


class PQN(Algorithm):
    @dataclass
    class Settings:
        """The parallelised Q-network."""

        q_lambda: float = option(0.95, "The λ of its returns. 0 is Q-learning.", least=0, most=1)
        epochs: int = option(4, "How many times an update goes over the rollout.", least=1)
        epsilon_end: float = option(0.1, "Epsilon after epsilon_frames.", least=0, most=1)
        epsilon_frames: int = option(50_000, "Frames over which epsilon falls from 1.", least=1)

    defaults: ClassVar = {
        "num_frames": 300_000,
        "num_envs": 32,
        "rollout_steps": 64,
        "num_minibatches": 16,
        "hidden_size": 128,
        "activation": "relu",
        "layer_norm": True,
        "learning_rate": 5e-4,
        "max_grad_norm": 10,
        "schedule": {"learning_rate": "linear"},
    }

    def check(self, config):
        if not config.layer_norm:
            raise UserError("PQN has no target network, and diverges without layer_norm.")

    def agent(self, layout, network):
        return QNetwork(layout, NetworkOptions.of(network))

    def learner(self, parts):
        return QLambda(parts, self.settings, self.minibatch_size(parts), self.config.gamma)
