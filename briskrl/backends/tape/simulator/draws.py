"""Draw a step's random numbers ahead of it. They are PyTorch's own, in PyTorch's order."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from briskrl.backends.tape.calls import unobserved
from briskrl.backends.tape.obstacles import Obstacle
from briskrl.backends.tape.operations import aten, is_random

_UNIFORM = ("rand", "rand_like", "uniform_")
# How far it draws ahead: in numbers, where one call gives them all, and otherwise in steps. What
# is left over must be drawn again.
_MOST_NUMBERS, _MOST_STEPS = 2**14, 32


class Draw(NamedTuple):
    """One call of a random operation.

    Attributes:
        op: None for numbers between 0 and 1.
        target: the sizes, strides and type of the tensor that it fills or imitates, if any.
    """

    op: OpOverload | None
    size: int
    generator: torch.Generator
    target: tuple[torch.Size, tuple[int, ...], torch.dtype] | None = None
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] | None = None

    def __call__(self) -> Tensor:
        if self.op is None:
            return torch.rand(self.size, generator=self.generator, dtype=torch.float32)
        return self._result().reshape(-1).float()

    def preview(self) -> Tensor:
        """Draw once, and put the generator back."""
        state = self.generator.get_state()
        try:
            return self._result()
        finally:
            self.generator.set_state(state)

    def _result(self) -> Tensor:
        assert self.op is not None
        first = [torch.empty_strided(*self.target[:2], dtype=self.target[2])] if self.target else []
        result: Tensor = self.op(*first, *self.args, **(self.kwargs or {}))
        return result


class Drawn(TorchDispatchMode):
    """Answers each random operation from one row of numbers, or without a row with zeros."""

    def __init__(self, row: Tensor | None) -> None:
        super().__init__()
        self.draws: list[Draw] = []
        self._row, self._used = row, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not is_random(op):
            return op(*args, **kwargs)
        name, generator = op._schema.name.removeprefix("aten::"), kwargs.get("generator")
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if op is aten.bernoulli.default:
            like = torch.empty_like(args[0], memory_format=torch.contiguous_format)
            uniform = self._answer(aten.uniform_.default, [like], {"generator": generator})
            return (uniform < args[0]).float()
        if name == "normal" and tensors and "out" not in kwargs:
            mean, deviation = (*args, 1.0)[:2]
            like = tensors[0].new_empty(torch.broadcast_shapes(*(each.shape for each in tensors)))
            normal = self._answer(aten.normal_.default, [like], {"generator": generator})
            return normal * deviation + mean
        if len(tensors) > name.endswith(("_", "_like")):
            raise Obstacle(f"draws with {name} from a tensor's values. torch.rand would do")
        return self._answer(op, args, kwargs)

    def _answer(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        name = op._schema.name.removeprefix("aten::")
        generator = kwargs.get("generator") or torch.default_generator
        given = args[0] if isinstance(args[0], Tensor) else None
        target = None if given is None else (given.shape, given.stride(), given.dtype)
        rest = args if given is None else args[1:]
        draw = Draw(op, 0, generator, target, rest, kwargs)
        with unobserved():
            model = draw.preview()
        if model.is_floating_point() and model.dtype != torch.float32:
            raise Obstacle(f"draws numbers of {model.dtype}")
        is_plain = name in _UNIFORM and list(model.stride()) == sorted(model.stride())[::-1]
        size = model.numel()
        self.draws.append(Draw(None, size, generator) if is_plain else draw._replace(size=size))
        if self._row is None:
            numbers = torch.zeros(model.shape)
        else:
            numbers = self._row[self._used : self._used + size].view(model.shape)
        self._used += size
        if is_plain and name == "uniform_":
            low, high = list(rest) + [0.0, 1.0][len(rest) :]
            numbers = numbers * (high - low) + low
        if given is None or not name.endswith("_"):
            given = torch.empty_strided(model.shape, model.stride(), dtype=model.dtype)
        return given.copy_(numbers)


class Queue:
    """Rows of numbers, each for one step that makes these draws.

    Attributes:
        used: how many rows have been used. The tape counts them.
    """

    def __init__(self, draws: list[Draw], steps: int) -> None:
        self.draws, width = draws, sum(each.size for each in draws)
        self._generators = list(dict.fromkeys(each.generator for each in draws))
        self._is_uniform = len(self._generators) == 1 and all(each.op is None for each in draws)
        most = math.ceil(_MOST_NUMBERS / max(1, width)) if self._is_uniform else _MOST_STEPS
        self.rows, self.used = torch.zeros(min(steps, most), width), torch.zeros(1)
        self._used, self._states = self.used.numpy(), list[Tensor]()

    @property
    def is_empty(self) -> bool:
        return self._used.item() == len(self.rows)

    def fill(self) -> None:
        self._states = [each.get_state() for each in self._generators]
        self._draw(len(self.rows))
        self._used[0] = 0

    def settle(self) -> None:
        """Leave the generators as if only the rows that were used had been drawn."""
        if not self.is_empty:
            for generator, state in zip(self._generators, self._states, strict=True):
                generator.set_state(state)
            self._draw(int(self._used.item()))
        self._used[0] = 0

    def _draw(self, count: int) -> None:
        if self._is_uniform:
            self.rows[:count].uniform_(generator=self._generators[0])
        else:
            for row in self.rows[:count]:
                torch.cat([draw() for draw in self.draws], out=row)
