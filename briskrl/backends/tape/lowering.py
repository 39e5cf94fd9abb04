"""Turn a recording into operations on views, by the rules where there is one."""

import ctypes
import math
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from briskrl.backends.tape.fallback import Fallback, bind_call
from briskrl.backends.tape.obstacles import Obstacle
from briskrl.backends.tape.operations import (
    MASK_DTYPES,
    Call,
    Ref,
    aten,
    is_random,
    map_refs,
    refs_in,
)
from briskrl.backends.tape.program import Changes
from briskrl.backends.tape.recording import Recording
from briskrl.backends.tape.rules import images, layers, pointwise, reductions  # noqa: F401
from briskrl.backends.tape.rules.indexing import TAKE_FROM_ANY_TYPE
from briskrl.backends.tape.rules.table import POINTWISE, SHAPED, NoRule
from briskrl.backends.tape.writer import (
    LARGEST_INTEGER,
    Buffer,
    Lookup,
    Operand,
    Operation,
    View,
    Writer,
    dense_strides,
)

_INTEGERS = (torch.int32, torch.int64)
_AS_FLOATS = (torch.float32, torch.bool, torch.uint8, *_INTEGERS)  # how the arena holds these
# Operations whose integer results may be larger than their arguments.
_GROWING = {"add", "sub", "rsub", "mul", "pow", "neg", "addcmul", "sum", "cumsum"}
_GROWING |= {"mm", "bmm", "addmm", "baddbmm", "dot", "mv", "convolution"}
_GROWING |= {"scatter_add", "index_add", "index_put", "index_put_impl"}
# Operations that write a given value, which may not be of the result's type.
_FILLING = {"fill", "full", "full_like", "new_full", "scalar_tensor", "masked_fill"}
_FILLING |= {"constant_pad_nd", "scatter", "copy"}
_SOURCE_OF_CAST = {"to_copy": 0, "copy": 1}  # its position among the arguments


class _Contents(NamedTuple):
    """What a storage holds: a value in any layout, and where torch would have its entries."""

    value: View
    strides: tuple[int, ...]


def memory_of(storage: torch.UntypedStorage) -> np.ndarray:
    """Return its bytes, which keep it alive. Unlike `numpy()`, this leaves it resizable."""
    memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    vars(memory)["owner"] = storage
    return np.frombuffer(memoryview(memory), np.uint8)


