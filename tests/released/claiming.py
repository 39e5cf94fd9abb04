"""A program for release 46944b9, in which these three options were the hooks' own."""

from torch import nn

from briskrl import Trainer
from tests.released.tasks import Cues

SEEN = []


class Claiming(Trainer):
    @classmethod
    def make_env(cls, exploration=0.1, dataset="small"):
        SEEN.append((exploration, dataset))
        return Cues()

    @classmethod
    def build_agent(cls, layer_norm=True):
        agent = super().build_agent()
        if layer_norm:
            agent.critic.insert(0, nn.LayerNorm(3))
        return agent
