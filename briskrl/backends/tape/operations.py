"""Note the ATen operations that a step performs, with where each tensor lies in memory.

A view needs no operation: it is another offset and other strides in the same storage.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from briskrl.backends.tape.obstacles import Obstacle, is_library, module_of, users_line
from briskrl.backends.tape.reads import READS_A_VALUE
from briskrl.devices import CPU, generator_states, restore_generators
from briskrl.state import State

aten = torch.ops.aten
MASK_DTYPES = (torch.bool, torch.uint8)  # an index of these types is a mask
_INDICES = (torch.int32, torch.int64)
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
_VALUE_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_MOVES_MEMORY = ("set_", "resize_", "resize_as_")
# What a constructor, or autograd, dispatches without a torch function.
_OUTSIDE_CALLS = (aten.empty.memory_format,)
# Functions that take only a shape or a type from their further tensors, or return them as they are.
_IGNORE_VALUES = ("_as", "to", "type", "result_type", "broadcast_tensors", "is_same_size")
_STATISTICS = ("running_mean", "running_var")  # batch norm writes them, and does not say so


class Ref(NamedTuple):
    """A tensor, without its values."""

    storage: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Call(NamedTuple):
    op: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[Ref | None]
    written: list[Ref]  # the arguments that it changes

    def argument_refs(self) -> list[Ref]:
        return refs_in([self.args, list(self.kwargs.values())])

    def run(self, tensor_of: Callable[[Ref], Tensor]) -> Sequence[Any]:
        """Issue it again, and return its results."""
        named = {name: map_refs(tensor_of, each) for name, each in self.kwargs.items()}
        returned = self.op(*map_refs(tensor_of, self.args), **named)
        return returned if isinstance(returned, list | tuple) else [returned]


def map_refs(function: Callable[[Ref], object], value: Any) -> Any:
    """Replace each tensor in a recorded argument."""
    if isinstance(value, Ref):
        return function(value)
    return [map_refs(function, each) for each in value] if isinstance(value, list) else value


def refs_in(value: object) -> list[Ref]:
    """Return the tensors in a recorded argument, which may be a nested list."""
    if isinstance(value, Ref):
        return [value]
    return [ref for each in value for ref in refs_in(each)] if isinstance(value, list) else []


@cache
def _written_arguments(op: OpOverload) -> list[tuple[int, str]]:
    schema = op._schema
    if schema.name.removeprefix("aten::") in _MOVES_MEMORY or any(
        x.is_out and x.name != "out" for x in schema.arguments
    ):
        raise Obstacle(f"calls {op}, which may move a tensor's memory")
    if torch.Tag.inplace_view in op.tags:
        return []
    return [
        (position, each.name)
        for position, each in enumerate(schema.arguments)
        if (each.alias_info and each.alias_info.is_write)
        or (each.name in _STATISTICS and "backward" not in schema.name)
    ]


@cache
def is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


@cache
def _depends_on_values(op: OpOverload) -> bool:
    return not _VALUE_TAGS.isdisjoint(op.tags)


def _is_validation() -> bool:
    """Whether a value is asked for by torch.distributions, which then raises if it is false."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_library(module_of(frame)):
        if module_of(frame) == "torch.distributions.distribution":
            return True
        frame = frame.f_back
    return False


