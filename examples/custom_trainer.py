"""A trainer with its own network and optimiser. Each new parameter is a new option.

python -m examples.custom_trainer features=32 critic_rate=3e-3
"""

import gymnasium as gym
import torch
from torch import nn

from briskrl import Trainer


class GatedEncoder(nn.Module):
    def __init__(self, space: gym.spaces.Box, features: int) -> None:
        super().__init__()
        self.layer = nn.Linear(space.shape[0], 2 * features)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return nn.functional.glu(self.layer(observations))


class MyTrainer(Trainer):
    @classmethod
    def build_agent(cls, envs, features: int = 64):
        return super().build_agent(encoder=GatedEncoder(envs.observation_space, features))

    @classmethod
    def build_optimizer(cls, agent, learning_rate: float, critic_rate: float = 1e-3):
        named = dict(agent.named_parameters())
        critic = [named.pop(name) for name in list(named) if name.startswith("critic")]
        groups = [{"params": list(named.values())}, {"params": critic, "lr": critic_rate}]
        return torch.optim.Adam(groups, lr=learning_rate)


if __name__ == "__main__":
    MyTrainer.cli()
