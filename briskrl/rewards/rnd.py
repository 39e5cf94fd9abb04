"""Random Network Distillation (Burda et al. 2018, arXiv:1810.12894).

A predictor learns to imitate a fixed random network, and its error shows how new an observation is.

The paper has a second critic, whose episodes never end, so that the agent does not shun an ending
for the bonus that it forgoes. Here the learner is left alone, and the bonus is centred instead: an
ending is then worth as much as going on at the present mean.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from briskrl.learner import split_owed
from briskrl.networks.normalizers import ObservationNormalizer
from briskrl.optimizers import make_optimizer
from briskrl.rewards.model import Experience, RewardModel, Tensors
from briskrl.rewards.networks import Inputs, Network
from briskrl.rewards.settings import RNDSettings
from briskrl.spaces.observations import ObservationLayout
from briskrl.spaces.parts import Part

_LIMIT = 5.0  # on a whitened input
_MEMORY = 4096  # about how many frames the errors' mean and root mean square are taken over
_MEASURED = 256  # how many of each update's steps are sampled for those statistics


class RND(RewardModel):
    """Rewards the observations on which its predictor errs more than usual.

    Args:
        parts: of the observation, whose novelty counts.
    """

    centre: Tensor
    gain: Tensor

    def __init__(
        self, layout: ObservationLayout, parts: Sequence[Part], settings: RNDSettings
    ) -> None:
        super().__init__()
        self.settings, self._inputs = settings, Inputs(layout, parts)
        shapes, size = self._inputs.shapes, (settings.hidden_size, settings.features)
        self.normalizers = nn.ModuleList(
            ObservationNormalizer(math.prod(shape), _LIMIT, epsilon=0) for shape in shapes
        )
        self.target = Network(shapes, *size).requires_grad_(False)
        self.predictor = Network(shapes, *size)
        rate = settings.learning_rate
        self.optimizer = make_optimizer("adam", self.predictor.parameters(), rate, {})
        self._sums = [0.0, 0.0, 0.0]  # of 1, the errors and their squares, the older ones fading
        self._owed = 0.0
        self.register_buffer("centre", torch.zeros(()))
        self.register_buffer("gain", torch.zeros(()))  # nothing is paid before the first update

    def errors(self, observations: Tensors) -> Tensor:
        pairs = zip(self.normalizers, self._inputs(observations), strict=True)
        inputs = [whiten(each.flatten(1)).view(each.shape) for whiten, each in pairs]
        errors: Tensor = (self.predictor(inputs) - self.target(inputs)).square().mean(dim=1)
        return errors

    def forward(self, experience: Experience) -> Tensor:
        return (self.errors(experience.next_observations) - self.centre) * self.gain

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        loss = self.errors(batch).mean()
        return loss, {"loss": loss}

    def update(self, experience: Experience) -> None:
        seen = {name: experience.next_observations[name] for name in self._inputs.fields}

        def draw(count: int) -> Tensors:
            rows = self.generator.integers(experience.size, size=count)
            return {name: field[rows] for name, field in seen.items()}

        is_first = not self._sums[0]
        if not is_first:
            self._follow_errors(draw(_MEASURED), experience.size)
        for normalizer, each in zip(self.normalizers, self._inputs(seen), strict=True):
            assert isinstance(normalizer, ObservationNormalizer)
            normalizer.merge(each.flatten(1))
        self._owed += experience.size * self.settings.updates_per_frame
        due, self._owed = split_owed(self._owed)
        for _ in range(due):
            self.learn(draw(self.settings.minibatch_size))
        if is_first:  # until now the inputs were not whitened
            self._follow_errors(draw(_MEASURED), experience.size)

    @torch.no_grad()
    def _follow_errors(self, observations: Tensors, frames: int) -> None:
        errors, fading = self.errors(observations).cpu().double(), math.exp(-frames / _MEMORY)
        fresh = 1.0, errors.mean().item(), errors.square().mean().item()
        self._sums = [fading * old + frames * x for old, x in zip(self._sums, fresh, strict=True)]
        count, total, squares = self._sums
        self.centre.fill_(total / count)
        self.gain.fill_(self.settings.scale / math.sqrt(squares / count + 1e-12))
