"""A researcher's own parts, as the benchmark gives them to briskrl and to SB3."""

import gymnasium as gym
from torch import Tensor, nn

from briskrl import Trainer
from briskrl.agents import Agent
from briskrl.backends.contract import LossSettings
from briskrl.ppo import PPO
from briskrl.rollouts import Batch


def layer_norm(observation_space: gym.spaces.Box) -> nn.Module:
    first = nn.Linear(observation_space.shape[0], 64), nn.LayerNorm(64), nn.SiLU()
    return nn.Sequential(*first, nn.Linear(64, 64), nn.LayerNorm(64), nn.SiLU())


def convolution(observation_space: gym.spaces.Box) -> nn.Module:
    first = nn.Conv2d(observation_space.shape[0], 16, 3), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*first, nn.Linear(16 * 8 * 8, 64), nn.ReLU())


ENCODERS = {"LayerNorm": layer_norm, "Conv": convolution}  # each gives 64 features to linear heads


class Penalised(PPO):
    """Adds a penalty on the policy's KL divergence, from a forward pass of its own."""

    def loss(self, agent: Agent, batch: Batch, settings: LossSettings) -> tuple[Tensor, dict]:
        loss, statistics = super().loss(agent, batch, settings)
        policy, _, _ = agent(batch.observations, batch.state, batch.starts)
        penalty = (policy.log_prob(batch.actions)[batch.real] - batch.log_probs).square().mean()
        return loss + 0.1 * penalty, statistics | {"penalty": penalty}


class PenalisedTrainer(Trainer):
    @classmethod
    def build_ppo(cls) -> PPO:
        return Penalised(**vars(super().build_ppo()))
