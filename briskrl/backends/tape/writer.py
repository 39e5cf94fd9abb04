"""Views are arrays that do not exist yet. Arithmetic on them has a `Writer` write instructions.

The writer chooses the layouts, the loops and the kernels.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from briskrl.backends.tape.native.codegen import LANES
from briskrl.backends.tape.program import Changes, Play

LARGEST_INTEGER = 2**24 - 1  # up to here a float32 is exact, and its successor too
_CACHED_FLOATS = 2**18
# Rough nanoseconds for one vector. They steer layouts and threads, and are never measured in a run.
_NANOSECONDS = {"product": 0.3, "transpose": 2.0, "put_float32": 2.0, "adam": 6.0, "rmsprop": 6.0}
_NANOSECONDS |= dict.fromkeys(("tanh", "exp", "log", "log1p", "sigmoid", "silu", "erf"), 4.0)

Shape = tuple[int, ...]
Bind = Callable[[list[np.ndarray]], Play]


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

    def swap(self) -> "View":
        """Exchange the last two axes."""
        return self.permute([*range(self.ndim - 2), -1, -2])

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


@dataclass(eq=False)
class Operation:
    """An instruction, whose operands all have its three sizes; or with `bind`, a call to PyTorch.

    Attributes:
        bind: from the operands' memory to a function that returns whether it has failed.
        is_kept: whether it is played even if nothing reads what it writes.
        is_final: whether it changes outside state, and so must wait until the rest has succeeded.
    """

    kernel: str
    sizes: Shape
    operands: Sequence[View]
    options: Shape = ()
    writes: Sequence[Buffer] = ()
    nanoseconds: float = 0.0
    is_kept: bool = False
    is_elementwise: bool = False
    is_final: bool = False
    bind: Bind | None = None
    branch: int = 0
    needs: set["Operation"] = field(default_factory=set)


class Lookup(NamedTuple):
    """Where indices lead: `size` entries, `stride` apart. If they wrap, -1 is the last."""

    indices: View
    size: int
    stride: int
    wraps: bool = False

    @property
    def least_index(self) -> int:
        return -self.size if self.wraps else 0


def _vectors(count: int) -> int:
    return -(-count // LANES)


def _merged_axes(views: Sequence[View], order: Sequence[int]) -> list[tuple[int, list[int]]]:
    """Return the fewest loops that walk all views together: a size, and each view's stride."""
    loops: list[tuple[int, list[int]]] = []
    for axis in order:
        size, strides = views[0].shape[axis], [view.strides[axis] for view in views]
        if size == 1:
            continue
        if loops and loops[-1][1] == [size * stride for stride in strides]:
            size *= loops.pop()[0]
        loops.append((size, strides))
    return loops


