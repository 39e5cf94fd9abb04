"""The product of small matrices, in tiles that fit the CPU's vector registers.

A BLAS first repacks both matrices, which at 64x64 takes about as long as the arithmetic. This reads
them where they are. Each sum runs in order, so a row's result never depends on the other rows.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from briskrl.backends.fused.jit import kernel

LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDEX, _LANE = ir.IntType(64), ir.IntType(32)


class _Matrix:
    """Emits the loads and stores of one matrix. Those of a vector obey the mask, if any."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self._builder, self._data = builder, builder.bitcast(array.data, cgutils.voidptr_t)
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self._strides = cgutils.unpack_tuple(builder, array.strides)

    def _address(self, row: Any, column: Any, kind: Any) -> Any:
        builder = self._builder
        offset = builder.add(*map(builder.mul, (row, column), self._strides))
        return builder.bitcast(builder.gep(self._data, [offset]), kind.as_pointer())

    def entry(self, row: Any, column: Any) -> Any:
        return self._builder.load(self._address(row, column, ir.FloatType()))

    def load(self, row: Any, column: Any, mask: Any) -> Any:
        address = self._address(row, column, _VECTOR)
        if mask is None:
            return self._builder.load(address, align=4)
        return _call(self._builder, "masked.load", _VECTOR, address, _LANE(4), mask, _VECTOR(None))

    def store(self, value: Any, row: Any, column: Any, mask: Any) -> None:
        address = self._address(row, column, _VECTOR)
        if mask is None:
            self._builder.store(value, address, align=4)
        else:
            _call(self._builder, "masked.store", ir.VoidType(), value, address, _LANE(4), mask)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    full_name = f"llvm.{name}.v{LANES}f32{'.p0' * name.startswith('masked')}"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), arguments)


def _spread(builder: Any, value: Any) -> Any:
    kind = ir.VectorType(value.type, LANES)
    first = builder.insert_element(kind(ir.Undefined), value, _LANE(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_LANE, LANES)(None))


def _tile(height: int, vectors: int, masked: bool = False) -> Any:
    """Return what adds a b to c in the tile of this many rows and vectors at (top, left)."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a, b, c = (_Matrix(context, builder, signature.args[n], arguments[n]) for n in range(3))
        top, left, mask = arguments[3], arguments[4], None
        if masked:
            remaining = _spread(builder, builder.trunc(builder.sub(c.shape[1], left), _LANE))
            mask = builder.icmp_signed("<", remaining.type(list(range(LANES))), remaining)
        rows = [builder.add(top, _INDEX(n)) for n in range(height)]
        columns = [builder.add(left, _INDEX(n * LANES)) for n in range(vectors)]
        sums = {
            (row, column): cgutils.alloca_once_value(builder, c.load(row, column, mask))
            for row in rows
            for column in columns
        }
        with cgutils.for_range(builder, a.shape[1]) as loop:
            loaded = {column: b.load(loop.index, column, mask) for column in columns}
            for row in rows:
                factor = _spread(builder, a.entry(row, loop.index))
                for column in columns:
                    terms = factor, loaded[column], builder.load(sums[row, column])
                    builder.store(_call(builder, "fmuladd", _VECTOR, *terms), sums[row, column])
        for (row, column), total in sums.items():
            c.store(builder.load(total), row, column, mask)

    def typed(_: Any, a: Any, b: Any, c: Any, top: Any, left: Any) -> Any:
        return types.void(a, b, c, types.int64, types.int64), generate

    return intrinsic(typed)


# Eight sums at once keep two multiply-add units busy, whose results take four cycles each.
_block, _pair, _single = _tile(4, 2), _tile(2, 4), _tile(1, 4)
_edge, _corner = _tile(8, 1, masked=True), _tile(1, 1, masked=True)


@kernel
def add_product(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """c += a b. The rows of b and c must be contiguous."""
    height, width = c.shape
    tall, wide, long = height - height % 8, width - width % (2 * LANES), width - width % (4 * LANES)
    for top in range(0, tall, 4):
        for left in range(0, wide, 2 * LANES):
            _block(a, b, c, top, left)
    for top in range(0, tall, 8):
        for left in range(wide, width, LANES):
            _edge(a, b, c, top, left)
    for left in range(0, long, 4 * LANES):
        for top in range(tall, height - 1, 2):
            _pair(a, b, c, top, left)
        if height % 2:
            _single(a, b, c, height - 1, left)
    for top in range(tall, height):
        for left in range(long, width, LANES):
            _corner(a, b, c, top, left)
