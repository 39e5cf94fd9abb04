"""The policy's distribution over a row of actions: categorical heads, then Gaussian values."""

import math

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, Normal

HALF_LOG_2_PI = 0.5 * math.log(2 * math.pi)
_ILLEGAL = -1e30  # a logit whose probability is exactly 0. With -inf, 0 * log 0 would be NaN


class ActionDistribution:
    """Independent heads, from the actor's outputs (batch, logits + means).

    It is written out because `torch.distributions` costs more per call than a small network.
    """

    def __init__(
        self,
        outputs: Tensor,
        categories: tuple[int, ...],
        log_std: Tensor | None,
        mask: Tensor | None,
    ) -> None:
        split = sum(categories)
        self.log_std, self._is_masked = log_std, mask is not None
        self.mean = outputs[:, split:] if split and log_std is not None else outputs
        logits = outputs if log_std is None else outputs[:, :split]
        if mask is not None:
            logits = logits.masked_fill(~mask, _ILLEGAL)
        heads = logits.split(list(categories), dim=1) if len(categories) > 1 else [logits]
        self.heads = [head.log_softmax(dim=1) for head in heads] if categories else []

    def sample(self, noise: Tensor) -> Tensor:
        """Turn `ActionLayout.draw_noise` into actions, so that every back end draws alike."""
        columns = []
        for number, log_probs in enumerate(self.heads):
            probs = log_probs.exp()
            cumulative = probs.cumsum(dim=1)
            reached = cumulative > noise[:, number : number + 1] * cumulative[:, -1:]
            if self._is_masked:  # a GPU's cumsum rounds unevenly, and could rise at an illegal one
                reached &= probs > 0
            choices = reached.max(dim=1, keepdim=True).indices  # the first that is true
            columns.append(choices.float())
        if self.log_std is not None:
            columns.append(self.mean + self.log_std.exp() * noise[:, len(self.heads) :])
        return columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)

    def mode(self) -> Tensor:
        columns = [log_probs.argmax(dim=1, keepdim=True).float() for log_probs in self.heads]
        return torch.cat(columns if self.log_std is None else [*columns, self.mean], dim=1)

    def log_prob(self, actions: Tensor) -> Tensor:
        terms = [
            log_probs.gather(1, actions[:, number, None].long()).squeeze(1)
            for number, log_probs in enumerate(self.heads)
        ]
        if self.log_std is not None:
            scores = (actions[:, len(self.heads) :] - self.mean) / self.log_std.exp()
            terms.append((-0.5 * scores.square() - self.log_std - HALF_LOG_2_PI).sum(dim=1))
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        terms = [-(log_probs.exp() * log_probs).sum(dim=1) for log_probs in self.heads]
        if self.log_std is not None:
            terms.append((self.log_std + 0.5 + HALF_LOG_2_PI).sum().expand(len(self.mean)))
        return sum(terms[1:], terms[0])

    def as_torch(self, row: int | slice) -> Distribution | tuple[Distribution, ...]:
        """Return a Categorical per head and one Normal for all values; no tuple around one."""
        parts: list[Distribution] = [Categorical(logits=head[row]) for head in self.heads]
        if self.log_std is not None:
            parts.append(Independent(Normal(self.mean[row], self.log_std.detach().exp()), 1))
        return parts[0] if len(parts) == 1 else tuple(parts)
