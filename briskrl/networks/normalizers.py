"""Running statistics for observations and rewards. They are buffers, saved with the agent."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from briskrl.distributed import ProcessGroup
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import ObservationLayout

CLIP = 10.0
_EPSILON = 1e-8
_LEAST_VARIANCE = 1e-60  # its root, and the inverse of that, still fit a float32
_ROUNDING = 1e-7  # of a float32. A deviation under this share of the mean is no signal
_ENTRIES_AT_ONCE = 2**22  # of a rollout, as float64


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

    @property
    def _least_variance(self) -> float:
        return max(_LEAST_VARIANCE, torch.finfo(self.variance.dtype).tiny)

    def merge(self, samples: Tensor, group: ProcessGroup | None = None) -> None:
        """Take in samples. In a group, take in every rank's, in order of rank."""
        own = len(samples), *_moments(samples, self.mean.dtype)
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


def _moments(samples: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if samples.numel() <= _ENTRIES_AT_ONCE:
        samples = samples.to(dtype)
        mean = samples.mean(dim=0)
        return mean, (samples - mean).square().mean(dim=0)
    pieces = samples.split(max(1, _ENTRIES_AT_ONCE // 16 // samples[0].numel()))
    mean, variance = samples.new_zeros(2, *samples.shape[1:], dtype=dtype)
    for piece in pieces:
        mean += piece.to(dtype).sum(dim=0)
    mean /= len(samples)
    for piece in pieces:
        variance += (piece.to(dtype) - mean).square().sum(dim=0) / len(samples)
    return mean, variance


class ObservationNormalizer(RunningMoments):
    """Centres and scales. It changes only in `merge`, never in a forward pass.

    After a partial load, `count` has an entry for each input, since some are newer than others.

    Args:
        clip: the limit on the result. If None, outliers are compressed, and so stay distinct.

    Attributes:
        is_frozen: whether `merge` leaves alone the inputs that have statistics already.
    """

    shift: Tensor
    scale: Tensor
    clip: Tensor
    is_frozen = False

    def __init__(self, size: int, clip: float | None = CLIP, epsilon: float = _EPSILON) -> None:
        super().__init__(size)
        self._compresses, self._epsilon = clip is None, epsilon
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        self.register_buffer("clip", torch.tensor([float(clip or CLIP)]))

    def _merge(self, count: int, mean: Tensor, variance: Tensor) -> None:
        if self.is_frozen:
            is_new = self.count == 0
            if not is_new.any():
                return
            mean = torch.where(is_new, mean, self.mean)
            variance = torch.where(is_new, variance, self.variance)
        super()._merge(count, mean, variance)
        self.shift.copy_(self.mean)
        if self._epsilon:
            self.scale.copy_((self.variance + self._epsilon).rsqrt())
        else:
            floor = (_ROUNDING * self.mean).square().clamp(min=self._least_variance)
            # An input that has always been 0 has no known scale, so it is left unscaled.
            is_zero = (self.variance == 0) & (self.mean == 0)
            self.scale.copy_(torch.where(is_zero, 1, self.variance.maximum(floor).rsqrt()))

    def forward(self, vector: Tensor) -> Tensor:
        scores = (vector - self.shift) * self.scale
        clipped = scores.clamp(-self.clip, self.clip)
        if not self._compresses:
            return clipped
        # 10 stays 10, 100 becomes 16, and from 100,000 all become 33.
        return clipped * (1 + (scores.abs() / self.clip).clamp(1.0, 1e4).log() / 4)


class RewardNormalizer(RunningMoments):
    """Divides rewards by the deviation of the discounted return, and may clip them.

    Attributes:
        spans_time_limits: whether a return goes on past a truncation, as a value does.
    """

    spans_time_limits = False

    def __init__(self, clip: float | None = CLIP, epsilon: float = _EPSILON) -> None:
        super().__init__()
        self._clip, self._epsilon = clip, epsilon

    @property
    def unit(self) -> Tensor:
        """The reward that the critic sees as 1."""
        # The floor is for returns that never vary, where every reward would be huge.
        variance = torch.maximum(self.variance, (self.mean / CLIP).square())
        unit = (variance + (self._epsilon or self._least_variance)).sqrt().float()
        # A replay buffer may give the first reward that is not 0 before it has been merged.
        return unit if self._epsilon else torch.where(variance > 0, unit, 1)

    def restart(self) -> None:
        """Let the next returns replace the statistics. Until then, the unit stays."""
        self.count.zero_()

    def forward(self, rewards: Tensor) -> Tensor:
        scaled = rewards / self.unit
        return scaled if self._clip is None else scaled.clamp(-self._clip, self._clip)


class BoundedRewardNormalizer(RewardNormalizer):
    """Its unit is also large enough that no return so far is beyond `bound`, however rare.

    As in SimbaV2 (Lee et al. 2025, arXiv:2502.15280).
    """

    spans_time_limits = True
    largest: Tensor
    divisor: Tensor  # in float32, so that the tape can read it

    def __init__(self, bound: float, clip: float | None, epsilon: float) -> None:
        super().__init__(clip, epsilon)
        self._bound = bound
        self.register_buffer("largest", torch.zeros(()))
        self.register_buffer("divisor", torch.ones(()))

    @property
    def unit(self) -> Tensor:
        return self.divisor

    def restart(self) -> None:
        super().restart()
        self.largest.zero_()

    def merge(self, samples: Tensor, group: ProcessGroup | None = None) -> None:
        super().merge(samples, group)
        own = samples.abs().max().item() if len(samples) else 0.0
        self.largest.clamp_(min=max(group.gather(own)) if group else own)
        self.divisor.copy_(torch.maximum(super().unit, self.largest / self._bound))


class Normalizing(Protocol):
    """An agent. It may also have `set_normalizers`."""

    layout: Layout
    obs_normalizer: ObservationNormalizer | None


def set_normalizers(layout: ObservationLayout, clip: float | None, epsilon: float) -> nn.ModuleList:
    """Return one for each set whose elements have a Box."""
    sizes = (each.vector_size for each in layout.sets if each.vector_size)
    return nn.ModuleList(ObservationNormalizer(size, clip, epsilon) for size in sizes)


def normalizers_of(agent: Normalizing) -> dict[str, ObservationNormalizer]:
    """Return an agent's observation normalisers, by the field that each is for."""
    found = {"vector": agent.obs_normalizer} if agent.obs_normalizer else {}
    if of_sets := getattr(agent, "set_normalizers", None):
        padded = (name for name, mask in agent.layout.observations.vectors.items() if mask)
        found |= zip(padded, of_sets, strict=True)
    return found


def merge_observations(
    agent: Normalizing,
    read: Callable[[str], Tensor | np.ndarray],
    group: ProcessGroup | None = None,
) -> None:
    """Add a batch to an agent's normalisers, without any padding. `read` gives a field by name."""
    for name, normalizer in normalizers_of(agent).items():
        samples = torch.as_tensor(read(name))
        if name != "vector" and (mask := agent.layout.observations.vectors[name]):
            samples = samples[torch.as_tensor(read(mask))]
        normalizer.merge(samples.to(normalizer.mean.device), group)
