"""Clip the gradient and step a torch optimiser, on its own state, as a tape."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizers

from briskrl.backends.gradients import memory_order
from briskrl.backends.tape.assemble import assemble
from briskrl.backends.tape.helpers import Helpers
from briskrl.backends.tape.program import Changes, Player
from briskrl.backends.tape.writer import View, Writer

Group = dict[str, Any]


def _adam(group: Group) -> tuple[float, ...]:
    rate, decay = float(group["lr"]), float(group["weight_decay"])
    betas = [float(each) for each in group["betas"]]
    penalty, kept = (0, 1 - rate * decay) if group["decoupled_weight_decay"] else (decay, 1)
    logs = (math.log(beta) if beta else -math.inf for beta in betas)
    return rate, penalty, group["eps"], kept, 1 - betas[0], 1 - betas[1], *logs


def _rmsprop(group: Group) -> tuple[float, ...]:
    return float(group["lr"]), float(group["weight_decay"]), group["eps"], 1 - group["alpha"]


def _sgd(group: Group) -> tuple[float, ...]:
    return float(group["lr"]), float(group["weight_decay"]), group["momentum"], group["nesterov"]


class _Kind(NamedTuple):
    """How native/optimizers.py does one of torch's."""

    kernel: str
    settings: Callable[[Group], tuple[float, ...]]
    moments: tuple[str, ...]
    unsupported: tuple[str, ...]  # options


_ADAM = _Kind("adam", _adam, ("exp_avg", "exp_avg_sq"), ("amsgrad", "maximize"))
_KINDS: dict[type, _Kind] = {
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
    torch.optim.RMSprop: _Kind(
        "rmsprop", _rmsprop, ("square_avg",), ("centered", "momentum", "maximize")
    ),
    torch.optim.SGD: _Kind("sgd", _sgd, ("momentum_buffer",), ("dampening", "maximize")),
}


def has_kernel(optimizer: torch.optim.Optimizer) -> bool:
    kind = _KINDS.get(type(optimizer))
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    shared = (
        torch_optimizers._global_optimizer_pre_hooks,
        torch_optimizers._global_optimizer_post_hooks,
    )
    if kind is None or any(hooks) or any(shared):
        return False
    step: object = optimizer.step  # torch wraps it, and so does a scheduler
    while step:
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
            return False
        step = getattr(step, "__wrapped__", None)
    return not any(group.get(name) for group in optimizer.param_groups for name in kind.unsupported)


def flat_view(tensor: Tensor) -> np.ndarray:
    return tensor.detach().permute(memory_order(tensor)).view(-1).numpy()


