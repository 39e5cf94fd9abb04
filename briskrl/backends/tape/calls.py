"""Note the torch functions that a step's code calls, and later see whether it calls them again.

That is the check: the same functions, on the same tensors and with the same constants, make the
same tape. It is exact, and it holds wherever the code keeps its state. It usually computes nothing,
since each call is answered with a stand-in for what it returned before.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from briskrl.backends.tape.numbers import Numbers, Traced
from briskrl.backends.tape.obstacles import Obstacle, caller_of, is_library, module_of, users_line
from briskrl.backends.tape.operations import Operations, Ref
from briskrl.backends.tape.plain_forms import call_plainly
from briskrl.backends.tape.reads import Item, asserted_outcome, read_item

Test = Callable[[Any], bool]
Tensors = Mapping[str, Tensor]


class _Call(NamedTuple):
    function: Callable[..., object]
    has_grad: bool
    tests: list[Test]  # of the arguments, the named ones last
    names: tuple[str, ...]
    result: Any  # with a stand-in for each tensor
    is_answered: bool  # whether it is never called again, since it reads a value
    has_tensors: bool


class Calls(TorchFunctionMode):
    """Notes each call that is made while it is active.

    Attributes:
        computes: whether a check must really make the calls.
        has_assertions: whether the user's code may raise on some batch.
    """

    def __init__(self, operations: Operations, numbers: Numbers, inputs: Tensors) -> None:
        super().__init__()
        self.computes = self.has_assertions = False
        self._operations, self._numbers = operations, numbers
        self._calls: list[_Call] = []
        self._settings, self._has_grad = _global_settings(), torch.is_grad_enabled()
        self._stand_ins: dict[int, Tensor] = {}  # by the id of a tensor that the step has made
        self._alive: list[Tensor] = []  # those tensors, so that no other gets the id
        self._inputs = {name: self._stand_in(each) for name, each in inputs.items()}
        self._outputs: Test = bool

    # Recording

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: dict | None = None
    ) -> object:
        kwargs, has_grad = kwargs or {}, torch.is_grad_enabled()
        with unobserved():
            given = [*args, *kwargs.values()]
            tensors = [each for each in tree_leaves(given) if isinstance(each, Tensor)]
            outside = [each for each in tensors if not self.has_made(each)]
            tests = list(map(self._test_for, given))
        is_answered = function in (Tensor.item, Tensor.__bool__)
        with self._operations.within_call(function, tensors):
            result = self._perform(function, args, kwargs)
        with unobserved():
            made = [each for each in tree_leaves(result) if type(each) is Tensor]
            if any(x.grad_fn for x in outside) and any(x.requires_grad for x in made):
                raise Obstacle("uses a tensor whose gradient leads outside the step")
            noted = self._note_result(result, given, outside)
            has_tensors = bool(tensors or made)
            call = _Call(function, has_grad, tests, (*kwargs,), noted, is_answered, has_tensors)
            self._calls.append(call)
        return result

    def _perform(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if function is Tensor.item and not _is_asked_by_library():
            return read_item(args[0])
        if function is Tensor.__bool__ and args[0].is_cpu and args[0].numel() == 1:
            outcome = asserted_outcome(caller_of(__name__))
            if outcome is not None and not _is_asked_by_library():
                self._operations.require(args[0] != 0 if outcome else args[0] == 0)
                self.has_assertions = True
                return outcome
        return call_plainly(function, args, kwargs)

    def has_made(self, tensor: Tensor) -> bool:
        return id(tensor) in self._stand_ins

    def _note_result(self, result: Any, given: list[object], outside: list[Tensor]) -> object:
        if type(result) is Item:
            return Item(self._stand_in(result.tensor))
        own = set(map(id, outside))
        for position, each in enumerate(given):
            if each is result and id(each) in own:
                return _Returned(position)
        if any(id(each) in own for each in tree_leaves(result)):
            self.computes = True
        return tree_map_only(Tensor, lambda x: None if id(x) in own else self._stand_in(x), result)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._stand_ins:
            with torch._C._DisableTorchDispatch():
                self._stand_ins[id(tensor)] = torch.empty(0)
            self._alive.append(tensor)
        return self._stand_ins[id(tensor)]

    def _test_for(self, value: Any) -> Test:
        if type(value) is Traced:
            return partial(_is_followed, self._numbers, value.position)
        if isinstance(value, Tensor):
            return self._test_for_tensor(value)
        if isinstance(value, list | tuple):
            return partial(_has_items, list(map(self._test_for, value)))
        if isinstance(value, slice):
            tests = list(map(self._test_for, (value.start, value.stop, value.step)))
            return lambda x: type(x) is slice and _has_items(tests, (x.start, x.stop, x.step))
        if isinstance(value, dict):
            items = self._test_for(list(value.items()))
            return lambda x: isinstance(x, dict) and items(list(x.items()))
        if isinstance(value, np.ndarray):
            return partial(_has_contents, _contents(value))
        if callable(value) and not isinstance(value, type):  # a hook. Its calls are noted too
            return callable
        return partial(_is_equal, value)

    def _test_for_tensor(self, tensor: Tensor) -> Test:
        if self.has_made(tensor):
            return partial(_is_made, self._stand_ins, self._stand_ins[id(tensor)])
        operations, tensor = self._operations, _unwrapped(tensor)
        ref = operations.refer(tensor)
        if ref.storage in operations.outside:
            return partial(_is_outside, operations, ref, _gradient_of(tensor))
        if ref.storage in operations.constants:
            contents = _contents(tensor.detach().numpy())
            return lambda x: isinstance(x, Tensor) and _has_contents(contents, x.detach().numpy())
        self.computes = True  # autograd or a constructor has made it, and no function
        return lambda x: isinstance(x, Tensor) and _unwrapped(x).shape == ref.shape

    def __len__(self) -> int:
        return len(self._calls)

    def shorten(self, count: int, computes: bool) -> None:
        """Leave out the calls after so many."""
        del self._calls[count:]
        self.computes = computes

    def finish(self, outputs: Tensors) -> None:
        self._outputs = self._test_for(dict(outputs))
        self.forget()

    def forget(self) -> None:
        self._alive.clear()
        self._stand_ins.clear()

    # Checking

    def has_same_settings(self) -> bool:
        return _global_settings() == self._settings

    def difference(self, step: Callable[[Tensors], Tensors], inputs: Tensors) -> str | None:
        """Run the step's code. Say where it first does something else, if it does."""
        if not self.has_same_settings():
            return "one of torch's global settings has changed"
        repeat = _Repeat(self._calls, self._stand_ins, self._alive, self.computes)
        given = {k: x.clone() for k, x in inputs.items()} if self.computes else self._inputs
        for name, stand_in in self._inputs.items():
            repeat.adopt(stand_in, given[name])
        try:
            with torch.set_grad_enabled(self._has_grad), repeat:  # whoever asks for the check
                outputs = step(given)
            if next(repeat.calls, None) or not self._outputs(outputs):
                return repeat.difference or "it makes other results than when it was recorded"
        except (Exception, Obstacle) as error:  # if it is the step's own, PyTorch will meet it too
            return repeat.difference or f"it raised {error!r}"
        finally:
            self.forget()
        return repeat.difference