class Lowering:
    """Goes through a recording's calls, and has `writer` emit the instructions for each.

    Attributes:
        fallbacks: the operations that are left to PyTorch.
        may_overflow: whether a correct step could make an integer too large for the tape.
    """

    def __init__(self, recording: Recording, inputs: Mapping[str, np.ndarray]) -> None:
        self.writer, self._operations = Writer(), recording.operations
        self.fallbacks: list[Fallback] = []
        self.may_overflow = False
        self._contents: dict[int, _Contents] = {}
        self._outside: dict[int, View] = {}
        self._private: dict[int, Buffer] = {}  # what no other storage shares, and may be written to
        self._increments: Counter[int] = Counter()  # by storage
        for name, ref in recording.inputs.items():
            if inputs[name].size:
                port = self.writer.array(inputs[name], Changes.EACH_STEP, name)
                self._bind(ref, self._as_floats(port.select(0, 0), self.steps_of(port)))
        for call, line in zip(self._operations.calls, self._operations.lines, strict=True):
            self._lower(call, line)

    def steps_of(self, port: View) -> Lookup:
        return Lookup(self.writer.step, port.shape[0], port.strides[0])

    # Storages

    def _raw(self, ref: Ref) -> View:
        """Return a view with the tensor's own strides, and if it is outside, its own type."""
        if not math.prod(ref.shape):
            return self.writer.number(0).expand(ref.shape)
        if ref.storage not in self._contents:
            flat = self._outside_view(ref.storage)
            self._contents[ref.storage] = _Contents(flat, flat.strides)
        return self.writer.laid_out(*self._contents[ref.storage]).strided(
            ref.shape, ref.strides, ref.offset
        )

    def _outside_view(self, number: int) -> View:
        operations, dtype = self._operations, self._operations.dtypes[number]
        if number in operations.constants:
            memory, changes = np.frombuffer(operations.constants[number], np.uint8), Changes.NEVER
        else:
            memory = memory_of(operations.outside[number])
            changes = Changes.EACH_STEP if number in operations.backups else Changes.WITH_WEIGHTS
        name = str(torch.uint8 if dtype == torch.bool else dtype).removeprefix("torch.")
        size = operations.sizes[number]
        view = Buffer(self.writer, size, changes, memory, name, dtype.itemsize).view((size,))
        return self._outside.setdefault(number, view)

    def _as_floats(self, view: View, lookup: Lookup | None = None) -> View:
        if view.buffer.dtype == "float32" and lookup is None:
            return view
        if view.buffer.dtype not in ("float32", "uint8", "int32", "int64"):
            raise Obstacle(f"takes or returns a tensor of {view.buffer.dtype}", "it")
        result = self.writer.take(view, lookup or Lookup(self.writer.number(0), 1, 0))
        self._check_integers(result, view.buffer.dtype.startswith("int"))
        return result

    def _check_integers(self, view: View, condition: bool = True) -> None:
        if condition:
            self.writer.require(view, -LARGEST_INTEGER, LARGEST_INTEGER)

    def read(self, ref: Ref, any_type: bool = False) -> View:
        if self._increments and (amount := self._increments.get(ref.storage)):
            count = self._as_floats(self._raw(ref)) + amount
            self._check_integers(count)
            return count
        contents = self._contents.get(ref.storage)
        view = (contents and _within(contents, ref)) or self._raw(ref)
        return view if any_type else self._as_floats(view)

    def _bind(self, ref: Ref, value: View) -> None:
        self._private.pop(ref.storage, None)
        if _covers(ref, self._operations.sizes[ref.storage]):
            self._contents[ref.storage] = _Contents(value, ref.strides)
        else:
            size = self._operations.sizes[ref.storage]
            self._contents[ref.storage] = _Contents(self.writer.number(0).expand((size,)), (1,))
            self._write(ref, value)

    def _write(self, ref: Ref, value: View) -> None:
        size = self._operations.sizes[ref.storage]
        if ref.storage in self._operations.outside:
            self._outside_view(ref.storage)
            if ref.dtype != torch.float32:
                raise Obstacle(
                    f"changes a tensor of {ref.dtype}, other than by adding a number", "it"
                )
        if _covers(ref, size):
            self._bind(ref, value)
            return
        if ref.dtype not in _AS_FLOATS:
            raise Obstacle(f"changes part of a tensor of {ref.dtype}", "it")
        if ref.storage not in self._private:
            whole = self._as_floats(self._raw(Ref(ref.storage, 0, (size,), (1,), ref.dtype)))
            self._contents[ref.storage] = _Contents(self.writer.copy(whole, (1,)), (1,))
            self._private[ref.storage] = self._contents[ref.storage].value.buffer
        self.writer.assign(self._raw(ref), value)

    def finish(self) -> None:
        """Write back what the step has changed outside, such as running statistics."""
        dtypes, backups = self._operations.dtypes, self._operations.backups
        changed = [n for n in backups if dtypes[n] == torch.float32 and n in self._contents]
        values = [self.writer.copy(*self._contents[number]) for number in changed]
        first = len(self.writer.operations)
        for number, value in zip(changed, values, strict=True):
            self.writer.assign(self._outside[number], value.buffer.view((value.buffer.size,)))
        for number, amount in self._increments.items():
            self.writer.emit("increment", [self._outside_view(number)], [], (amount,))
        for operation in self.writer.operations[first:]:
            operation.is_final = True

    # Operations

    def _lower(self, call: Call, line: str | None) -> None:
        name = call.op._schema.name.removeprefix("aten::").strip("_")
        refs = call.argument_refs()
        targets = [each for each in (*call.results, *call.written) if each and all(each.shape)]
        if name.startswith("index_put") and any(
            x.dtype in MASK_DTYPES for x in refs_in(call.args[1])
        ):
            name = "masked_put"
        if call.op is aten._assert_async.default:
            self.writer.require(self.read(refs[0]).apply("equal", 0), 0, 0)
        elif name == "add" and self._increments_counter(call):
            self._increments[refs[0].storage] += call.args[1]
        elif targets or not (any(call.results) or call.written or call.op.namespace == "profiler"):
            try:
                if not targets or not _suits_rules(name, call, refs, targets):
                    raise NoRule
                self._apply_rule(name, call, targets[0])
            except NoRule:
                self._fall_back(call, line, refs)

    def _increments_counter(self, call: Call) -> bool:
        """Whether it adds to a counter outside, as batch norm does. That may outgrow a float."""
        return any(
            ref.dtype == torch.int64
            and self._operations.sizes[ref.storage] == 1
            and ref.storage in self._operations.outside
            and type(call.args[1]) is int
            and not call.kwargs
            for ref in call.written
        )

    def _apply_rule(self, name: str, call: Call, first: Ref) -> None:
        takes = name in TAKE_FROM_ANY_TYPE
        args = [map_refs(partial(self.read, any_type=takes), each) for each in call.args[:1]]
        args += map_refs(self.read, call.args[1:])
        kwargs = {k: map_refs(self.read, each) for k, each in call.kwargs.items() if k != "out"}
        if name in POINTWISE:
            rule, args[0] = POINTWISE[name], self.writer.number(args[0])
        else:
            rule = partial(SHAPED[name], self.writer.number(0).expand(first.shape))
        if name in ("sum", "cumsum") and call.args[0].dtype in _INTEGERS:  # so that no part rounds
            self._check_integers(args[0].apply("abs").sum(range(args[0].ndim)))
        try:
            result: Any = rule(*args, **kwargs)
        except TypeError:  # it is another overload
            raise NoRule from None
        values = (
            list(result)
            if isinstance(result, list | tuple) and not isinstance(result, View)
            else [result]
        )
        is_in_place = not any(call.results)
        refs = call.written if is_in_place else [*call.results, *call.written]
        is_wide = takes and args[0].buffer.dtype.startswith("int")
        for ref, value in zip(refs, values, strict=False):
            if ref and all(ref.shape):
                assert value is not None
                view = self._typed(name, call, ref, value, is_wide)
                for storage in [n for n, buffer in self._private.items() if buffer is view.buffer]:
                    del self._private[storage]
                (self._write if ref in call.written else self._bind)(ref, view)

    def _typed(self, name: str, call: Call, ref: Ref, value: Operand, is_wide: bool) -> View:
        """Give a rule's result the shape, and the values, that its tensor has."""
        view = self.writer.number(value)
        view = (
            view.reshape(*ref.shape)
            if view.size == math.prod(ref.shape)
            else view.expand(ref.shape)
        )
        if ref.dtype == torch.float32:
            return view
        source = call.args[_SOURCE_OF_CAST[name]] if name in _SOURCE_OF_CAST else None
        has_numbers = name in _FILLING
        is_converted = has_numbers or (isinstance(source, Ref) and source.dtype != ref.dtype)
        if ref.dtype == torch.bool:
            return view.apply("unequal", 0) if is_converted or name in _GROWING else view
        if has_numbers or (isinstance(source, Ref) and source.dtype == torch.float32):
            view = view.apply("trunc")
        if ref.dtype == torch.uint8 and (is_converted or name in _GROWING):
            self.writer.require(view, 0, 255)
            self.may_overflow = True
        elif is_wide or is_converted or name in _GROWING:
            self._check_integers(view)
            self.may_overflow |= name in ("mul", "pow")
        return view

    def _fall_back(self, call: Call, line: str | None, refs: list[Ref]) -> None:
        targets = [each for each in (*call.results, *call.written) if each]
        is_constant = not refs and not is_random(call.op)  # such as arange
        if is_constant and targets and targets[0].dtype in _AS_FLOATS:
            tensor = call.op(*call.args, **call.kwargs)
            view = self.writer.array(tensor.float().contiguous().numpy(), Changes.NEVER)
            self._check_integers(view, tensor.dtype in _INTEGERS)
            self._bind(targets[0], view)
            return
        if any(ref.storage in self._increments for ref in refs):
            raise Obstacle(f"gives an integer counter to {call.op}", line)
        results = []
        for ref in targets:
            dtype = torch.float32 if ref.dtype in _AS_FLOATS else ref.dtype
            name, size = str(dtype).removeprefix("torch."), math.prod(ref.shape)
            buffer = Buffer(self.writer, size, dtype=name, itemsize=dtype.itemsize)
            results.append(buffer.view(ref.shape, View(buffer, 0, ref.shape, ref.strides).order))
        operands = [*results, *map(self._raw, refs)]
        operation = Operation("torch", (), operands, writes=[view.buffer for view in results])
        operation.is_kept = is_random(call.op) or not results
        operation.bind = partial(
            bind_call,
            call,
            [view[1:] for view in operands],
            [view.buffer.dtype for view in operands],
        )
        self.writer.add(operation)
        self.fallbacks.append(Fallback(call.op._schema.name.removeprefix("aten::"), line))
        for ref, view in zip(targets, results, strict=True):
            if view.size:
                self._check_integers(view, ref.dtype in _INTEGERS)
                (self._write if ref in call.written else self._bind)(ref, view)