def storage_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Operations(TorchDispatchMode):
    """Records each ATen call that is made while it is active, and can undo their effects.

    Attributes:
        device: of every tensor.
        outside: the storages that were there before the step, by number.
        constants: the contents of those that the step made from Python's or NumPy's numbers.
        backups: what outside storages held before the step wrote to them.
    """

    def __init__(self, device: torch.device = CPU) -> None:
        super().__init__()
        self.device = device
        self.calls: list[Call] = []
        self.lines: list[str | None] = []
        self.dtypes: list[torch.dtype] = []
        self.sizes: list[int] = []
        self.outside: dict[int, torch.UntypedStorage] = {}
        self.constants: dict[int, bytes] = {}
        self.backups: dict[int, Tensor] = {}
        self.generator_state: State | None = None
        self.is_in_call = False  # of a torch function, or of the backward pass
        self._numbers: dict[StorageWeakRef, int] = {}
        self._used: set[int] = set()  # the storages that this call has given to operations

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, for two seconds

    def number_of(self, tensor: Tensor) -> int | None:
        return self._numbers.get(StorageWeakRef(tensor.untyped_storage()))

    def refer(self, tensor: Tensor, is_new: bool = False) -> Ref:
        if (
            type(tensor) not in (Tensor, torch.nn.Parameter)
            or tensor.device != self.device
            or tensor.layout != torch.strided
            or tensor.is_complex()
        ):
            where = "the CPU" if self.device == CPU else "the device"
            raise Obstacle(f"uses a tensor that is not a plain, real one on {where}")
        storage = tensor.untyped_storage()
        number = self._numbers.setdefault(StorageWeakRef(storage), len(self.sizes))
        if number == len(self.sizes):
            self.sizes.append(storage.nbytes() // tensor.itemsize)
            self.dtypes.append(tensor.dtype)
            if not is_new:
                self.outside[number] = storage
        if tensor.dtype != self.dtypes[number]:
            raise Obstacle("reads a tensor's bytes as another type")
        return Ref(
            number, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype
        )

    @contextmanager
    def within_call(self, function: object, tensors: list[Tensor]) -> Iterator[None]:
        """Refuse a function that reads indices or lengths by itself, as `tensor_split` does."""
        was_in_call, self.is_in_call, self._used = self.is_in_call, True, set()
        try:
            yield
        finally:
            self.is_in_call = was_in_call
        if not getattr(function, "__name__", "").endswith(_IGNORE_VALUES):
            for each in tensors[1:]:
                is_index = each.dtype in _INDICES and each.numel() and not _is_wrapped(each)
                if is_index and self.number_of(each) not in self._used:
                    raise Obstacle(READS_A_VALUE)

    def require(self, condition: Tensor) -> None:
        """Leave to PyTorch any batch for which this is false."""
        self._note(Call(aten._assert_async.default, [self.refer(condition)], {}, [], []))

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            ref = self.refer(value)
            self._used.add(ref.storage)
            return ref
        if isinstance(value, torch.Generator):
            raise Obstacle("draws from a generator of its own")
        return [self._encode(each) for each in value] if isinstance(value, list | tuple) else value

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict | None = None
    ) -> object:
        observer = sys.getprofile()
        sys.setprofile(None)
        try:
            with torch._C.DisableTorchFunction():
                return self._perform(op, args, kwargs or {})
        finally:
            sys.setprofile(observer)

    def _perform(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if op is aten.lift_fresh.default and self.number_of(args[0]) is None:
            number = self.refer(args[0], is_new=True).storage
            self.constants[number] = bytes(
                storage_bytes(args[0].untyped_storage()).cpu().clone().numpy()
            )
        given = self._encode(args), {name: self._encode(each) for name, each in kwargs.items()}
        if op.is_view:
            result = op(*args, **kwargs)
            if isinstance(result, Tensor) and self.number_of(result) is None:
                with self:  # it has copied, as `to` may. Only autograd would have split it up
                    return op.decompose(*args, **kwargs)
            if op is not aten.view.dtype:
                return result
            self.refer(result)  # which refuses a view of another type
            return result
        if not self.is_in_call and op not in _OUTSIDE_CALLS and op.namespace != "profiler":
            raise Obstacle("calls compiled code, such as TorchScript, which cannot be checked")
        if op is aten._local_scalar_dense.default and _is_validation():
            self.require(args[0])
            return True
        if _depends_on_values(op) and not _indexes_by_number(op, args):
            is_shape = torch.Tag.dynamic_output_shape in op.tags
            raise Obstacle("makes a shape that depends on values" if is_shape else READS_A_VALUE)
        changed = [
            given[0][n] if n < len(args) else given[1].get(name)
            for n, name in _written_arguments(op)
        ]
        if op is aten.native_batch_norm.default and not args[5]:  # it is not training
            changed = []
        written = [
            each
            for group in changed
            for each in (group if isinstance(group, list) else [group])
            if each
        ]
        for ref in written:
            if ref.storage in self.outside and ref.storage not in self.backups:
                self.backups[ref.storage] = storage_bytes(self.outside[ref.storage]).clone()
        if is_random(op) and self.generator_state is None:
            self.generator_state = generator_states()
        known = len(self.sizes)
        result = op(*args, **kwargs)
        if "out" in kwargs and self._encode(kwargs["out"]) != given[1]["out"]:
            raise Obstacle("gives a tensor of another shape as `out`")
        returned = result if isinstance(result, list | tuple) else [result]
        if not all(each is None or isinstance(each, Tensor) for each in returned):
            if written or is_random(op):
                raise Obstacle(f"calls {op}, which returns no tensor")
            return result  # it asks about shapes, or marks a span for the profiler
        results = [None if each is None else self.refer(each, is_new=True) for each in returned]
        if written or len(self.sizes) > known or result is None:
            self._note(
                Call(
                    op,
                    *given,
                    [each if each and each.storage >= known else None for each in results],
                    written,
                )
            )
        return result

    def _note(self, call: Call) -> None:
        self.calls.append(call)
        self.lines.append(users_line())

    def undo(self) -> None:
        for number, backup in self.backups.items():
            storage_bytes(self.outside[number]).copy_(backup)
        if self.generator_state is not None:
            restore_generators(self.generator_state)

    def back_up_again(self) -> None:
        """Have `undo` lead back to the present, from a further run of the same operations."""
        for number, backup in self.backups.items():
            backup.copy_(storage_bytes(self.outside[number]))
        if self.generator_state is not None:
            self.generator_state = generator_states()


def _indexes_by_number(op: OpOverload, args: Sequence[Any]) -> bool:
    return op is aten.index.Tensor and all(x is None or x.dtype not in MASK_DTYPES for x in args[1])
