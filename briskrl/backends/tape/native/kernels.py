"""The kernels, but for the matrix product and the optimisers. instruction.py has their arguments.

Truth values and small integers are held as float32 too, so one kernel serves every type.
"""

import math
from collections.abc import Callable
from functools import partial

from llvmlite import ir

from briskrl.backends.tape.native import maths
from briskrl.backends.tape.native.codegen import (
    BYTE,
    FLOAT,
    INT32,
    INT64,
    LANES,
    VECTOR,
    Value,
    Variable,
    any_lane,
    call,
    either,
    gather,
    give,
    integer,
    intrinsic,
    lane_numbers,
    load,
    load_lanes,
    loop,
    scratch,
    smaller,
    store,
    store_lanes,
    vector,
    vectors,
    when,
    where,
)
from briskrl.backends.tape.native.instruction import Instruction
from briskrl.backends.tape.native.maths import maximum, multiply_add, sigmoid

Kernel = Callable[[Instruction], None]
Formula = Callable[..., Value]


def _truth(condition: Value) -> Value:
    return where(condition, 1, 0)


def _silu_backward(gradient: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return gradient * gate * multiply_add(x, 1 - gate, 1)


# Those that large activations go through. They also get a loop without masks or branches.
FREQUENT: dict[str, Formula] = {
    "copy": lambda x: x,
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "multiply_add": lambda a, b, c: multiply_add(a, b, c),
    "maximum": maximum,
    "tanh": maths.tanh,
    "tanh_backward": lambda gradient, y: gradient * multiply_add(-y, y, 1),
    "threshold_backward": lambda gradient, x, limit: where(x <= limit, 0, gradient),
    "elu": lambda x, alpha: where(x > 0, x, alpha * maths.expm1(x)),
    "elu_backward": lambda gradient, x, alpha: gradient * where(x <= 0, maths.exp(x) * alpha, 1),
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": _silu_backward,
}
OCCASIONAL: dict[str, Formula] = {
    "minimum": maths.minimum,
    "less": lambda a, b: _truth(a < b),
    "at_most": lambda a, b: _truth(a <= b),
    "equal": lambda a, b: _truth(a.equals(b)),
    "unequal": lambda a, b: _truth(a.differs(b)),
    "where": lambda condition, a, b: where(condition.differs(0), a, b),
    "if_beats": lambda x, most, a, b: where((x > most) | x.differs(x), a, b),
    "abs": lambda x: abs(x),
    "sqrt": lambda x: intrinsic("sqrt", x),
    "floor": lambda x: intrinsic("floor", x),
    "trunc": lambda x: intrinsic("trunc", x),
    "round": lambda x: intrinsic("rint", x),
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    **{name: getattr(maths, name) for name in ("exp", "expm1", "log", "log1p", "erf")},
    **{name: getattr(maths, name) for name in ("digamma", "trigamma")},
}
_RESIZE = {8: "trunc", 64: "sext"}  # from 32 bits
FROM_C_LIBRARY = {
    "sin": 1,
    "cos": 1,
    "lgamma": 1,
    "pow": 2,
    "atan2": 2,
    "fmod": 2,
}  # numbers of arguments


def _elementwise(formula: Formula, is_frequent: bool, instruction: Instruction) -> None:
    """The first option says that each operand's stride is one float, or an input's is 0."""
    result, *inputs = instruction.operands(1 + formula.__code__.co_argcount)
    is_dense = instruction.options[0].differs(0)
    whole = where(is_dense, instruction.columns & -LANES, 0) if is_frequent else integer(0)
    for row in loop(0, instruction.rows):
        if is_frequent:
            with when(whole > 0):
                starts = []
                for each in inputs:  # one that is the same all along the row is read from a copy
                    start = each.at(row, integer(0))
                    spread = Value(scratch(VECTOR)).convert("ptrtoint", INT64)
                    store(spread, load(start, FLOAT).spread())
                    starts.append(where(each.stride.equals(0), spread, start))
                for column in loop(0, whole, LANES):
                    pairs = zip(starts, inputs, strict=True)
                    values = [load(start + column * each.stride, VECTOR) for start, each in pairs]
                    store(result.at(row, integer(0)) + 4 * column, formula(*values))
        for chunk in instruction.chunks(row, whole):
            result.store(chunk, formula(*(each.load(chunk) for each in inputs)))


def _from_c_library(name: str, instruction: Instruction) -> None:
    result, *inputs = instruction.operands(1 + FROM_C_LIBRARY[name])
    for row in loop(0, instruction.rows):
        for column in loop(0, instruction.columns):
            values = [load(each.at(row, column), FLOAT) for each in inputs]
            store(result.at(row, column), call(f"{name}f", FLOAT, *values))


def _require(instruction: Instruction) -> None:
    """Give up unless low <= x <= high. It has no result."""
    _, values, lows, highs = instruction.operands(4)
    for chunk in instruction.all_chunks():
        x = values.load(chunk)
        with when(any_lane(~((lows.load(chunk) <= x) & (x <= highs.load(chunk))) & chunk.mask)):
            give(1)


def _transpose(instruction: Instruction) -> None:
    """Copy, where the result's columns are neighbours in memory and the source's rows are."""
    result, source = instruction.operands(2)
    for top, height, reading in vectors(0, instruction.rows):
        for left, width, writing in vectors(0, instruction.columns):
            # Beyond an edge, the last column is read again and the last row is written again.
            block = [
                load_lanes(source.at(top, left + smaller(width - 1, n)), reading)
                for n in range(LANES)
            ]
            half = LANES // 2
            zipped = [lane + side for lane in range(LANES) for side in (0, LANES)]
            for _ in range(int(math.log2(LANES))):
                block = [
                    block[n].shuffled(block[n + half], lanes)
                    for n in range(half)
                    for lanes in (zipped[:LANES], zipped[LANES:])
                ]
            for n in reversed(range(LANES)):
                store_lanes(result.at(top + smaller(height - 1, n), left), block[n], writing)


# Reductions take two inputs. Their options are the number of terms and the operands' steps.
_REDUCTIONS: dict[str, tuple[float, Formula, Formula]] = {
    "sum": (0, multiply_add, lambda a, b: a + b),
    "max": (-math.inf, lambda a, _, most: maximum(a, most), maximum),
}


def _reduce_across(name: str, keeps_all: bool, instruction: Instruction) -> None:
    """Each lane has a result of its own, and takes its terms in order."""
    first, take_in, _ = _REDUCTIONS[name]
    result, a, b = instruction.operands(3)
    count, result_step, a_step, b_step = instruction.options
    for chunk in instruction.all_chunks():
        total = Variable(vector(first))
        for term in loop(0, count):
            terms = a.shifted(term * a_step).load(chunk), b.shifted(term * b_step).load(chunk)
            total.set(take_in(*terms, total.get()))
            if keeps_all:
                result.shifted(term * result_step).store(chunk, total.get())
        if not keeps_all:
            result.store(chunk, total.get())


def _reduce_along(name: str, instruction: Instruction) -> None:
    """The terms are neighbours in memory, unless the second input is one vector, with step 0."""
    first, take_in, join = _REDUCTIONS[name]
    result, a, b = instruction.operands(3)
    count, _, _, b_step = instruction.options
    for row in loop(0, instruction.rows):
        for column in loop(0, instruction.columns):
            partial_totals = Variable(vector(first))
            for term, _, mask in vectors(0, count):
                before = partial_totals.get()
                addresses = a.at(row, column) + 4 * term, b.at(row, column) + term * b_step
                after = take_in(*(load_lanes(each, mask) for each in addresses), before)
                partial_totals.set(where(mask, after, before))
            total = partial_totals.get()
            for level in reversed(range(int(math.log2(LANES)))):
                total = join(total, total.shuffled(total, [n ^ 1 << level for n in range(LANES)]))
            store(result.at(row, column), total.lane(0))


def _position(index: Value, lowest: Value, size: Value) -> Value:
    """Return a float as an index, which counts from the end if negative. Give up if it is none."""
    is_valid = (index >= lowest.convert("sitofp", FLOAT)) & (index < size.convert("sitofp", FLOAT))
    with when(any_lane(~is_valid) if index.raw.type == VECTOR else ~is_valid):
        give(1)
    whole = index.convert("fptosi", INT32).convert("sext", INT64)
    return where(whole < 0, whole + size, whole)


def _take(element: ir.Type, instruction: Instruction) -> None:
    """result = source[index], as floats. The options: the least index, the size, and its stride."""
    result, source, indices = instruction.operands(3)
    lowest, size, step, _ = instruction.options
    width = 4 if element == FLOAT else element.width // 8

    def as_float(values: Value) -> Value:
        if element == FLOAT:
            return values
        return values.convert("uitofp" if element == BYTE else "sitofp", FLOAT)

    def whole_rows() -> None:
        for row in loop(0, instruction.rows):
            index = _position(load(indices.at(row, integer(0)), FLOAT), lowest, size)
            for chunk in instruction.chunks(row):
                address = source.at(row, chunk.column) + index * step
                result.store(chunk, as_float(load_lanes(address, chunk.mask, element)))

    def single_entries() -> None:
        for chunk in instruction.all_chunks():
            index = _position(where(chunk.mask, indices.load(chunk), 0), lowest, size)
            offsets = lane_numbers(INT64) * source.stride + index * step
            addresses = offsets + source.at(chunk.row, chunk.column)
            result.store(chunk, as_float(gather(addresses, chunk.mask, element)))

    either(indices.stride.equals(0) & source.stride.equals(width), whole_rows, single_entries)


def _put(instruction: Instruction) -> None:
    """result[index] = source, in order. The options are `_take`'s, and whether to add instead."""
    result, source, indices = instruction.operands(3)
    lowest, size, step, adds = instruction.options

    def whole_rows() -> None:
        for row in loop(0, instruction.rows):
            index = _position(load(indices.at(row, integer(0)), FLOAT), lowest, size)
            for chunk in instruction.chunks(row):
                address, value = result.at(row, chunk.column) + index * step, source.load(chunk)
                before = where(adds.differs(0), load_lanes(address, chunk.mask), 0)
                store_lanes(address, before + value, chunk.mask)

    def single_entries() -> None:
        for row in loop(0, instruction.rows):
            for column in loop(0, instruction.columns):
                index = _position(load(indices.at(row, column), FLOAT), lowest, size)
                address = result.at(row, column) + index * step
                value = load(source.at(row, column), FLOAT)
                store(address, where(adds.differs(0), load(address, FLOAT) + value, value))

    either(indices.stride.equals(0) & result.stride.equals(4), whole_rows, single_entries)


def _put_integers(element: ir.Type, instruction: Instruction) -> None:
    """As `_put`, for one index, into a result whose entries are neighbours."""
    result, source, indices = instruction.operands(3)
    lowest, size, step, _ = instruction.options
    offset = _position(load(indices.address, FLOAT), lowest, size) * step
    for chunk in instruction.all_chunks():
        whole = source.load(chunk).convert("fptosi", INT32)
        values = whole if element == INT32 else whole.convert(_RESIZE[element.width], element)
        store_lanes(result.at(chunk.row, chunk.column) + offset, values, chunk.mask)


def _increment(instruction: Instruction) -> None:
    """Add the first option to one 64-bit counter."""
    (counter,) = instruction.operands(1)
    store(counter.address, load(counter.address) + instruction.options[0])


KERNELS: dict[str, Kernel] = {
    **{name: partial(_elementwise, each, True) for name, each in FREQUENT.items()},
    **{name: partial(_elementwise, each, False) for name, each in OCCASIONAL.items()},
    **{name: partial(_from_c_library, name) for name in FROM_C_LIBRARY},
    **{f"{name}_across": partial(_reduce_across, name, False) for name in _REDUCTIONS},
    **{f"{name}_along": partial(_reduce_along, name) for name in _REDUCTIONS},
    "cumsum": partial(_reduce_across, "sum", True),
    "take_float32": partial(_take, FLOAT),
    "take_uint8": partial(_take, BYTE),
    "take_int32": partial(_take, INT32),
    "take_int64": partial(_take, INT64),
    "put_float32": _put,
    "put_uint8": partial(_put_integers, BYTE),
    "put_int32": partial(_put_integers, INT32),
    "put_int64": partial(_put_integers, INT64),
    "transpose": _transpose,
    "require": _require,
    "increment": _increment,
}
