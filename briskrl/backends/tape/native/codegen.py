"""Write LLVM functions as ordinary Python: a value's operators emit instructions.

Every kernel handles whole vectors, with a mask for a row's end. So an element's bits never depend
on where it lies in a batch. No flag lets the compiler reorder arithmetic or assume away NaN.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partialmethod

from llvmlite import binding, ir

HAS_AVX512 = bool(binding.get_host_cpu_features().get("avx512f"))
LANES = 16 if HAS_AVX512 else 8  # floats in a vector
BYTE, INT32, INT64, FLOAT = *map(ir.IntType, (8, 32, 64)), ir.FloatType()
VECTOR = ir.VectorType(FLOAT, LANES)
_POINTER = BYTE.as_pointer()
_builders: list[ir.IRBuilder] = []


def builder() -> ir.IRBuilder:
    return _builders[-1]


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


@dataclass(eq=False)
class Value:
    """A number or a vector. Addresses are 64-bit integers."""

    raw: ir.Value

    def like(self, other: "Number") -> "Value":
        """Return a Python number as this value's type, and a scalar as a vector if this is one."""
        kind = self.raw.type
        if not isinstance(other, Value):
            scalar = _element(kind)(float(other) if _element(kind) == FLOAT else other)
            return Value(kind([scalar] * LANES) if isinstance(kind, ir.VectorType) else scalar)
        return other.spread() if isinstance(kind, ir.VectorType) else other

    def spread(self) -> "Value":
        if isinstance(self.raw.type, ir.VectorType):
            return self
        empty = ir.VectorType(self.raw.type, LANES)(ir.Undefined)
        first = Value(builder().insert_element(empty, self.raw, INT32(0)))
        return first.shuffled(first, [0] * LANES)

    def shuffled(self, other: "Value", lanes: list[int]) -> "Value":
        order = ir.VectorType(INT32, LANES)(lanes)
        return Value(builder().shuffle_vector(self.raw, other.raw, order))

    def lane(self, number: "Number") -> "Value":
        return Value(builder().extract_element(self.raw, integer(number).raw))

    def convert(self, how: str, element: ir.Type) -> "Value":
        """Apply one of LLVM's casts, such as sitofp or bitcast."""
        is_vector = isinstance(self.raw.type, ir.VectorType)
        kind = ir.VectorType(element, LANES) if is_vector else element
        return Value(getattr(builder(), how)(self.raw, kind))

    def _pair(self, other: "Number") -> tuple[ir.Value, ir.Value]:
        second = self.like(other)
        return second.like(self).raw, second.raw

    def _arithmetic(self, name: str, other: "Number") -> "Value":
        prefix = "f" if _element(self.raw.type) == FLOAT else ""
        return Value(getattr(builder(), prefix + name)(*self._pair(other)))

    def _reflected(self, apply: Callable[["Value", "Value"], "Value"], other: float) -> "Value":
        return apply(self.like(other), self)

    def _compare(self, relation: str, other: "Number") -> "Value":
        if _element(self.raw.type) != FLOAT:
            return Value(builder().icmp_signed(relation, *self._pair(other)))
        compare = builder().fcmp_unordered if relation == "!=" else builder().fcmp_ordered
        return Value(compare(relation, *self._pair(other)))

    __add__ = __radd__ = partialmethod(_arithmetic, "add")
    __mul__ = __rmul__ = partialmethod(_arithmetic, "mul")
    __sub__, __truediv__ = partialmethod(_arithmetic, "sub"), partialmethod(_arithmetic, "div")
    __and__, __or__ = partialmethod(_arithmetic, "and_"), partialmethod(_arithmetic, "or_")
    __lshift__, __rshift__ = partialmethod(_arithmetic, "shl"), partialmethod(_arithmetic, "ashr")
    __rsub__ = partialmethod(_reflected, operator.sub)
    __rtruediv__ = partialmethod(_reflected, operator.truediv)
    __lt__, __le__ = partialmethod(_compare, "<"), partialmethod(_compare, "<=")
    __gt__, __ge__ = partialmethod(_compare, ">"), partialmethod(_compare, ">=")
    equals, differs = partialmethod(_compare, "=="), partialmethod(_compare, "!=")

    def __neg__(self) -> "Value":
        return Value(builder().fneg(self.raw))

    def __invert__(self) -> "Value":
        return Value(builder().not_(self.raw))

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self)


Number = Value | float


def integer(number: Number) -> Value:
    return number if isinstance(number, Value) else Value(INT64(number))


def vector(number: float) -> Value:
    return Value(VECTOR([float(number)] * LANES))


def lane_numbers(element: ir.Type = INT32) -> Value:
    return Value(ir.VectorType(element, LANES)(list(range(LANES))))


def where(condition: Value, chosen: Number, otherwise: Number) -> Value:
    model = next((each for each in (chosen, otherwise) if isinstance(each, Value)), vector(0))
    return Value(builder().select(condition.raw, model.like(chosen).raw, model.like(otherwise).raw))


def smaller(value: Value, limit: Number) -> Value:
    """Return the minimum, or `value` if either is NaN."""
    return where(value > limit, limit, value)


