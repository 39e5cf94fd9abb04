"""Lay out a simulator's observations, and decode its actions, without leaving its device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from briskrl.devices import to_device
from briskrl.errors import UserError
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.parts import Part
from briskrl.spaces.tree import Space, assemble, choices, pick

Tensors = dict[str, Tensor]


class TensorLayout:
    """Does for tensors what `Layout` does for arrays.

    Reading a value would wait for the device, so an invalid one is noted in `faults`, not raised.

    Args:
        device: where the fields are.
        action_device: where the simulator wants its actions.

    Attributes:
        faults: error messages, each with a flag for whether it applies. The caller checks them
            when it next waits for the device.
    """

    def __init__(self, layout: Layout, device: torch.device, action_device: torch.device) -> None:
        self._layout, self._device, self._action_device = layout, device, action_device
        self._digits = {
            path: [
                to_device(np.asarray(each, np.int64), device)
                for each in (x.lowest, x.counts, x.entries, x.places, x.sizes, x.positions)
            ]
            for path, x in layout.observations.digits.items()
        }
        self._decoders = [
            self._decoder(leaf, columns) for leaf, columns in layout.actions.leaf_columns()
        ]
        self.faults: dict[str, Tensor] = {}

    def write(self, fields: Tensors, observations: object, checked: Tensor | None = None) -> None:
        """Fill one step's fields, all but the mask and the previous action.

        Args:
            checked: the rows whose values must be valid. If None, all.
        """
        for part in self._layout.observations.parts:
            value, field = self._read(part, observations, len(fields[part.field])), part.field
            if field == "vector":
                fields[field][:, part.columns] = value.reshape(len(value), -1)
            elif field == "index":
                fields[field][:, part.columns] = self._positions(part, value, checked)
            else:
                if value.is_floating_point() and not fields[field].is_floating_point():
                    message = f"{part.name} has fractions, and its space says uint8."
                    self._note(message, value != value.round(), checked)
                fields[field].copy_(value)

    def _read(self, part: Part, observations: object, count: int) -> Tensor:
        shape = (count, *(part.space.shape or ()))
        try:
            value = self.on_device(pick(observations, part.path))
        except (KeyError, IndexError, TypeError, ValueError):
            raise UserError(f"{part.name} is missing; its space is {part.space}.") from None
        if [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
            raise UserError(
                f"{part.name} has shape {tuple(value.shape)}, but its space says {shape}."
            )
        return value.reshape(shape)

    def on_device(self, value: Any) -> Tensor:
        return to_device(value, self._device).detach()

    def _positions(self, part: Part, value: Tensor, checked: Tensor | None) -> Tensor:
        lowest, choices, entries, places, sizes, positions = self._digits[part.path]
        numbers = value.reshape(len(value), -1) - lowest
        is_outside = (numbers < 0) | (numbers >= choices) | (numbers != numbers.long())
        self._note(f"{part.name} is outside {part.space}.", is_outside, checked)
        return positions + numbers.long()[:, entries] // places % sizes

    def write_mask(self, field: Tensor, mask: object, checked: Tensor | None) -> None:
        """A row with no legal choice gets all of them. That is a fault only in `checked` rows."""
        legal, actions = self.on_device(mask).reshape(len(field), -1) != 0, self._layout.actions
        if legal.shape != field.shape:
            raise UserError(
                f"the {MASK_KEY} has {legal.shape[1]} entries, but {actions.space} has"
                f" {actions.logits} choices."
            )
        heads = legal.split(list(actions.categories), dim=1)
        is_stuck = ~torch.stack([head.any(dim=1) for head in heads]).all(dim=0)
        message = "the action mask leaves no legal action, and the episode goes on."
        self._note(message, is_stuck, checked)
        field.copy_(legal | is_stuck[:, None])

    def _note(self, message: str, is_faulty: Tensor, checked: Tensor | None) -> None:
        rows = is_faulty.reshape(len(is_faulty), -1).any(dim=1)
        found = (rows if checked is None else rows & checked).any()
        self.faults[message] = found | self.faults[message] if message in self.faults else found

    def decode(self, rows: Tensor) -> object:
        """As `ActionLayout.decode_batch`."""
        parts = (decode(rows).to(self._action_device) for decode in self._decoders)
        return assemble(self._layout.action_space, parts)

    def _decoder(self, space: Space, columns: slice) -> Callable[[Tensor], Tensor]:
        shape, dtype = (-1, *(space.shape or ())), getattr(torch, np.dtype(space.dtype).name)
        if not isinstance(space, spaces.Box):
            lowest = self.on_device(found[1] if (found := choices(space)) else 0)
            return lambda rows: (rows[:, columns].long() + lowest).to(dtype).reshape(shape)
        low, high = (self.on_device(end.flatten()) for end in (space.low, space.high))

        def decode(rows: Tensor) -> Tensor:
            values = rows[:, columns] if dtype.is_floating_point else rows[:, columns].round()
            return values.clamp(low, high).to(dtype).reshape(shape)

        return decode
