"""An action distribution of your own: a Laplace in place of the Gaussian.

python -m examples.custom_distribution env=Pendulum-v1
"""

import math

from torch import Tensor

from briskrl import Agent, Distribution, Noise, Trainer


class Laplace(Distribution):
    def __init__(self, mean: Tensor, log_scale: Tensor) -> None:
        self.mean, self.log_scale = mean, log_scale.expand_as(mean)

    def sample(self, noise: Tensor) -> Tensor:
        first, second = (-noise).log1p().chunk(2, dim=1)  # each is minus an exponential variate
        return self.mean + self.log_scale.exp() * (first - second)

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, actions: Tensor) -> Tensor:
        distances = (actions - self.mean).abs() / self.log_scale.exp()
        return -(distances + self.log_scale + math.log(2)).sum(dim=1)

    def entropy(self) -> Tensor:
        return (self.log_scale + 1 + math.log(2)).sum(dim=1)

    def stddev(self) -> Tensor:
        return math.sqrt(2) * self.log_scale.exp()


class LaplaceAgent(Agent):
    def __init__(self, layout, **options) -> None:
        super().__init__(layout, **options)
        self.noise_layout = Noise(uniforms=2 * layout.actions.continuous)

    def build_distribution(self, features: Tensor, mask: Tensor | None) -> Laplace:
        return Laplace(self.actor(features), self.log_std)


class LaplaceTrainer(Trainer):
    @classmethod
    def build_agent(cls):
        return super().build_agent(agent_class=LaplaceAgent)


if __name__ == "__main__":
    LaplaceTrainer.cli()
