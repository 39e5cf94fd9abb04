"""Convolutions and pooling. They give the channels last in memory, whatever torch would."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from briskrl.backends.tape.program import Changes
from briskrl.backends.tape.rules.indexing import constant_pad_nd, filled
from briskrl.backends.tape.rules.table import only_if, shaped
from briskrl.backends.tape.writer import Lookup, Shape, View

Sizes = Sequence[int]


class _Windows(NamedTuple):
    """A window's geometry. Each field has a number for each of the picture's axes."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    positions: Shape

    @classmethod
    def of(
        cls, result: View, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)
    ) -> "_Windows":
        axes, given = result.ndim - 2, (size, stride or size, padding, dilation)
        return cls(*(tuple(each) * (axes // len(each)) for each in given), result.shape[2:])  # type: ignore[call-arg]

    def _padded_shape(self, x: View) -> Shape:
        return (
            *x.shape[:2],
            *(n + 2 * pad for n, pad in zip(x.shape[2:], self.padding, strict=True)),
        )

    def over(self, x: View) -> View:
        """Return (batch, channel, the window's position, the position in the window)."""
        between, within = (
            np.multiply(x.strides[2:], each).tolist() for each in (self.stride, self.dilation)
        )
        return x.strided(
            (*x.shape[:2], *self.positions, *self.size), (*x.strides[:2], *between, *within)
        )

    def padded(self, x: View, value: float = 0) -> View:
        if not any(self.padding):
            return x
        like = x.strided(self._padded_shape(x), x.strides)
        return constant_pad_nd(
            like, x, [pad for each in self.padding[::-1] for pad in (each, each)], value
        )

    def taps(self, x: View) -> Iterator[View]:
        """Yield what one position in the window sees, for each in turn."""
        windows = self.over(x)
        for position in itertools.product(*map(range, self.size)):
            yield windows.strided(
                windows.shape[: x.ndim],
                windows.strides[: x.ndim],
                int(np.dot(position, windows.strides[x.ndim :])),
            )

    def add_up(self, like: View, by_tap: Iterator[View]) -> View:
        """Return the slope of an input, from that of each of its taps."""
        total = filled(
            like.strided(self._padded_shape(like), like.strides), 0, _channels_last(like)
        )
        for tap, slope in zip(self.taps(total), by_tap, strict=False):
            like.writer.accumulate(tap, slope)
        for axis, pad in enumerate(self.padding, 2):
            total = total.narrow(axis, pad, like.shape[axis])
        return total


def _channels_last(x: View) -> list[int]:
    return [0, *range(2, x.ndim), 1]


def _as_images(rows: View, like: View) -> View:
    sizes = like.shape[0], *like.shape[2:], rows.shape[-1]
    return rows.reshape(*sizes).permute([0, like.ndim - 1, *range(1, like.ndim - 1)])


def _patches(x: View, windows: _Windows) -> tuple[View, list[int]]:
    """Return (1, batch, the window's position, its contents), and the weight's axes for those."""
    x = windows.padded(x)
    contents = [*range(2, x.ndim), 1] if x.strides[1] == 1 else [*range(1, x.ndim)]
    axes = [0, *range(2, x.ndim), *(1 if axis == 1 else axis + x.ndim - 2 for axis in contents)]
    return windows.over(x).permute(axes).unsqueeze(0), contents


@shaped
def convolution(
    like: View,
    x: View,
    weight: View,
    bias: View | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    is_transposed: bool,
    _: Sizes,
    groups: int,
) -> View:
    only_if(groups == 1 and not is_transposed)
    patches, contents = _patches(x, _Windows.of(like, weight.shape[2:], stride, padding, dilation))
    matrix = weight.permute([*contents, 0]).reshape(1, math.prod(weight.shape[1:]), weight.shape[0])
    return _as_images(x.writer.product(patches, x.ndim - 1, matrix, bias or 0), like)


@shaped
def convolution_backward(
    _: View,
    slope: View,
    x: View,
    weight: View,
    __: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    is_transposed: bool,
    ___: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[View | None, ...]:
    only_if(groups == 1 and not is_transposed)
    writer, outputs, axes = x.writer, weight.shape[0], x.ndim - 1
    windows = _Windows.of(slope, weight.shape[2:], stride, padding, dilation)
    rows = slope.permute(_channels_last(slope)).reshape(1, slope.size // outputs, outputs)
    patches, contents = _patches(x, windows)
    turned = patches.permute([0, *range(1 + axes, 1 + 2 * axes), *range(1, 1 + axes)])
    by_weight = writer.product(turned, axes, rows).reshape(
        *(weight.shape[n] for n in [*contents, 0])
    )
    by_input = None
    if wanted[0]:
        matrices = weight.reshape(outputs, weight.shape[1], math.prod(windows.size)).dense(
            [2, 0, 1]
        )
        products = (
            writer.product(rows, 1, matrices.select(2, tap).unsqueeze(0))
            for tap in range(matrices.shape[2])
        )
        by_input = windows.add_up(x, (_as_images(each, slope) for each in products))
    return by_input, by_weight.permute(np.argsort([*contents, 0]).tolist()), rows.sum([0, 1])


@shaped
def max_pool2d_with_indices(
    like: View,
    x: View,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[View, View]:
    only_if(x.ndim == 4 and not ceil_mode and set(dilation) == {1})
    windows = _Windows.of(like, size, stride, padding)
    numbers = np.arange(math.prod(x.shape[2:]), dtype=np.float32).reshape(1, 1, *x.shape[2:])
    numbers = np.pad(numbers, [(pad, pad) for pad in (0, 0, *windows.padding)], "edge")
    values = windows.taps(windows.padded(x, -math.inf))
    (most, position), *others = zip(
        values, windows.taps(x.writer.array(numbers, Changes.NEVER)), strict=True
    )
    for value, number in others:
        position, most = (
            value.apply("if_beats", most, number, position),
            value.apply("maximum", most),
        )
    return most, position


@shaped
def max_pool2d_with_indices_backward(like: View, slope: View, x: View, *given: View) -> View:
    only_if(x.ndim == 4)
    total = filled(like, 0, _channels_last(like))
    base = total.strided(slope.shape, (*total.strides[:2], 0, 0))
    base, indices, slope = (each.permute(_channels_last(like)) for each in (base, given[-1], slope))
    like.writer.put(
        base, Lookup(indices, math.prod(x.shape[2:]), total.strides[3]), slope, adds=True
    )
    return total


def _averaged(
    result: View,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> tuple[_Windows, int]:
    only_if(result.ndim == 4 and not ceil_mode and (counts_padding or not any(padding)))
    windows = _Windows.of(result, size, stride, padding)
    return windows, divisor or math.prod(windows.size)


@shaped
def avg_pool2d(like: View, x: View, *geometry: Sizes) -> View:
    windows, divisor = _averaged(like, *geometry)  # type: ignore[arg-type]
    first, *others = windows.taps(windows.padded(x))
    return sum(others, first) / divisor


@shaped
def avg_pool2d_backward(_: View, slope: View, x: View, *geometry: Sizes) -> View:
    windows, divisor = _averaged(slope, *geometry)  # type: ignore[arg-type]
    return windows.add_up(x, itertools.repeat(slope / divisor))
