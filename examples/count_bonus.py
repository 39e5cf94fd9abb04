"""A reward model of your own: a bonus for rarely seen observations (Tang et al. 2017).

python trainer.py env=MountainCar-v0 reward_model=examples.count_bonus:CountBonus
"""

import torch

from briskrl import RewardModel


class CountBonus(RewardModel):
    def __init__(self, layout, bits=16):
        super().__init__()
        self.register_buffer("planes", torch.randn(layout.observations.vector_size, bits))
        self.register_buffer("places", 2.0 ** torch.arange(bits))
        self.register_buffer("counts", torch.zeros(2**bits))

    def cells(self, experience):
        """Hash each observation, by its side of each random plane."""
        sides = experience.next_observations["vector"] @ self.planes > 0
        return (sides * self.places).sum(dim=1).long()

    def forward(self, experience):
        return (1 + self.counts[self.cells(experience)]).rsqrt()

    def update(self, experience):
        self.counts += self.cells(experience).bincount(minlength=len(self.counts))
        return {"cells": self.counts.count_nonzero()}
