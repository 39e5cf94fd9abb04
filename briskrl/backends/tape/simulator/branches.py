"""Take a step down one way through its `if`s, and note what must hold for a batch to go that way.

So `if done.any():` makes two tapes, each of which declines the batches that are the other's.
"""

from collections.abc import Sequence
from functools import partialmethod
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from briskrl.backends.tape.obstacles import Obstacle, caller_of
from briskrl.backends.tape.reads import asserted_outcome

Outcomes = tuple[bool, ...]
_DEPENDS_ON_VALUES = "makes a shape that depends on values"


class _Chosen:
    """What `tensor[mask]` gives. It may be scaled, and assigned under the same mask."""

    def __init__(self, whole: Tensor, mask: Tensor) -> None:
        self.whole, self._mask, self._version = whole, mask, mask._version

    def is_under(self, mask: object) -> bool:
        return mask is self._mask and self._mask._version == self._version

    def _combine(self, name: str, other: object) -> "_Chosen":
        if not (isinstance(other, int | float) and self.is_under(self._mask)):
            self._refuse()
        return _Chosen(getattr(self.whole, name)(other), self._mask)

    def _refuse(self, *_: object) -> NoReturn:
        raise Obstacle(_DEPENDS_ON_VALUES)

    __getattr__ = __getitem__ = __len__ = __bool__ = __eq__ = __ne__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise Obstacle(_DEPENDS_ON_VALUES)


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv"):
    setattr(_Chosen, f"__{_name}__", partialmethod(_Chosen._combine, f"__{_name}__"))


class Way(TorchFunctionMode):
    """Decides each condition on a tensor: as given, and after those as false.

    Attributes:
        outcomes: of the conditions that have been met.
        deviations: for each, a tensor that is true if the batch goes the other way.
    """

    def __init__(self, outcomes: Outcomes) -> None:
        super().__init__()
        self._given, self.outcomes, self.deviations = outcomes, list[bool](), list[Tensor]()

    def others(self) -> list[Outcomes]:
        """Return the ways that leave this one at a condition that was not given."""
        return [(*self.outcomes[:n], True) for n in range(len(self._given), len(self.outcomes))]

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: dict | None = None
    ) -> object:
        if function is Tensor.__bool__ and args[0].numel() == 1:
            return self._decide(args[0], asserted_outcome(caller_of(__name__)))
        if function is Tensor.item and args[0].dtype == torch.bool and args[0].numel() == 1:
            return self._decide(args[0])
        if function in (Tensor.equal, torch.equal) and args[0].shape == args[1].shape:
            return self._decide((args[0] == args[1]).all())
        if function in (Tensor.nonzero, torch.nonzero, torch.where) and len(args) == 1:
            is_tuple = function is torch.where or (kwargs or {}).get("as_tuple")
            if (kwargs or {}).keys() <= {"as_tuple"} and args[0].ndim:
                if self._decide(args[0].any()):
                    raise Obstacle(_DEPENDS_ON_VALUES)
                nothing = torch.zeros(0, args[0].ndim, dtype=torch.int64)
                return nothing.unbind(1) if is_tuple else nothing
        if function is Tensor.__getitem__ and _is_mask_for(*args):
            return _Chosen(args[0].clone(), args[1])
        if function is Tensor.__setitem__ and type(args[2]) is _Chosen:
            _assign(*args)
            return None
        return function(*args, **(kwargs or {}))

    def _decide(self, condition: Tensor, outcome: bool | None = None) -> bool:
        if outcome is None:
            outcome = self._given[len(self.outcomes) :][:1] == (True,)
            self.outcomes.append(outcome)
        self.deviations.append((condition == 0 if outcome else condition != 0).reshape(()))
        return outcome


def _is_mask_for(tensor: Tensor, index: object) -> bool:
    return (
        type(index) is Tensor
        and index.dtype == torch.bool
        and index.shape == tensor.shape[: index.ndim]
    )


def _assign(target: Tensor, mask: Tensor, chosen: _Chosen) -> None:
    source = chosen.whole
    if not chosen.is_under(mask) or (source.shape, source.dtype) != (target.shape, target.dtype):
        raise Obstacle(_DEPENDS_ON_VALUES)
    target.copy_(source.where(mask.reshape(*mask.shape, *[1] * (target.ndim - mask.ndim)), target))
