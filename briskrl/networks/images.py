"""Convolutional encoders. Each takes images as they are stored, in either channel order."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from briskrl.errors import UserError
from briskrl.networks.layers import orthogonal

_SMALLEST_FOR_NATURE = 36  # its three convolutions leave nothing of a smaller side


def channels_first(images: Tensor) -> Tensor:
    """View a batch of images, or of stacks of frames, as (batch, channels, height, width)."""
    if images.ndim == 3:
        return images.unsqueeze(1)
    first, middle, last = images.shape[-3:]
    # Two neighbouring axes of equal size are the height and width. If there are none, the smaller
    # of the first and last axes holds the channels.
    is_last = first == middle or (middle != last and last < first)
    if is_last:
        images = images.movedim(-1, -3)
    return images.flatten(1, -3)


def _convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, padding: int = 0
) -> nn.Conv2d:
    return orthogonal(nn.Conv2d(inputs, outputs, size, stride, padding))


def _nature(channels: int, side: int) -> tuple[list[nn.Module], int]:
    """Mnih et al. (2015), "Human-level control through deep reinforcement learning"."""
    if side < _SMALLEST_FOR_NATURE:
        raise UserError(
            f"encoder=nature needs images of {_SMALLEST_FOR_NATURE} pixels a side or more, not"
            f" {side}. Use encoder=grid or encoder=impala."
        )
    layers: list[nn.Module] = []
    for shape in ((channels, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
        layers += [_convolution(*shape), nn.ReLU(inplace=True)]
    return layers, 512


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, inputs: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(inputs.relu()).relu())
        return inputs + change


def _impala(channels: int, side: int) -> tuple[list[nn.Module], int]:
    """The deep network of Espeholt et al. (2018), "IMPALA"."""
    layers: list[nn.Module] = []
    for before, after in ((channels, 16), (16, 32), (32, 32)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)]
        layers += [_Residual(after), _Residual(after)]
    return [*layers, nn.ReLU()], 256


def _grid(channels: int, side: int) -> tuple[list[nn.Module], int]:
    """For boards and grid worlds, where each cell counts: strides only while the grid is large."""
    layers: list[nn.Module] = []
    for before, after in ((channels, 16), (16, 32)):
        stride = 2 if side > 12 else 1
        layers += [_convolution(before, after, 3, stride, padding=1), nn.ReLU(inplace=True)]
        side //= stride
    return layers, 128


IMAGE_ENCODERS: dict[str, Callable[[int, int], tuple[list[nn.Module], int]]] = {
    "nature": _nature,
    "impala": _impala,
    "grid": _grid,
}


class FlatImage(nn.Module):
    """The pixels as they are, for an MLP that a hook builds on observations stored as images."""

    def __init__(self, shape: tuple[int, ...], brightest: float | None) -> None:
        super().__init__()
        self.size, self.brightest = math.prod(shape), brightest or 1

    def forward(self, images: Tensor) -> Tensor:
        return images.flatten(1).float() / self.brightest


class ImageEncoder(nn.Module):
    """Convolutions, then one dense layer of `size` features.

    Args:
        brightest: the largest value of a uint8 image; None for floats, which stay as they are.
    """

    def __init__(self, kind: str, shape: tuple[int, ...], brightest: float | None) -> None:
        super().__init__()
        example = channels_first(torch.zeros(1, *shape))
        _, channels, height, width = example.shape
        if kind not in IMAGE_ENCODERS:
            kind = "nature" if min(height, width) >= _SMALLEST_FOR_NATURE else "grid"
        layers, self.size = IMAGE_ENCODERS[kind](channels, min(height, width))
        self.kind, self.brightest = kind, brightest
        self.convolutions = nn.Sequential(*layers)
        self.dense = orthogonal(nn.Linear(self.convolutions(example).numel(), self.size))

    def forward(self, images: Tensor) -> Tensor:
        # Convolutions are fastest with the channels last in memory, and bytes are cheapest to move.
        pixels = channels_first(images).contiguous(memory_format=torch.channels_last).float()
        if self.brightest and self.kind == "grid":
            # A grid may hold pixels or small codes (MiniGrid's stay under 11). This suits both.
            pixels = pixels.log1p_()
        elif self.brightest:
            pixels = pixels.div_(self.brightest)
        features: Tensor = self.dense(self.convolutions(pixels).movedim(1, -1).flatten(1))
        return features.relu()