def _suits_rules(name: str, call: Call, refs: list[Ref], targets: list[Ref]) -> bool:
    if name not in POINTWISE and name not in SHAPED:
        return False
    dtypes = {each.dtype for each in (*refs, *targets)}
    if name.startswith("bitwise") and dtypes != {torch.bool}:
        return False
    if not _has_small_integers(call, refs) or (
        name == "pow" and targets[0].dtype != torch.float32 and refs[1:]
    ):
        return False
    if call.kwargs.get("dtype") not in (None, torch.float32) and name in ("sum", "cumsum"):
        return False
    may_be_empty = name in ("cat", "slice_backward") or name.startswith(
        ("new_", "native_batch_norm", "log_sigmoid")
    )
    return dtypes.issubset(_AS_FLOATS) and (may_be_empty or all(all(each.shape) for each in refs))


def _has_small_integers(call: Call, refs: list[Ref]) -> bool:
    """Whether floats would compute on its integers as torch does, which wraps bytes around."""
    dtypes = {each.dtype for each in refs}
    if torch.float32 in dtypes or not dtypes or torch.Tag.pointwise not in call.op.tags:
        return True
    numbers = [each for each in (*call.args, *call.kwargs.values()) if type(each) is int]
    if torch.uint8 in dtypes:
        return dtypes <= {torch.uint8, torch.bool} and all(0 <= each < 256 for each in numbers)
    return all(abs(each) <= LARGEST_INTEGER for each in numbers)


def _covers(ref: Ref, size: int) -> bool:
    """Whether a tensor is all of its storage, each entry once."""
    order = sorted(range(len(ref.shape)), key=lambda axis: -ref.strides[axis])
    pairs = zip(ref.shape, ref.strides, dense_strides(ref.shape, order), strict=True)
    return math.prod(ref.shape) == size and all(n == 1 or a == b for n, a, b in pairs)


def _within(contents: _Contents, ref: Ref) -> View | None:
    """Find a tensor in a value of another layout, if its axes are stretches of the value's."""
    value, strides = contents
    if ref.strides == strides and ref.shape == value.shape:
        return value
    axes = {stride: axis for axis, stride in enumerate(strides) if value.shape[axis] > 1}
    starts = {axis: ref.offset // stride % value.shape[axis] for stride, axis in axes.items()}
    found = []
    for size, stride in zip(ref.shape, ref.strides, strict=True):
        if size <= 1 or not stride:
            found.append(0)
        elif (axis := axes.pop(stride, None)) is None or starts[axis] + size > value.shape[axis]:
            return None
        else:
            found.append(value.strides[axis])
    return value.strided(
        ref.shape, found, sum(value.strides[axis] * n for axis, n in starts.items())
    )
