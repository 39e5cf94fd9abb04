"""Running statistics for observations and rewards. They are buffers, saved with the agent."""

import torch
from torch import Tensor, nn

from briskrl.distributed import ProcessGroup

CLIP = 10.0
_EPSILON = 1e-8


class RunningMoments(nn.Module):
    """The mean and variance of all samples so far, merged as in Chan, Golub and LeVeque (1979)."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def merge(self, samples: Tensor, group: ProcessGroup | None = None) -> None:
        """Take in samples. In a group, take in every rank's, in order of rank."""
        samples = samples.double()
        mean = samples.mean(dim=0)
        own = len(samples), mean, (samples - mean).square().mean(dim=0)
        shares = group.gather(own) if group else [own]
        for count, mean, variance in shares:
            if count:
                self._merge(count, mean.to(samples.device), variance.to(samples.device))

    def _merge(self, count: int, mean: Tensor, variance: Tensor) -> None:
        self.count += count
        share, shift = count / self.count, mean - self.mean
        self.mean += share * shift
        self.variance.copy_(
            (1 - share) * (self.variance + share * shift.square()) + share * variance
        )


class ObservationNormalizer(RunningMoments):
    """Centres, scales and clips. It changes only in `merge`, never in a forward pass.

    After a partial load, `count` has an entry for each input, since some are newer than others.

    Attributes:
        is_frozen: whether `merge` leaves alone the inputs that have statistics already.
    """

    shift: Tensor
    scale: Tensor
    clip: Tensor
    is_frozen = False

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        self.register_buffer("clip", torch.tensor([CLIP]))

    def _merge(self, count: int, mean: Tensor, variance: Tensor) -> None:
        if self.is_frozen:
            is_new = self.count == 0
            if not is_new.any():
                return
            mean = torch.where(is_new, mean, self.mean)
            variance = torch.where(is_new, variance, self.variance)
        super()._merge(count, mean, variance)
        self.shift.copy_(self.mean)
        self.scale.copy_((self.variance + _EPSILON).rsqrt())

    def forward(self, vector: Tensor) -> Tensor:
        return ((vector - self.shift) * self.scale).clamp(-self.clip, self.clip)


class RewardNormalizer(RunningMoments):
    """Divides rewards by the deviation of the discounted return, and clips them."""

    @property
    def unit(self) -> Tensor:
        """The reward that the critic sees as 1."""
        # The floor is for returns that never vary, where every reward would be clipped.
        variance = torch.maximum(self.variance, (self.mean / CLIP).square())
        return (variance + _EPSILON).sqrt().float()

    def forward(self, rewards: Tensor) -> Tensor:
        return (rewards / self.unit).clamp(-CLIP, CLIP)
