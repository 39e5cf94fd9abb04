"""Follow Python numbers that change, such as a scheduled coefficient, without recording again.

While a step is recorded, such a number is replaced by one that notes what is computed from it.
Where it meets a tensor it becomes an input of the tape. Wherever else its value matters, as in an
`if`, the recording holds only while that outcome stays the same.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from briskrl.backends.tape.guards import is_number
from briskrl.backends.tape.reach import Entry, is_same

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# The torch functions for which a tensor with no axes gives the bits that a number does.
_TAKE_TENSORS = {"add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "radd", "rmul", "iadd"}
_TAKE_TENSORS |= {"isub", "imul", "itruediv", "idiv", *_COMPARISONS}
_BECOME_FLOATS = (torch.bool, torch.int32, torch.int64)  # beside a float
_CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}


class Numbers:
    """The changing numbers of one recording, and all that it has computed from them.

    Attributes:
        is_pinned: whether the recording has built in a value, and so holds for no other.
    """

    def __init__(self, entries: Sequence[Entry], device: torch.device) -> None:
        self._device, self.is_pinned = device, False
        self.entries = [each for each in entries if is_number(each.now())]
        self._given = [each.now() for each in self.entries]
        self.values: list[Any] = list(self._given)
        self._steps: list[tuple[Callable[..., object], list[int]]] = []
        self._outcomes: dict[int, object] = {}
        self.cells: dict[int, np.ndarray] = {}
        self.tensors: list[torch.Tensor] = []

    @contextmanager
    def traced(self) -> Iterator[None]:
        for position, entry in enumerate(self.entries):
            entry.set(Traced(self, position))
        try:
            yield
        finally:
            for entry, value in zip(self.entries, self._given, strict=True):
                entry.set(value)

    def derive(self, function: Callable[..., object], *arguments: object) -> "Traced":
        positions = []
        for each in arguments:
            if type(each) is not Traced:
                each = self.derive(lambda constant=each: constant)
            positions.append(each.position)
        self.values.append(function(*(self.values[n] for n in positions)))
        self._steps.append((function, positions))
        return Traced(self, len(self.values) - 1)

    def outcome(self, function: Callable[..., object], *arguments: object) -> Any:
        """Return a plain result, which the recording then depends on."""
        position = self.derive(function, *arguments).position
        return self._outcomes.setdefault(position, self.values[position])

    def as_tensor(self, number: "Traced | float") -> torch.Tensor:
        position = self.derive(float, number).position
        self.cells[position] = np.array(self.values[position], np.float32)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self.tensors.append(torch.from_numpy(self.cells[position]).to(self._device))
        return self.tensors[-1]

    def first_change(self) -> Entry | None:
        pairs = zip(self.entries, self._given, strict=True)
        return next((each for each, value in pairs if not is_same(each.now(), value)), None)

    def follow(self) -> bool:
        """Bring the tape's inputs up to date. Return whether the recording still holds."""
        now = [each.now() for each in self.entries]
        if all(map(operator.is_, now, self._given)):
            return True
        if not all(map(is_number, now)):
            return False
        values: list[Any] = list(now)
        try:
            for function, positions in self._steps:
                values.append(function(*(values[n] for n in positions)))
        except (ArithmeticError, TypeError, ValueError):  # the step itself will say why
            return False
        if any(values[position] != outcome for position, outcome in self._outcomes.items()):
            return False
        for position, cell in self.cells.items():
            cell[...] = values[position]
        if self._device.type != "cpu":  # there, a tensor is its cell
            for tensor, cell in zip(self.tensors, self.cells.values(), strict=True):
                tensor.fill_(cell.item())
        self._given, self.values = now, values
        return True


class Traced:
    """Stands for a number. It is no subclass of float, or C functions would read it unseen."""

    def __init__(self, numbers: Numbers, position: int) -> None:
        self.numbers, self.position = numbers, position

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        kind: type = self.numbers.outcome(type, self)
        return kind

    def _plain(self, function: Callable[..., object] = operator.pos) -> Any:
        self.numbers.is_pinned |= function is not bool
        return self.numbers.outcome(function, self)

    def _combine(self, name: str, is_reflected: bool, other: object) -> object:
        if isinstance(other, torch.Tensor):
            return NotImplemented  # it comes back through `__torch_function__`
        function, pair = getattr(operator, name), [self, other]
        if type(other) is not Traced and not isinstance(other, int | float):
            pair[0] = self._plain()
            return function(*(pair[::-1] if is_reflected else pair))
        derive = self.numbers.outcome if name in _COMPARISONS else self.numbers.derive
        return derive(function, *(pair[::-1] if is_reflected else pair))

    def __neg__(self) -> "Traced":
        return self.numbers.derive(operator.neg, self)

    def __abs__(self) -> "Traced":
        return self.numbers.derive(abs, self)

    __bool__, __float__, __int__ = (
        partialmethod(lambda self, f: self._plain(f), f) for f in (bool, float, int)
    )
    __index__, __hash__ = (
        partialmethod(lambda self, f: self._plain(f), f) for f in (operator.index, hash)
    )

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        _: object,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        name, given = function.__name__.strip("_"), (args, kwargs or {})
        leaves = tree_leaves(given)
        numbers = next(each.numbers for each in leaves if type(each) is Traced)
        dtypes = {each.dtype for each in leaves if isinstance(each, torch.Tensor)}
        if all(type(x) is not Traced or isinstance(x, float) for x in leaves):
            dtypes = {torch.float32 if each in _BECOME_FLOATS else each for each in dtypes}
        if dtypes == {torch.float32} and name in _CLAMPS:  # both bounds are tensors, or neither is
            args, named = tree_map_only((Traced, int, float), numbers.as_tensor, given)
        elif dtypes == {torch.float32} and name in _TAKE_TENSORS and not kwargs:
            args, named = tree_map_only(Traced, numbers.as_tensor, given)
        else:
            args, named = tree_map_only(Traced, Traced._plain, given)
        return function(*args, **named)


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(Traced, f"__{_name}__", partialmethod(Traced._combine, _name, False))
for _name in _ARITHMETIC:
    setattr(Traced, f"__r{_name}__", partialmethod(Traced._combine, _name, True))
