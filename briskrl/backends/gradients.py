"""All parameters' gradients in one tensor, so that zeroing, clipping and averaging are one step."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor


def parameters_of(module: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> list[Tensor]:
    groups = optimizer.param_groups if optimizer else []
    found = itertools.chain(module.parameters(), *(group["params"] for group in groups))
    return list(dict.fromkeys(found))


def memory_order(tensor: Tensor) -> list[int]:
    """Return the axes, from the outermost in memory."""
    return sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])


def as_tensors(statistics: Mapping[str, Tensor | float], loss: Tensor) -> dict[str, Tensor]:
    """Return a loss's statistics, of which some may be plain numbers."""
    return {
        name: _one_number(each) if isinstance(each, Tensor) else loss.new_zeros(()) + each
        for name, each in statistics.items()
    }


def _one_number(statistic: Tensor) -> Tensor:
    return statistic.detach().float().mean() if statistic.ndim else statistic.detach()


class FlatGradient:
    """Each view lies in memory as its parameter does, and starts at a multiple of `alignment`."""

    def __init__(self, parameters: list[Tensor], alignment: int = 1) -> None:
        self.parameters = parameters
        sizes = [-(-each.numel() // alignment) * alignment for each in parameters]
        self.tensor = torch.zeros(sum(sizes), device=parameters[0].device)
        self.views = []
        for parameter, part in zip(parameters, self.tensor.split(sizes), strict=True):
            strides = torch.empty_like(parameter, device="meta").stride()
            self.views.append(part.as_strided(parameter.shape, strides))

    def is_for(self, parameters: list[Tensor]) -> bool:
        return list(map(id, parameters)) == list(map(id, self.parameters))

    def attach(self) -> None:
        """Before a backward pass, make the views the gradients of all that is not frozen."""
        for parameter, view in zip(self.parameters, self.views, strict=True):
            wanted = view if parameter.requires_grad else None
            if parameter.grad is not wanted:
                view.zero_()
                parameter.grad = wanted

    def adopt(self) -> None:
        """After it, take in any gradient that the user has replaced or removed."""
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if (own := parameter.grad) is None:
                view.zero_()
            elif own is not view:
                parameter.grad = view.copy_(own.detach())