def larger(value: Value, limit: Number) -> Value:
    return where(value < limit, limit, value)


def call(name: str, result: ir.Type, *arguments: Value) -> Value:
    """Call an LLVM intrinsic, a function of the C library, or one of this module's."""
    module, raw = builder().module, [each.raw for each in arguments]
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [each.type for each in raw]), name)
    return Value(builder().call(module.globals[name], raw))


def call_address(address: Value, *arguments: Value) -> Value:
    kind = ir.FunctionType(INT64, [INT64] * len(arguments)).as_pointer()
    target = builder().inttoptr(address.raw, kind)
    return Value(builder().call(target, [each.raw for each in arguments]))


def intrinsic(name: str, first: Value, *others: Number) -> Value:
    return call(f"llvm.{name}.v{LANES}f32", VECTOR, first, *map(first.like, others))


def any_lane(condition: Value) -> Value:
    return Value(builder().bitcast(condition.raw, ir.IntType(LANES))).differs(0)


# Control flow


@contextmanager
def function(module: ir.Module, name: str, arguments: int) -> Iterator[list[Value]]:
    """Define a function from integers to an integer, which is 0 unless it calls `give`."""
    defined = ir.Function(module, ir.FunctionType(INT64, [INT64] * arguments), name)
    _builders.append(ir.IRBuilder(defined.append_basic_block()))
    try:
        yield [Value(each) for each in defined.args]
        if not builder().block.is_terminated:
            give(0)
    finally:
        _builders.pop()


def give(result: Number) -> None:
    """Return from the function."""
    builder().ret(integer(result).raw)


def scratch(kind: ir.Type, count: int = 1) -> ir.Value:
    outer = builder().block
    builder().position_at_start(builder().function.entry_basic_block)
    memory = builder().alloca(kind if count == 1 else ir.ArrayType(kind, count))
    builder().position_at_end(outer)
    return memory


class Variable:
    def __init__(self, first: Value) -> None:
        self._memory = scratch(first.raw.type)
        self.set(first)

    def get(self) -> Value:
        return Value(builder().load(self._memory))

    def set(self, value: Value) -> None:
        builder().store(value.raw, self._memory)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.raw):
        yield


def either(condition: Value, chosen: Callable[[], object], otherwise: Callable[[], object]) -> None:
    with builder().if_else(condition.raw) as branches:
        for branch, body in zip(branches, (chosen, otherwise), strict=True):
            with branch:
                body()


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().raw, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


def loop(start: Number, stop: Number, step: int = 1) -> Iterator[Value]:
    """Use as `range`. Python runs the body once, to emit it."""
    index = Variable(integer(start))
    with repeat_while(lambda: index.get() < stop):
        now = index.get()
        yield now
        index.set(now + step)


# Memory


def pointer(address: Value, kind: ir.Type) -> ir.Value:
    return builder().inttoptr(address.raw, kind.as_pointer())


def load(address: Value, kind: ir.Type = INT64) -> Value:
    return Value(builder().load(pointer(address, kind), align=1))


def store(address: Value, value: Value) -> None:
    builder().store(value.raw, pointer(address, value.raw.type), align=1)


def first_lanes(count: Value) -> Value:
    return lane_numbers() < smaller(count, LANES).convert("trunc", INT32)


ALL_LANES = Value(ir.VectorType(ir.IntType(1), LANES)([1] * LANES))


def vectors(start: Number, stop: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Yield where each vector begins, its length and its mask. Python runs the body twice.

    Whole vectors have a loop without masks, since ARM has no masked loads.
    """
    rest = stop - ((stop - start) & (LANES - 1))
    for first in loop(start, rest, LANES):
        yield first, integer(LANES), ALL_LANES
    with when(rest < stop):
        yield rest, stop - rest, first_lanes(stop - rest)


def load_lanes(address: Value, mask: Value, element: ir.Type = FLOAT) -> Value:
    """Load a vector, with 0 in the lanes that the mask leaves out."""
    kind = ir.VectorType(element, LANES)
    if mask is ALL_LANES:
        return load(address, kind)
    name = f"llvm.masked.load.v{LANES}{element.intrinsic_name}.p0"
    return call(name, kind, Value(pointer(address, BYTE)), Value(INT32(1)), mask, Value(kind(None)))


def store_lanes(address: Value, value: Value, mask: Value) -> None:
    if mask is ALL_LANES:
        store(address, value)
    else:
        arguments = value, Value(pointer(address, BYTE)), Value(INT32(1)), mask
        element = value.raw.type.element.intrinsic_name
        call(f"llvm.masked.store.v{LANES}{element}.p0", ir.VoidType(), *arguments)


def gather(addresses: Value, mask: Value, element: ir.Type = FLOAT) -> Value:
    kind, pointers = ir.VectorType(element, LANES), addresses.convert("inttoptr", _POINTER)
    name = f"llvm.masked.gather.v{LANES}{element.intrinsic_name}.v{LANES}p0"
    return call(name, kind, pointers, Value(INT32(1)), mask, Value(kind(None)))
