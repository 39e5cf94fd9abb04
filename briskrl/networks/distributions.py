"""The policy's distribution over a row of actions: categorical heads, then continuous values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, distributions

from briskrl.errors import UserError

HALF_LOG_2_PI = 0.5 * math.log(2 * math.pi)
_ILLEGAL = -1e30  # a logit whose probability is exactly 0. With -inf, 0 * log 0 would be NaN
TorchDistributions = distributions.Distribution | tuple[distributions.Distribution, ...]


class Distribution(ABC):
    """A policy for a batch of observations. Actions are (batch, layout.actions.width) floats."""

    @abstractmethod
    def sample(self, noise: Tensor) -> Tensor:
        """Turn noise, (batch, agent.noise_layout.width), into actions."""

    @abstractmethod
    def mode(self) -> Tensor:
        """Return the actions that evaluation and export take."""

    @abstractmethod
    def log_prob(self, actions: Tensor) -> Tensor:
        """Return (batch,)."""

    @abstractmethod
    def entropy(self) -> Tensor:
        """Return (batch,)."""

    def stddev(self) -> Tensor | None:
        """Return the continuous values' standard deviations, to be logged."""
        return None

    def as_torch(self, row: int | slice) -> TorchDistributions:
        """Return these rows as `policy.distribution` gives them."""
        raise UserError(f"policy.distribution needs {type(self).__name__}.as_torch(row).")


class ActionDistribution(Distribution):
    """Independent choices and Gaussians, from the actor's outputs (batch, logits + means).

    It is written out because `torch.distributions` costs more per call than a small network.

    Args:
        log_std: (values,) or (batch, values); None if there are no values.
        explore: from the noise to the values' offsets, if those are not deviation * noise.
    """

    def __init__(
        self,
        outputs: Tensor,
        categories: tuple[int, ...],
        log_std: Tensor | None,
        mask: Tensor | None,
        explore: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._explore = explore
        split = sum(categories)
        self.log_std, self._is_masked = log_std, mask is not None
        self.mean = outputs[:, split:] if split and log_std is not None else outputs
        logits = outputs if log_std is None else outputs[:, :split]
        if mask is not None:
            logits = logits.masked_fill(~mask, _ILLEGAL)
        heads = logits.split(list(categories), dim=1) if len(categories) > 1 else [logits]
        self.heads = [head.log_softmax(dim=1) for head in heads] if categories else []

    def sample(self, noise: Tensor) -> Tensor:
        columns = []
        for number, log_probs in enumerate(self.heads):
            probs = log_probs.exp()
            cumulative = probs.cumsum(dim=1)
            reached = cumulative > noise[:, number : number + 1] * cumulative[:, -1:]
            if self._is_masked:  # a GPU's cumsum rounds unevenly, and could rise at an illegal one
                reached &= probs > 0
            choices = reached.max(dim=1, keepdim=True).indices  # the first that is true
            columns.append(choices.float())
        if self._has_values:
            columns.append(self._sample_values(noise[:, len(self.heads) :]))
        return columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)

    def mode(self) -> Tensor:
        columns = [log_probs.argmax(dim=1, keepdim=True).float() for log_probs in self.heads]
        return torch.cat([*columns, self._mode_of_values()] if self._has_values else columns, dim=1)

    def log_prob(self, actions: Tensor) -> Tensor:
        terms = [
            log_probs.gather(1, actions[:, number, None].long()).squeeze(1)
            for number, log_probs in enumerate(self.heads)
        ]
        if self._has_values:
            terms.append(self._log_densities(actions[:, len(self.heads) :]).sum(dim=1))
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        terms = [-(log_probs.exp() * log_probs).sum(dim=1) for log_probs in self.heads]
        if self._has_values:
            terms.append(self._entropies().sum(dim=-1).expand(len(self.mean)))
        return sum(terms[1:], terms[0])

    def stddev(self) -> Tensor | None:
        return None if self.log_std is None else self.log_std.exp()

    def as_torch(self, row: int | slice) -> TorchDistributions:
        """Return a Categorical per head and one distribution of all values; no tuple around one."""
        parts: list[distributions.Distribution] = [
            distributions.Categorical(logits=head[row]) for head in self.heads
        ]
        if self._has_values:
            parts.append(distributions.Independent(self._values_as_torch(row), 1))
        return parts[0] if len(parts) == 1 else tuple(parts)

    # The continuous values, one by one. bounded.py has other kinds than the Gaussian.

    @property
    def _has_values(self) -> bool:
        return self.log_std is not None

    @property
    def _log_std(self) -> Tensor:
        assert self.log_std is not None
        return self.log_std

    def _sample_values(self, noise: Tensor) -> Tensor:
        return self.mean + (self._explore(noise) if self._explore else self._log_std.exp() * noise)

    def _mode_of_values(self) -> Tensor:
        return self.mean

    def _log_densities(self, values: Tensor) -> Tensor:
        scores = (values - self.mean) / self._log_std.exp()
        return -0.5 * scores.square() - self._log_std - HALF_LOG_2_PI

    def _entropies(self) -> Tensor:
        return self._log_std + 0.5 + HALF_LOG_2_PI

    def _values_as_torch(self, row: int | slice) -> distributions.Distribution:
        deviation = self._log_std.detach().exp().expand_as(self.mean)
        return distributions.Normal(self.mean[row], deviation[row])


def best_legal(values: Tensor, mask: Tensor | None) -> Tensor:
    """Return the index of the largest legal value along the last axis, which is kept."""
    legal = values if mask is None else values.masked_fill(~mask, -math.inf)
    return legal.argmax(dim=-1, keepdim=True)


class EpsilonGreedy(ActionDistribution):
    """The best legal choice; or with probability `epsilon`, any legal one."""

    def __init__(self, q_values: Tensor, epsilon: Tensor, mask: Tensor | None) -> None:
        self.q_values, self.greedy = q_values, best_legal(q_values, mask)
        count = q_values.shape[1]
        evenly = 1 / count if mask is None else mask / mask.sum(dim=1, keepdim=True).clamp(min=1)
        is_greedy = torch.arange(count, device=q_values.device) == self.greedy
        chances = epsilon * evenly + (1 - epsilon) * is_greedy
        super().__init__(chances.log().clamp(min=_ILLEGAL), (count,), None, mask)

    def mode(self) -> Tensor:
        return self.greedy.float()


def gsde(features: Tensor, log_std: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Generalised state-dependent exploration (Raffin, Kober and Stulp 2021, arXiv:2005.05719).

    The offset is features @ W, for a random matrix W that stays the same for some steps. Return
    the log of its deviation, and the `explore` that computes it from the noise.

    Args:
        features: (batch, width), of the actor's last hidden layer.
        log_std: (width, values), of W's entries.
    """
    features, std = features.detach().float(), log_std.exp()
    variance = (features.square() @ std.square()).float()

    def explore(noise: Tensor) -> Tensor:
        return (features[:, :, None] * std * noise.reshape(-1, *std.shape)).sum(dim=1)

    return 0.5 * (variance + 1e-6).log(), explore
