"""An instruction as its kernel reads it: a row of 64-bit integers.

    the kernel's address, the row's length in bytes,
    three sizes: repeats, rows and columns,
    `OPTIONS` numbers whose meaning is the kernel's own,
    and for each operand, the result first: its address, and three strides in bytes.

The player calls the kernel once for each repeat. A kernel returns 1 if it has met a value that it
cannot handle, such as an index out of range, and PyTorch then does the step instead.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from briskrl.backends.tape.native.codegen import (
    FLOAT,
    INT64,
    Value,
    Variable,
    either,
    gather,
    lane_numbers,
    load,
    load_lanes,
    loop,
    store,
    store_lanes,
    vector,
    vectors,
)

OPTIONS = 4
HEADER = 5 + OPTIONS


@dataclass
class Chunk:
    """Up to one vector of a row's columns."""

    row: Value
    column: Value
    count: Value
    mask: Value


@dataclass
class Operand:
    address: Value
    row_stride: Value
    stride: Value

    def at(self, row: Value, column: Value) -> Value:
        return self.address + row * self.row_stride + column * self.stride

    def shifted(self, size: Value) -> "Operand":
        return Operand(self.address + size, self.row_stride, self.stride)

    def load(self, chunk: Chunk) -> Value:
        address, result = self.at(chunk.row, chunk.column), Variable(vector(0))
        either(
            self.stride.equals(4),
            lambda: result.set(load_lanes(address, chunk.mask)),
            lambda: either(
                self.stride.equals(0),
                lambda: result.set(load(address, FLOAT).spread()),
                lambda: result.set(gather(lane_numbers(INT64) * self.stride + address, chunk.mask)),
            ),
        )
        return result.get()

    def store(self, chunk: Chunk, value: Value) -> None:
        address = self.at(chunk.row, chunk.column)

        def one_by_one() -> None:
            for lane in loop(0, chunk.count):
                store(address + lane * self.stride, value.lane(lane))

        either(self.stride.equals(4), lambda: store_lanes(address, value, chunk.mask), one_by_one)


class Instruction:
    def __init__(self, address: Value, repeat: Value) -> None:
        self._address, self._repeat = address, repeat
        self.rows, self.columns, *self.options = (load(address + 8 * n) for n in range(3, HEADER))

    def operands(self, count: int) -> list[Operand]:
        found = []
        for first in range(HEADER, HEADER + 4 * count, 4):
            address, between, *strides = (load(self._address + 8 * (first + n)) for n in range(4))
            found.append(Operand(address + self._repeat * between, *strides))
        return found

    def chunks(self, row: Value, first: Value | int = 0) -> Iterator[Chunk]:
        for column, count, mask in vectors(first, self.columns):
            yield Chunk(row, column, count, mask)

    def all_chunks(self) -> Iterator[Chunk]:
        for row in loop(0, self.rows):
            yield from self.chunks(row)
