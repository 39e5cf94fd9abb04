"""An agent of your own: residual blocks before the actor's and the critic's last layers.

python -m examples.custom_agent blocks=1
"""

from functools import partial

from torch import Tensor, nn

from briskrl import Agent, Trainer


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features)


class ResidualAgent(Agent):
    def __init__(self, layout, *, blocks: int, **options) -> None:
        super().__init__(layout, **options)
        for network in (self.actor, self.critic):
            for _ in range(blocks):
                network.insert(len(network) - 1, Block(network[-1].in_features))


class ResidualTrainer(Trainer):
    @classmethod
    def build_agent(cls, blocks: int = 2):
        return super().build_agent(agent_class=partial(ResidualAgent, blocks=blocks))


if __name__ == "__main__":
    ResidualTrainer.cli()
