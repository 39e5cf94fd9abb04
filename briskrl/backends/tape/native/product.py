"""The matrix product, in tiles that fit the CPU's vector registers.

Each sum runs in order, so a row's result depends neither on the other rows nor on the threads.
That is not true of a BLAS, which at 64x64 also spends as long repacking as multiplying.
"""

import math
from dataclasses import dataclass

from briskrl.backends.tape.native.codegen import (
    ALL_LANES,
    FLOAT,
    HAS_AVX512,
    INT64,
    LANES,
    VECTOR,
    Value,
    Variable,
    first_lanes,
    integer,
    load,
    load_lanes,
    loop,
    repeat_while,
    scratch,
    smaller,
    store,
    store_lanes,
    when,
    where,
)
from briskrl.backends.tape.native.instruction import Instruction, Operand
from briskrl.backends.tape.native.maths import multiply_add

# By the least columns of a panel, the heights of its tiles. Only the last kind needs a mask.
# AVX-512 has twice as many registers.
_WIDE = {4 * LANES: (4, 2, 1), 2 * LANES: (8, 2, 1)} if HAS_AVX512 else {2 * LANES: (6, 2, 1)}
_TILES = _WIDE | {LANES: (8, 2, 1), 1: (8, 2, 1)}
_DEPTH = 96  # terms at a time, so that a panel of b stays in the fastest cache
_BAND = 384  # rows at a time, so that those of a and of the result stay in the second cache
_ROWS_TO_REPACK = 24  # from which it pays to copy a panel whose rows lie far apart


@dataclass
class _Panel:
    """Some columns of the result, and a stretch of their sums."""

    result: Operand
    start: Operand
    a: Value
    row_offsets: Value
    term_offsets: Value
    terms: Value
    b: Value
    b_step: Value
    left: Value
    vectors: int
    mask: Value

    def add_tile(self, top: Value, height: int) -> None:
        rows, columns = range(height), range(0, 4 * LANES * self.vectors, 4 * LANES)
        sums = {
            (row, column): Variable(
                load_lanes(self.start.at(top + row, self.left) + column, self.mask)
            )
            for row in rows
            for column in columns
        }
        starts = [self.a + load(self.row_offsets + 8 * (top + row)) for row in rows]
        for term in loop(0, self.terms):
            offset, line = load(self.term_offsets + 8 * term), self.b + term * self.b_step
            loaded = {column: load_lanes(line + column, self.mask) for column in columns}
            for row in rows:
                factor = load(starts[row] + offset, FLOAT).spread()
                for column in columns:
                    total = sums[row, column]
                    total.set(multiply_add(factor, loaded[column], total.get()))
        for (row, column), total in sums.items():
            store_lanes(self.result.at(top + row, self.left) + column, total.get(), self.mask)

    def repack(self, memory: Value, condition: Value) -> None:
        size = 4 * LANES * self.vectors
        with when(condition):
            for term in loop(0, self.terms):
                for column in range(0, size, 4 * LANES):
                    values = load(self.b + term * self.b_step + column, VECTOR)
                    store(memory + term * size + column, values)
        self.b, self.b_step = where(condition, memory, self.b), where(condition, size, self.b_step)


def product(instruction: Instruction) -> None:
    """result[i, j] = start[i, j] + the sum over k of a[row_offsets[i] + term_offsets[k]] b[k, j].

    The two tables let `a` be any view, even a convolution's windows. The columns of the others
    are neighbours in memory. The options are the number of terms and the stride of b's rows.
    """
    memory = Value(scratch(VECTOR, _DEPTH * max(_TILES) // LANES)).convert("ptrtoint", INT64)
    for top in loop(0, instruction.rows, _BAND):
        _multiply_band(instruction, top, smaller(top + _BAND, instruction.rows), memory)


def _multiply_band(instruction: Instruction, first_row: Value, end: Value, memory: Value) -> None:
    result, start, a, b, row_offsets, term_offsets = instruction.operands(6)
    terms, b_step, _, _ = instruction.options
    repacks = (end - first_row >= _ROWS_TO_REPACK) & (b_step > 4 * max(_TILES))
    for first in loop(0, terms, _DEPTH):
        is_first, left = first.equals(0), Variable(integer(0))
        so_far = Operand(
            where(is_first, start.address, result.address),
            where(is_first, start.row_stride, result.row_stride),
            integer(4),
        )
        for least, heights in _TILES.items():
            vectors = math.ceil(least / LANES)
            with repeat_while(lambda: instruction.columns - left.get() >= least):  # noqa: B023
                panel = _Panel(
                    result=Operand(result.address, result.row_stride, integer(4)),
                    start=so_far,
                    a=a.address,
                    row_offsets=row_offsets.address,
                    term_offsets=term_offsets.address + 8 * first,
                    terms=smaller(terms - first, _DEPTH),
                    b=b.address + first * b_step + 4 * left.get(),
                    b_step=b_step,
                    left=left.get(),
                    vectors=vectors,
                    mask=first_lanes(instruction.columns - left.get()) if least == 1 else ALL_LANES,
                )
                if least == max(_TILES):
                    panel.repack(memory, repacks)
                top = Variable(first_row)
                for height in heights:
                    with repeat_while(lambda: end - top.get() >= height):  # noqa: B023
                        panel.add_tile(top.get(), height)
                        top.set(top.get() + height)
                left.set(left.get() + vectors * LANES)