class Writer:
    """Collects a tape's operations. What it has already computed, it does not compute again."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.step = Buffer(self, 1, Changes.EACH_STEP).view(())  # the number given to `play`
        self.one_hots: dict[tuple[View, int], View] = {}  # their indices, by matrix and version
        self._known: dict[Hashable, View] = {}

    # Memory

    def new(self, shape: Shape, order: Sequence[int] | None = None) -> View:
        return Buffer(self, math.prod(shape)).view(shape, order)

    def array(self, memory: np.ndarray, changes: Changes, port: str | None = None) -> View:
        assert memory.flags.c_contiguous
        dtype = "uint8" if memory.dtype == bool else memory.dtype.name
        buffer = Buffer(self, memory.size, changes, memory, dtype, memory.itemsize, port)
        return buffer.view(memory.shape)

    def number(self, value: Operand) -> View:
        if isinstance(value, View):
            return value
        if (key := float(value).hex()) not in self._known:
            with np.errstate(over="ignore"):
                spread = np.full(LANES, float(value), np.float32)
            self._known[key] = self.array(spread, Changes.NEVER).select(0, 0)
        return self._known[key]

    def positions(self, shape: Shape, axes: Sequence[int]) -> View:
        """Return each entry's number among those that differ from it only along these axes."""
        sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        numbers = np.arange(math.prod(sizes), dtype=np.float32).reshape(sizes)
        return self.array(numbers, Changes.NEVER)

    # Instructions

    def add(self, operation: Operation) -> None:
        changes = max(view.buffer.changes for view in operation.operands)
        for buffer in operation.writes:
            buffer.changes, buffer.version = changes, buffer.version + 1
        self.operations.append(operation)

    def emit(
        self,
        kernel: str,
        views: Sequence[View],
        loops: list[tuple[int, list[int]]],
        options: Shape = (),
        terms: int = 1,
        written: int = 1,
    ) -> list[Operation]:
        """Write one instruction; or several, if there are more than its three loops."""
        loops = [(1, [0] * len(views))] * (3 - len(loops)) + loops
        movable = loops[:-2] if kernel == "transpose" else loops[:-1]  # it needs its last two
        outer = sorted(movable, key=lambda loop: loop[0])[: len(loops) - 3]
        inner = (
            [loop for loop in loops if not any(loop is each for each in outer)] if outer else loops
        )
        sizes = tuple(size for size, _ in inner)
        per_row = 1 + _vectors(sizes[2]) * terms * _NANOSECONDS.get(kernel, 1)
        emitted = []
        for position in itertools.product(*(range(size) for size, _ in outer)):
            operands = []
            for n, view in enumerate(views):
                shift = sum(i * loop[1][n] for i, loop in zip(position, outer, strict=True))
                operands.append(view.strided(sizes, [loop[1][n] for loop in inner], shift))
            writes = [view.buffer for view in views[:written]]
            cost = 10 + sizes[0] * sizes[1] * per_row
            emitted.append(Operation(kernel, sizes, operands, options, writes, cost))
            self.add(emitted[-1])
        return emitted

    def _once(self, key: Hashable, inputs: Sequence[View], compute: Callable[[], View]) -> View:
        key = key, *inputs, *(view.buffer.version for view in inputs)
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def elementwise(self, kernel: str, *operands: Operand) -> View:
        inputs = [self.number(each) for each in operands]

        def compute() -> View:
            shape = broadcast([view.shape for view in inputs])
            views = [view.expand(shape) for view in inputs]
            # An axis along which nothing varies is computed once.
            varied = tuple(
                size if any(view.strides[axis] for view in views) else min(size, 1)
                for axis, size in enumerate(shape)
            )
            views = [view.strided(varied, view.strides) for view in views]
            fullest = max(views, key=_distinct_entries)
            is_full = _distinct_entries(fullest) == fullest.size
            result = self.new(varied, fullest.order if is_full else None)
            self._fill(kernel, result, [self._aligned(view, result) for view in views])
            return result.expand(shape)

        return self._once(kernel, inputs, compute)

    def _aligned(self, view: View, model: View) -> View:
        """Transpose an input that would otherwise be read across its rows."""
        if view.size >= 4 * LANES and _distinct_entries(view) == view.size:
            own, wanted = _unit_axis(view), _unit_axis(model)
            if own is not None and own != wanted:
                return self.laid_out(view, model.strides)
        return view

    def _fill(self, kernel: str, result: View, inputs: Sequence[View]) -> None:
        if not result.size:
            return
        views = [result, *inputs]
        loops = _merged_axes(views, result.order)
        own, *theirs = loops[-1][1] if loops else [0]
        crossing = [loop for loop in loops[:-1] if loop[1][1] == 1]
        if kernel == "copy" and own == 1 and theirs[0] > 1 and crossing:
            others = [loop for loop in loops[:-1] if loop is not crossing[0]]
            self.emit("transpose", views, [*others, crossing[0], loops[-1]])
            return
        is_dense = own == 1 and all(stride in (0, 1) for stride in theirs)
        emitted = self.emit(kernel, views, loops, (int(is_dense),))
        emitted[0].is_elementwise = len(emitted) == 1

    def assign(self, target: View, value: Operand) -> None:
        """`target` must be of a buffer that `new` gave to the caller, or of an outside one."""
        self._fill("copy", target, [self.number(value).expand(target.shape)])

    def accumulate(self, target: View, value: View) -> None:
        self._fill("add", target, [target, self._aligned(value.expand(target.shape), target)])

    def apply_in_place(self, kernel: str, target: View, *others: View) -> None:
        self._fill(kernel, target, [target, *(each.expand(target.shape) for each in others)])

    def copy(self, view: View, strides: Shape) -> View:
        size = 1 + sum((n - 1) * stride for n, stride in zip(view.shape, strides, strict=True))
        result = View(Buffer(self, max(size, 0)), 0, view.shape, strides)
        self.assign(result, view)
        return result

    def laid_out(self, view: View, strides: Shape) -> View:
        if view.lies_as(strides):
            return view.strided(view.shape, strides)
        return self._once(strides, [view], lambda: self.copy(view, strides))

    def deliver(self, target: View, value: View) -> Buffer:
        """Fill an outside array, if possible by computing the value there. Return its buffer."""
        buffer = value.buffer
        is_whole = value.size == buffer.size and not value.offset and value.shape == target.shape
        if is_whole and buffer.memory is None and buffer.version and value.lies_as(target.strides):
            buffer.memory, buffer.changes = target.buffer.memory, Changes.EACH_STEP
            return buffer
        self.assign(target, value)
        return target.buffer

    def require(self, view: View, low: float, high: float) -> None:
        """Have the tape give up unless all entries are in this range."""
        limits = (self.number(each).expand(view.shape) for each in (low, high))
        views = [view, view, *limits]
        if view.size:
            for operation in self.emit(
                "require", views, _merged_axes(views, view.order), written=0
            ):
                operation.is_kept = True

    def reduce(self, name: str, x: View, axes: Sequence[int], times: View | None = None) -> View:
        """Return the sum or the max. The order of a sum's terms depends only on their shape."""
        axes = sorted({axis % x.ndim for axis in axes}) if x.ndim else []
        count = math.prod(x.shape[axis] for axis in axes)
        if count == 1:
            return x * times if times else x
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        shape = tuple(x.shape[axis] for axis in kept)
        is_along = count >= LANES and axes[0] == len(kept)
        inputs = [x, times.expand(x.shape)] if times else [x]

        def terms_last(view: View) -> View:
            moved = view.permute(kept + axes)
            flat = moved.reshaped_in_place((*shape, count))
            if flat and (flat.strides[-1] == 1 or not is_along):
                return flat
            return (
                view.dense(None if is_along else axes + kept)
                .permute(kept + axes)
                .reshape(*shape, count)
            )

        def compute() -> View:
            a, b = (*map(terms_last, inputs), self.number(1).expand((*shape, count)))[:2]
            width = math.prod(shape)
            rows = a.reshaped_in_place((width, count))
            if (
                name == "sum"
                and not (is_along or times)
                and rows
                and rows.strides[0] == 1
                and width >= 2 * LANES
            ):
                return self.product(
                    b.strided((1, 1, count), (0, 0, 0)), 1, rows.swap().unsqueeze(0)
                )
            first_terms = [each.select(-1, 0) for each in (a, b)]
            result = self.new(shape, first_terms[0].order)
            views, steps = [result, *first_terms], (count, 0, 4 * a.strides[-1], 4 * b.strides[-1])
            kernel, terms = (
                (f"{name}_along", count + 5 * LANES) if is_along else (f"{name}_across", count)
            )
            self.emit(kernel, views, _merged_axes(views, result.order), steps, terms)
            return result

        result = self._once((name, *axes), inputs, compute)
        return result.reshape(*(1 if axis in axes else n for axis, n in enumerate(x.shape)))

    def cumsum(self, x: View, axis: int) -> View:
        result = self.new(x.shape, x.order)
        views = [each.select(axis, 0) for each in (result, x, self.number(1).expand(x.shape))]
        steps = x.shape[axis], 4 * result.strides[axis], 4 * x.strides[axis], 0
        self.emit("cumsum", views, _merged_axes(views, views[0].order), steps, x.shape[axis])
        return result

    def _look_up(self, kernel: str, views: list[View], model: View, options: Shape) -> None:
        views[2] = views[2].expand(model.shape)
        if model.size:
            self.emit(kernel, views, _merged_axes(views, model.order) or [(1, [1, 1, 0])], options)

    def take(self, base: View, lookup: Lookup) -> View:
        """Return base[indices], as floats. `base` has the result's shape, and is at index 0."""

        def compute() -> View:
            result, indices = self.new(base.shape), lookup.indices
            options = lookup.least_index, lookup.size, lookup.stride * base.buffer.itemsize
            self._look_up(f"take_{base.buffer.dtype}", [result, base, indices], result, options)
            return result

        return self._once(lookup[1:], [base, lookup.indices], compute)

    def put(self, base: View, lookup: Lookup, values: View, adds: bool = False) -> None:
        """Write base[indices] = values, or with `adds`, add them there. `base` is at index 0."""
        values = values.expand(base.shape)
        options = lookup.least_index, lookup.size, base.buffer.itemsize * lookup.stride, int(adds)
        model = base.strided(base.shape, dense_strides(base.shape))
        self._look_up(f"put_{base.buffer.dtype}", [base, values, lookup.indices], model, options)

    def product(self, a: View, row_axes: int, b: View, start: Operand = 0) -> View:
        """Return start + a b, as (batch, rows, columns).

        Args:
            a: (batch, the axes of its rows, the axes of its terms), in any layout.
            b: (batch, terms, columns).
        """
        first = self.number(start)

        def compute() -> View:
            batch, terms, columns = b.shape
            result = self.new((batch, math.prod(a.shape[1 : 1 + row_axes]), columns))
            by_row, by_term = (
                self._offsets(a.shape[axes], a.strides[axes])
                for axes in (slice(1, 1 + row_axes), slice(1 + row_axes, None))
            )
            other, begun = _with_dense_rows(b), _with_dense_rows(first.expand(result.shape))
            views = [result, begun, a, other, by_row, by_term]
            strides = [
                result.strides,
                begun.strides,
                (a.strides[0], 0, 0),
                (other.strides[0], 0, 1),
            ]
            strides += [(0, 1, 0), (0, 0, 0)]
            loops = [(size, [each[n] for each in strides]) for n, size in enumerate(result.shape)]
            self.emit("product", views, loops, (terms, 4 * other.strides[1]), terms)
            return result

        return self._once(row_axes, [a, b, first], compute)

    def _offsets(self, shape: Shape, strides: Shape) -> View:
        def compute() -> View:
            offsets = np.zeros(1, np.int64)
            for size, stride in zip(shape, strides, strict=True):
                offsets = np.add.outer(offsets, 4 * stride * np.arange(size)).ravel()
            return self.array(offsets, Changes.NEVER)

        return self._once((shape, strides), [], compute)

    def matmul(self, a: View, b: View, start: Operand = 0) -> View:
        """Multiply batches of matrices; or if quicker their transposes, for the same bits."""

        def cost(left: View, right: View) -> float:
            _, terms, columns = right.shape
            is_ready = columns == 1 or right.strides[2] == 1
            transposing = 0 if is_ready else 128 * _vectors(terms) * _vectors(columns)
            if terms * columns > _CACHED_FLOATS:  # a pass over main memory, against its grain
                transposing *= 8
            if right.buffer.changes < Changes.EACH_STEP and left.shape[1] < LANES:
                transposing = 0  # it will serve many steps
            return left.shape[1] * _vectors(columns) * terms + transposing

        rows, columns = a.shape[1], b.shape[2]
        turning_back = 128 * _vectors(rows) * _vectors(columns) if min(rows, columns) > 1 else 0
        if cost(a, b) <= cost(b.swap(), a.swap()) + turning_back:
            return self.product(a, 1, b, start)
        turned = self.number(start).expand((a.shape[0], rows, columns)).swap()
        return self.product(b.swap(), 1, a.swap(), turned).swap()


def _distinct_entries(view: View) -> int:
    return math.prod(n for n, stride in zip(view.shape, view.strides, strict=True) if stride)


def _unit_axis(view: View) -> int | None:
    pairs = enumerate(zip(view.shape, view.strides, strict=True))
    return next((axis for axis, (size, stride) in pairs if size > 1 and stride == 1), None)


def _with_dense_rows(view: View) -> View:
    if view.shape[-1] == 1 or view.strides[-1] == 1:
        return view
    outer = [n if stride else 1 for n, stride in zip(view.shape[:-1], view.strides, strict=False)]
    return view.strided([*outer, view.shape[-1]], view.strides).dense().expand(view.shape)
