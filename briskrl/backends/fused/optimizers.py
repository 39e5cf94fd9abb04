"""Gradient clipping and optimiser steps on flat arrays, as `torch.optim` documents them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy import float32

from briskrl.backends.fused.activations import ZERO
from briskrl.backends.fused.flat import FlatParameters
from briskrl.backends.fused.jit import kernel, reduction

# A dead unit's moments decay towards 0 through the subnormal numbers, on which a CPU is a hundred
# times slower. Below this they change no weight, so they are set to 0.
_NEGLIGIBLE = float32(1e-30)


@reduction
def norm(gradient: np.ndarray) -> float:
    total = 0.0
    for start in range(0, len(gradient), 1024):  # in blocks, so that rounding does not add up
        block, subtotal = gradient[start : start + 1024], ZERO
        for i in range(len(block)):
            subtotal += block[i] * block[i]
        total += float(subtotal)
    return math.sqrt(total)


@kernel
def adam(
    weights: np.ndarray,
    gradient: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    clipping: float,
    step: float,
    rate: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    penalty: float,
    shrinkage: float,
) -> None:
    """Kingma and Ba (2015). `penalty` is Adam's weight decay, and `shrinkage` AdamW's."""
    scale, decay, keep = float32(clipping), float32(penalty), float32(1 - rate * shrinkage)
    new1, old2, new2, floor = (
        float32(1 - beta1),
        float32(beta2),
        float32(1 - beta2),
        float32(epsilon),
    )
    size, unbias = float32(rate / (1 - beta1**step)), float32(1 / math.sqrt(1 - beta2**step))
    for i in range(len(weights)):
        slope = scale * gradient[i] + decay * weights[i]
        mean = means[i] + new1 * (slope - means[i])
        square = old2 * squares[i] + new2 * slope * slope
        means[i] = ZERO if abs(mean) < _NEGLIGIBLE else mean
        squares[i] = ZERO if square < _NEGLIGIBLE else square
        weights[i] = keep * weights[i] - size * mean / (np.sqrt(square) * unbias + floor)


@kernel
def rmsprop(
    weights: np.ndarray,
    gradient: np.ndarray,
    squares: np.ndarray,
    clipping: float,
    rate: float,
    alpha: float,
    epsilon: float,
    penalty: float,
) -> None:
    for i in range(len(weights)):
        slope = float32(clipping) * gradient[i] + float32(penalty) * weights[i]
        square = float32(alpha) * squares[i] + float32(1 - alpha) * slope * slope
        squares[i] = ZERO if square < _NEGLIGIBLE else square
        weights[i] -= float32(rate) * slope / (np.sqrt(square) + float32(epsilon))


_MOMENTS: dict[type, tuple[str, ...]] = {
    torch.optim.Adam: ("exp_avg", "exp_avg_sq"),
    torch.optim.AdamW: ("exp_avg", "exp_avg_sq"),
    torch.optim.RMSprop: ("square_avg",),
}


def optimizer_obstacle(
    optimizer: torch.optim.Optimizer, parameters: Iterable[torch.Tensor]
) -> str | None:
    """Say why no kernel equals this optimiser, or return None."""
    if type(optimizer) not in _MOMENTS:
        return f"the optimiser is {type(optimizer).__name__}"
    groups = optimizer.param_groups
    if {id(each) for group in groups for each in group["params"]} != set(map(id, parameters)):
        return "the optimiser does not hold just the agent's parameters"
    for option in ("amsgrad", "maximize", "centered", "momentum"):
        if any(group.get(option) for group in groups):
            return f"the optimiser uses {option}"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "the optimiser has a hook"
    return None


class FusedOptimizer:
    """Steps a torch optimiser whose state it has moved into flat arrays."""

    def __init__(self, optimizer: torch.optim.Optimizer, flat: FlatParameters) -> None:
        self._optimizer, self._flat = optimizer, flat
        self._moments = {name: flat.zeros() for name in _MOMENTS[type(optimizer)]}
        self._steps = np.zeros(len(flat.parameters), np.float32)
        steps = torch.from_numpy(self._steps)
        moments = {name: flat.views(array) for name, array in self._moments.items()}
        self._views = [
            {"step": steps[number], **{name: views[number] for name, views in moments.items()}}
            for number in range(len(flat.parameters))
        ]
        self._spans = [
            (
                number,
                [array[span] for array in (flat.weights, flat.gradient, *self._moments.values())],
            )
            for number, group in enumerate(optimizer.param_groups)
            for span in flat.spans(group["params"])
        ]
        self.adopt()

    def adopt(self) -> None:
        """Take in any state that has been replaced, as `load_state_dict` does."""
        for parameter, views in zip(self._flat.parameters, self._views, strict=True):
            state = self._optimizer.state[parameter]
            for name, view in views.items():
                if state.get(name) is not view:
                    state[name] = view.copy_(state[name]) if name in state else view.zero_()

    def step(self, clipping: float) -> None:
        self._steps += 1
        for number, arrays in self._spans:
            self._run(self._optimizer.param_groups[number], arrays, clipping)

    def warm_up(self) -> None:
        """Load the kernels, changing nothing."""
        norm(self._flat.gradient)
        self._run(self._optimizer.param_groups[0], [each[:0] for each in self._spans[0][1]], 1.0)

    def _run(self, group: dict[str, Any], arrays: Any, clipping: float) -> None:
        rate, epsilon, decay = float(group["lr"]), float(group["eps"]), float(group["weight_decay"])
        if "betas" in group:
            decays = (0.0, decay) if group["decoupled_weight_decay"] else (decay, 0.0)
            betas = float(group["betas"][0]), float(group["betas"][1])
            arguments: Any = *arrays, clipping, self._steps.item(0), rate, *betas, epsilon, *decays
            adam(*arguments)
        else:
            arguments = *arrays, clipping, rate, float(group["alpha"]), epsilon, decay
            rmsprop(*arguments)
