"""Further data for each step, by name: the numbers of `step_infos`, and a method's own tensors."""

from collections.abc import Callable, MutableMapping
from typing import Any, Self

import torch
from torch import Tensor

from briskrl.devices import to_device
from briskrl.errors import UserError, did_you_mean


class MissingExtra(UserError):
    """Its message is made late, since a step that is being recorded cannot search for a name."""

    def __str__(self) -> str:
        name, present, cause = self.args
        if cause:
            return f"There is no extras[{name!r}], since {cause}."
        return (
            f"There is no extras[{name!r}].{did_you_mean(str(name), present)} List it in"
            f" step_infos, or set rollouts.extras[{name!r}] before it is read."
        )


class Extras(dict[str, Tensor]):
    """Tensors by name. `withheld` says why a name that may be expected is not among them."""

    def __init__(self) -> None:
        self.withheld: dict[str, str] = {}

    def __missing__(self, name: str) -> Tensor:
        raise MissingExtra(name, list(self), self.withheld.get(name))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Extras":
        result = Extras()
        result.update({name: function(tensor) for name, tensor in self.items()})
        result.withheld = self.withheld
        return result

    def withhold(self, cause: str) -> None:
        """Remove them all, where nothing would fill them."""
        self.withheld |= dict.fromkeys(self, cause)
        self.clear()


class RolloutExtras(Extras):
    """What is assigned is copied, and a name keeps its memory, which a recorded step reads."""

    def __init__(self, steps: int, num_envs: int, device: torch.device) -> None:
        super().__init__()
        self._shape, self._device = (steps, num_envs), device

    def __setitem__(self, name: str, value: Any) -> None:
        if (shape := tuple(getattr(value, "shape", ())))[:2] != self._shape:
            steps, num_envs = self._shape
            raise UserError(
                f"rollouts.extras[{name!r}] must be a tensor of shape (steps, envs, ...), here"
                f" ({steps}, {num_envs}, ...). It got a {type(value).__name__} of shape {shape}."
            )
        tensor = to_device(value, self._device).detach()
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        # Also if there is memory for it already, of which it may be a view.
        tensor = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        if (held := self.get(name)) is not None and (held.shape, held.dtype) == (shape, dtype):
            held.copy_(tensor)
        else:
            super().__setitem__(name, tensor)

    # A dict's own methods would pass over `__setitem__`.
    update = MutableMapping.update

    def __ior__(self, others: Any) -> Self:  # type: ignore[override, misc]
        self.update(others)
        return self

    def setdefault(self, name: str, default: Any = None) -> Tensor:
        if name not in self:
            self[name] = default
        return self[name]
