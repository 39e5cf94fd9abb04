"""Arrays that do not exist yet. Arithmetic on them writes instructions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from briskrl.backends.tape.writer import Writer

Shape = tuple[int, ...]


class Changes(IntEnum):
    """How often a buffer's contents change, and so how often they are computed."""

    NEVER = 0
    WITH_WEIGHTS = 1
    EACH_STEP = 2


@dataclass(eq=False)
class Buffer:
    """A stretch of memory: in the tape's arena, unless it has `memory` of its own.

    Attributes:
        port: the name under which a copy of the tape may be given other memory.
        branch: the group of threads that writes it.
    """

    writer: "Writer"
    size: int
    changes: Changes = Changes.NEVER
    memory: np.ndarray | None = None
    dtype: str = "float32"
    itemsize: int = 4
    port: str | None = None
    branch: int | None = None
    version: int = 0

    def view(self, shape: Shape, order: Sequence[int] | None = None) -> "View":
        return View(self, 0, shape, dense_strides(shape, order))


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """`order` lists the axes from the outermost in memory."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def broadcast(shapes: Sequence[Shape]) -> Shape:
    distinct = {shape for shape in shapes if shape}
    return np.broadcast_shapes(*distinct) if len(distinct) > 1 else max(shapes)


class View(NamedTuple):
    """A buffer as a tensor. The offset and the strides count entries."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    @property
    def writer(self) -> "Writer":
        return self.buffer.writer

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory."""
        return sorted(range(self.ndim), key=lambda axis: -(self.strides[axis] or math.inf))

    def lies_as(self, strides: Shape) -> bool:
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, strides, strict=True)
        )

    def strided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        return View(self.buffer, self.offset + shift, tuple(shape), tuple(strides))

    def expand(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.strided(shape, [0] * (len(shape) - self.ndim) + own)

    def permute(self, axes: Sequence[int]) -> "View":
        return self.strided([self.shape[n] for n in axes], [self.strides[n] for n in axes])

    def swap(self, first: int = -2, second: int = -1) -> "View":
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.permute(axes)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.strided(shape, strides, start * self.strides[axis])

    def unsqueeze(self, axis: int) -> "View":
        shape, strides = self.shape, self.strides
        return self.strided(
            (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:])
        )

    def select(self, axis: int, index: int) -> "View":
        others = [n for n in range(self.ndim) if n != axis % self.ndim]
        return self.narrow(axis, index, 1).permute(others)

    def reshaped_in_place(self, shape: Shape) -> "View | None":
        runs: list[list[int]] = []  # stretches that one stride walks through: a size and the stride
        for size, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == size * stride and size > 1:
                runs[-1] = [runs[-1][0] * size, stride]
            elif size > 1:
                runs.append([size, stride])
        strides = []
        for size in shape:
            if size > 1 and runs[0][0] % size:
                return None
            if size > 1:
                runs[0][0] //= size
            strides.append(runs[0][0] * runs[0][1] if size > 1 else 0)
            if runs and runs[0][0] == 1:
                del runs[0]
        return self.strided(shape, strides)

    def reshape(self, *shape: int) -> "View":
        return self.reshaped_in_place(shape) or self.dense().strided(shape, dense_strides(shape))

    def dense(self, order: Sequence[int] | None = None) -> "View":
        return self.writer.laid_out(self, dense_strides(self.shape, order))

    def apply(self, kernel: str, *others: "Operand") -> "View":
        return self.writer.elementwise(kernel, self, *others)

    def where(self, chosen: "Operand", otherwise: "Operand") -> "View":
        return self.apply("where", chosen, otherwise)

    def sum(self, axes: Sequence[int], times: "View | None" = None) -> "View":
        """Like every reduction here, it keeps the axes, with size 1."""
        return self.writer.reduce("sum", self, axes, times)

    def mean(self, axes: Sequence[int], times: "View | None" = None) -> "View":
        return self.sum(axes, times) / math.prod(self.shape[axis] for axis in axes)

    def max(self, axes: Sequence[int]) -> "View":
        return self.writer.reduce("max", self, axes)

    def __add__(self, other: "Operand") -> "View":  # type: ignore[override]
        return self.apply("add", other)

    def __sub__(self, other: "Operand") -> "View":
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> "View":
        return self.writer.elementwise("sub", other, self)

    def __mul__(self, other: "Operand") -> "View":  # type: ignore[override]
        return self if other == 1 else self.apply("mul", other)

    def __truediv__(self, other: "Operand") -> "View":
        return self if other == 1 else self.apply("div", other)

    def __rtruediv__(self, other: float) -> "View":
        return self.writer.elementwise("div", other, self)

    def __neg__(self) -> "View":
        return self * -1

    def __lt__(self, other: "Operand") -> "View":  # type: ignore[override]
        return self.apply("less", other)

    def __le__(self, other: "Operand") -> "View":  # type: ignore[override]
        return self.apply("at_most", other)

    def __gt__(self, other: "Operand") -> "View":  # type: ignore[override]
        return self.writer.elementwise("less", other, self)

    def __ge__(self, other: "Operand") -> "View":  # type: ignore[override]
        return self.writer.elementwise("at_most", other, self)

    def __radd__(self, other: float) -> "View":
        return self + other

    def __rmul__(self, other: float) -> "View":  # type: ignore[override]
        return self * other


Operand = View | float