class _Repeat(TorchFunctionMode):
    """Lets through only the calls that were noted, so a check never does more than a recording."""

    def __init__(
        self, calls: list[_Call], stand_ins: dict[int, Tensor], alive: list[Tensor], computes: bool
    ) -> None:
        super().__init__()
        self.calls, self._stand_ins, self._alive = iter(calls), stand_ins, alive
        self._computes = computes
        self.difference: str | None = None

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: dict | None = None
    ) -> object:
        call = next(self.calls, None)
        given = (*args, *kwargs.values()) if kwargs else args
        if (
            call is None
            or call.function != function
            or call.has_grad != torch.is_grad_enabled()
            or call.names != (tuple(kwargs) if kwargs else ())
            or not _has_items(call.tests, given)
        ):
            self.difference = self.difference or (
                f"{users_line() or 'it'} computes something else than when it was recorded"
            )
            raise Obstacle("differs")
        result = call.result
        if type(result) is Item:
            tensor = read_item(args[0]).tensor if self._computes else result.tensor
            self.adopt(result.tensor, tensor)
            return Item(tensor)
        if call.is_answered:
            return result
        if self._computes or not call.has_tensors:
            found = function(*args, **(kwargs or {}))
            self.adopt(result, found)
            return found
        if type(result) is _Returned:
            return given[result.position]
        self.adopt(result, result)
        return result

    def adopt(self, stand_in: Any, found: Any) -> None:
        if type(stand_in) is Tensor:
            self._stand_ins[id(found)] = stand_in
            self._alive.append(found)
        elif isinstance(stand_in, list | tuple):
            for pair in zip(stand_in, found, strict=True):
                self.adopt(*pair)


@dataclass
class _Returned:
    """The result of a call that gives back one of its arguments."""

    position: int


def _is_made(stand_ins: dict[int, Tensor], stand_in: Tensor, value: object) -> bool:
    return stand_ins.get(id(value)) is stand_in


def _is_outside(operations: Operations, ref: Ref, gradient: object, value: object) -> bool:
    if type(value) not in (Tensor, torch.nn.Parameter):
        return False
    tensor = _unwrapped(value)  # type: ignore[arg-type]
    start = operations.outside[ref.storage].data_ptr() + ref.offset * ref.dtype.itemsize
    return (
        (tensor.data_ptr() == start or not tensor.numel())
        and (tensor.shape, tensor.stride(), tensor.dtype) == ref[2:]
        and _gradient_of(tensor) == gradient
    )


def _gradient_of(tensor: Tensor) -> object:
    """Return what decides where a tensor's gradient goes."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return tensor.requires_grad and [list(each or ()) for each in hooks]


def _is_followed(numbers: Numbers, position: int, value: object) -> bool:
    return isinstance(value, int | float) and value == numbers.values[position]


def _is_equal(before: object, value: object) -> bool:
    if value is before or type(value) is not type(before):
        return value is before
    return value == before or repr(value) == repr(before) == "nan"


def _has_items(tests: list[Test], items: Any) -> bool:
    if not isinstance(items, list | tuple) or len(items) != len(tests):
        return False
    for test, item in zip(tests, items):  # noqa: B905, SIM110 (twice as fast as `all`)
        if not test(item):
            return False
    return True


def _contents(array: np.ndarray) -> object:
    return array.shape, array.dtype, array.tobytes()


def _has_contents(contents: object, value: object) -> bool:
    return isinstance(value, np.ndarray) and _contents(value) == contents


def _unwrapped(tensor: Tensor) -> Tensor:
    """Return the tensor that `torch.func` has wrapped, or this one."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def _global_settings() -> object:
    return torch.get_default_dtype(), torch.is_autocast_enabled("cpu")


def _is_asked_by_library() -> bool:
    return is_library(module_of(caller_of(__name__)))


@contextmanager
def unobserved() -> Iterator[None]:
    observer = sys.getprofile()
    sys.setprofile(None)
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    finally:
        sys.setprofile(observer)