class OptimizerTape:
    """Holds for as long as `signature` stays the same, and can follow while `layout` does.

    Args:
        gradients: of the parameters that are not frozen. They are clipped together.
        loss: one number. If it or the gradient is not finite, nothing changes.
        branches: the group of threads that has each gradient in its cache.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        gradients: Mapping[Tensor, Tensor],
        loss: np.ndarray,
        max_grad_norm: float,
        branches: Mapping[Tensor, int | None],
        helpers: Helpers,
    ) -> None:
        self._optimizer, self._kind = optimizer, _KINDS[type(optimizer)]
        self._settings = np.zeros((len(optimizer.param_groups), 8), np.float32)
        self._groups: Sequence[Group] = []
        self._norm = np.zeros((), np.float32)
        self._helpers, self._gradients = helpers, gradients
        writer = Writer()

        def outside(array: np.ndarray, parameter: Tensor | None = None) -> View:
            view = writer.array(array, Changes.EACH_STEP)
            view.buffer.branch = None if parameter is None else branches.get(parameter)
            return view.reshape(view.size)

        slopes = {p: outside(flat_view(each), p) for p, each in gradients.items() if each.numel()}
        squares = [slope.sum([0], slope) for slope in slopes.values()]
        norm = functools.reduce(View.__add__, squares, outside(loss) * 0).apply("sqrt")
        writer.assign(outside(self._norm), norm)
        # The last term makes it NaN if the norm is infinite.
        clipping = (max_grad_norm / (norm + 1e-6)).apply("minimum", 1) + 0 * norm
        is_taken = clipping.apply("equal", clipping)
        for group, settings in zip(optimizer.param_groups, self._settings, strict=True):
            for parameter in (each for each in group["params"] if each in slopes):
                count, *moments = (
                    outside(flat_view(each), parameter) for each in self._state(parameter, group)
                )
                writer.accumulate(count, is_taken)
                arrays = [
                    outside(flat_view(parameter), parameter),
                    slopes[parameter],
                    *moments,
                ]
                once = [
                    each.strided(arrays[0].shape, (0,))
                    for each in (count, clipping, outside(settings))
                ]
                loops = [(parameter.numel(), [1] * len(arrays) + [0] * len(once))]
                writer.emit(self._kind.kernel, arrays + once, loops, written=len(arrays))
        self._player = Player(assemble(writer, helpers.threads), helpers)
        self._addresses = list(map(Tensor.data_ptr, self._tensors()))

    def _tensors(self) -> list[Tensor]:
        """Return the parameters that it steps, and their state."""
        states = self._optimizer.state
        return [
            tensor
            for group in self._optimizer.param_groups
            for each in group["params"]
            if each in self._gradients
            for tensor in (each, *map(states.get(each, {}).get, ("step", *self._kind.moments)))
            if tensor is not None
        ]

    def follow_moves(self) -> None:
        """Step the memory that the same `layout` has now."""
        tensors = self._tensors()
        moves = {
            old: flat_view(each)
            for old, each in zip(self._addresses, tensors, strict=True)
            if old != each.data_ptr()
        }
        self._player = Player(self._player.program.moved(moves), self._helpers)
        self._addresses = list(map(Tensor.data_ptr, tensors))

    def expect_changes(self) -> None:
        """An option may be a list or a tensor, and have changed in place."""
        self._groups = []

    def _state(self, parameter: Tensor, group: Group) -> list[Tensor]:
        """Return the count of steps and the moments, made as the optimiser's first step would."""
        is_sgd = self._kind.kernel == "sgd"  # which counts no steps, and may keep nothing
        state = {} if is_sgd and not group["momentum"] else self._optimizer.state[parameter]
        count = torch.zeros(()) if is_sgd else state.setdefault("step", torch.zeros(()))
        for name in self._kind.moments:
            if state.get(name) is None:
                state[name] = torch.zeros_like(parameter)
            elif state[name].stride() != parameter.stride():
                state[name] = torch.empty_like(parameter).copy_(state[name])
        return [count, *(state[name] for name in self._kind.moments)]

    def step(self) -> float:
        """Return the gradient's norm."""
        groups = self._optimizer.param_groups
        if groups != self._groups:
            for row, group in zip(self._settings, groups, strict=True):
                settings = self._kind.settings(group)
                row[: len(settings)] = settings
            has_tensors = any(isinstance(group["lr"], Tensor) for group in groups)
            self._groups = [] if has_tensors else [dict(group) for group in groups]
        self._player.play(0)
        return self._norm.item()


def signature(optimizer: torch.optim.Optimizer) -> list[object]:
    """Return what an `OptimizerTape` has built in: which tensors there are, and where."""
    groups = optimizer.param_groups
    shapes = [(len(group["params"]), not group.get("momentum")) for group in groups]
    if not has_kernel(optimizer):
        return [shapes]
    tensors = [each for group in groups for each in group["params"]]
    absent = [each.grad is None for each in tensors]
    states = [each for own in optimizer.state.values() for each in own.values()]
    tensors += [each for each in states if isinstance(each, Tensor)]
    return [shapes, absent, len(states), *map(Tensor.data_ptr, tensors)]


def layout(optimizer: torch.optim.Optimizer, gradients: Mapping[Tensor, Tensor]) -> object:
    """Return all of that but the addresses; or None, if no kernel can step these tensors."""
    if not has_kernel(optimizer) or not all(
        each.stride() == slope.stride() and each.dtype == torch.float32
        for each, slope in gradients.items()
    ):
        return None
    names, groups = ("step", *_KINDS[type(optimizer)].moments), optimizer.param_groups
    held = [each for group in groups for each in group["params"] if each in gradients]
    states = [optimizer.state.get(each, {}).get(name) for each in held for name in names]
    tensors = [each for each in (*held, *states) if each is not None]
    if not all(isinstance(each, Tensor) and each.dtype == torch.float32 for each in tensors):
        return None
    addresses = [each.data_ptr() for each in tensors if each.numel()]
    if len(set(addresses)) < len(addresses):
        return None
    strides = [None if each is None else each.stride() for each in states]
    return signature(optimizer)[:2], list(map(id, held)), strides
