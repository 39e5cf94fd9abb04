"""All parameters' gradients in one tensor, so that zeroing, clipping and averaging are one step."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

# From a module, a batch and the settings to the loss and its statistics. Each learner has its own
# types for those three.
AnyLoss = Callable[[Any, Any, Any], tuple[Tensor, dict[str, Tensor]]]
# From a parameter's name, whether a step changes it. One that is not in the module has the name "".
Owns = Callable[[str], bool]


def parameters_of(
    module: torch.nn.Module, optimizer: torch.optim.Optimizer | None, owns: Owns | None = None
) -> list[Tensor]:
    groups = optimizer.param_groups if optimizer else []
    found = itertools.chain(module.parameters(), *(group["params"] for group in groups))
    if owns is None:
        return list(dict.fromkeys(found))
    names: dict[Tensor, str] = {each: name for name, each in module.named_parameters()}
    return [each for each in dict.fromkeys(found) if owns(names.get(each, ""))]


def step_only(optimizer: torch.optim.Optimizer, parameters: list[Tensor]) -> None:
    """Step these parameters, though others that the optimiser holds have gradients too."""
    own = set(parameters)
    held = (each for group in optimizer.param_groups for each in group["params"])
    others = {each: each.grad for each in held if each not in own}
    for each in others:
        each.grad = None
    optimizer.step()
    for each, gradient in others.items():
        each.grad = gradient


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
    """One tensor, and a view of it for each parameter's gradient.

    Each view has its parameter's memory layout, and starts at a multiple of `alignment`.
    """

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

    def fill(self, loss: Tensor, is_partial: bool) -> None:
        """Take a loss's gradient. If `is_partial`, no other parameter's is computed."""
        self.tensor.zero_()
        learning = [each for each in self.parameters if each.requires_grad]
        if not is_partial:
            loss.backward()
        elif learning:
            loss.backward(inputs=learning)

    def adopt(self) -> None:
        """After a backward pass, take in any gradient that the user has replaced or removed."""
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if (own := parameter.grad) is None:
                view.zero_()
            elif own is not view:
                parameter.grad = view.copy_(own.detach())
