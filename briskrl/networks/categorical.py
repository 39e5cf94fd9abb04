"""Values as distributions over fixed returns (Bellemare et al. 2017, arXiv:1707.06887)."""

import torch
from torch import Tensor


def expected(logits: Tensor, support: Tensor) -> Tensor:
    """Return the mean of each distribution. The last axis is that of the atoms."""
    return (logits.softmax(dim=-1) * support).sum(dim=-1)


def project(probabilities: Tensor, returns: Tensor, support: Tensor) -> Tensor:
    """Share each return's probability between its two neighbours (Bellemare et al., algorithm 1).

    Args:
        probabilities, returns: (batch, atoms).
    """
    last = len(support) - 1
    places = ((returns - support[0]) * (last / (support[-1] - support[0]))).clamp(0, last)
    below = places.nan_to_num().floor().clamp(max=last - 1)  # a NaN must reach the loss
    above = probabilities * (places - below)
    targets = torch.zeros_like(probabilities).scatter_add(1, below.long(), probabilities - above)
    return targets.scatter_add(1, below.long() + 1, above)


def share_outside(probabilities: Tensor, returns: Tensor, support: Tensor) -> Tensor:
    """Return how much of each distribution `project` moves to the support's ends."""
    is_outside = (returns < support[0]) | (returns > support[-1])
    return (probabilities * is_outside).sum(dim=1)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return -(targets * logits.log_softmax(dim=1)).sum(dim=1)
