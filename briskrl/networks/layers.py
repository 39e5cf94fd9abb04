"""Multilayer perceptrons and their initialisation."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}
Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def orthogonal(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def widths(size: int | Sequence[int], num_layers: int) -> list[int]:
    return [size] * num_layers if isinstance(size, int) else list(size)


def initialize_as_pytorch(*networks: nn.Module | None) -> None:
    """Give their layers PyTorch's own starting weights."""
    for network in filter(None, networks):
        for layer in network.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.RNNCellBase):
                layer.reset_parameters()


def hidden_layers(
    inputs: int, widths: Sequence[int], activation: str, layer_norm: bool = False
) -> nn.Sequential:
    layers = nn.Sequential()
    for before, after in pairwise([inputs, *widths]):
        layers.append(orthogonal(nn.Linear(before, after)))
        if layer_norm:
            layers.append(nn.LayerNorm(after))
        layers.append(ACTIVATIONS[activation]())
    return layers


def mlp(
    inputs: int,
    widths: Sequence[int],
    outputs: int,
    activation: str,
    gain: float,
    layer_norm: bool = False,
) -> nn.Sequential:
    """Build hidden layers of these widths and a linear head, whose weights start at `gain`."""
    layers = hidden_layers(inputs, widths, activation, layer_norm)
    return layers.append(orthogonal(nn.Linear([inputs, *widths][-1], outputs), gain))


def one_hot(index: Tensor, size: int) -> Tensor:
    """Return rows of this size, with a 1 at each position that the last axis of `index` lists."""
    return torch.zeros(*index.shape[:-1], size, device=index.device).scatter_(-1, index.long(), 1.0)
