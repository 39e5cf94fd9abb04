"""All parameters' gradients in one tensor, so that zeroing, clipping and averaging are one step."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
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


def memory_order(tensor: Tensor) -> list[int]:
    """Return the axes, from the outermost in memory."""
    return sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])


class Statistic:
    """A number that is still in its tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def as_tensors(statistics: Mapping[str, Tensor | float], loss: Tensor) -> dict[str, Tensor]:
    """Return a loss's statistics, of which some may be plain numbers."""
    return {name: _one_number(each, loss) for name, each in statistics.items()}


def _one_number(statistic: Tensor | Statistic | float, loss: Tensor) -> Tensor:
    if isinstance(statistic, Statistic):
        return statistic.tensor
    if not isinstance(statistic, Tensor):
        return loss.new_zeros(()) + statistic
    return statistic.detach().float().mean() if statistic.ndim else statistic.detach()


def leaves_of(loss: Tensor) -> Iterator[Tensor]:
    """Yield the tensors to which `loss.backward()` gives a gradient."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


class FlatGradient:
    """One tensor, and a view of it for each parameter's gradient.

    Each view has its parameter's memory layout, and starts at a multiple of `alignment`.

    Attributes:
        orders: each view's `memory_order`.
        others: the module's and the optimiser's parameters that belong to another step.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None,
        owns: Owns | None,
        alignment: int = 1,
    ) -> None:
        self._source, self._alignment = (module, optimizer, owns), alignment
        self.parameters = parameters = parameters_of(module, optimizer, owns)
        self._all = parameters_of(module, optimizer)
        self._shapes = [each.shape for each in self._all]
        self.others = set(self._all).difference(parameters)
        sizes = [-(-each.numel() // alignment) * alignment for each in parameters]
        self.tensor = torch.zeros(sum(sizes), device=parameters[0].device)
        self.views = []
        for parameter, part in zip(parameters, self.tensor.split(sizes), strict=True):
            strides = torch.empty_like(parameter, device="meta").stride()
            self.views.append(part.as_strided(parameter.shape, strides))
        self.orders = list(map(memory_order, self.views))

    def renewed(self) -> "FlatGradient":
        """Return this one, or another if parameters have come, gone or changed their shapes."""
        now = parameters_of(*self._source[:2])
        if [each.shape for each in now] == self._shapes and all(map(operator.is_, now, self._all)):
            return self
        return FlatGradient(*self._source, self._alignment)

    @property
    def is_attached(self) -> bool:
        pairs = zip(self.parameters, self.views, strict=True)
        return all(each.grad is (view if each.requires_grad else None) for each, view in pairs)

    def attach(self) -> None:
        """Before a backward pass, make the views the gradients of all that is not frozen."""
        for parameter, view in zip(self.parameters, self.views, strict=True):
            wanted = view if parameter.requires_grad else None
            if parameter.grad is not wanted:
                view.zero_()
                parameter.grad = wanted

    def fill(self, loss: Tensor) -> None:
        """Take a loss's gradient. It reaches every tensor that wants one, except `others`."""
        self.tensor.zero_()
        if not self.others:
            loss.backward()
        elif learning := [each for each in leaves_of(loss) if each not in self.others]:
            loss.backward(inputs=learning)

    def adopt(self) -> None:
        """After a backward pass, take in any gradient that the user has replaced or removed."""
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if (own := parameter.grad) is None:
                view.zero_()
            elif own is not view:
                parameter.grad = view.copy_(own.detach())

    def clip_and_step(
        self, optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float
    ) -> Tensor:
        """Step `parameters` and no `others`. Return the norm, or NaN if the loss is not finite."""
        norm = torch.linalg.vector_norm(self.tensor)
        if norm.is_cpu:
            if not math.isfinite(size := norm.item() + 0 * loss.item()):
                return norm.fill_(size)
            if size + 1e-6 > max_norm:
                self.tensor.mul_(max_norm / (size + 1e-6))
        else:  # reading the norm would wait for the device, so a non-finite gradient becomes 0
            norm = norm + 0 * loss
            self.tensor.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
            self.tensor.masked_fill_(~norm.isfinite(), 0)
        own = set(self.parameters)
        held = (each for group in optimizer.param_groups for each in group["params"])
        others = {each: each.grad for each in held if each not in own}
        for each in others:
            each.grad = None
        optimizer.step()
        for each, gradient in others.items():
            each.grad = gradient
        return norm
