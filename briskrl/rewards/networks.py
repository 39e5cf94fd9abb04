"""What the built-in reward models make of an observation."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from briskrl.errors import UserError
from briskrl.networks.images import ImageEncoder
from briskrl.networks.layers import mlp, one_hot
from briskrl.spaces.observations import ObservationLayout, match_keys
from briskrl.spaces.parts import Part, name_of

_WORD_BINS = 256
_LARGEST_FLAT_IMAGE = 2048  # entries. A larger one goes through convolutions


def chosen_parts(layout: ObservationLayout, keys: Sequence[str], setting: str) -> list[Part]:
    """Return the parts under these dotted keys; with none, all."""
    paths = [part.path for part in layout.every_part]
    chosen = match_keys(keys, paths, setting)
    for each in layout.structures:
        if each.path in chosen or not keys:
            raise UserError(
                f"This reward model needs observations of a fixed size, and the"
                f" {name_of(each.path)} is a {type(each.space).__name__}. Name the other parts in"
                f" {setting}."
            )
    return [part for part in layout.parts if part.path in chosen or not keys]


class Inputs:
    """Turns some parts of an observation into floats, a tensor for each. It has no weights.

    Bytes lie in [0, 1], choices are one-hot, and a text is the set of its words, hashed.
    """

    def __init__(self, layout: ObservationLayout, parts: Sequence[Part]) -> None:
        self._layout, self.parts = layout, list(parts)
        self.fields = list(dict.fromkeys(part.field for part in parts))
        self._brightest = {
            part.path: max(1, int(np.max(getattr(part.space, "high", 1))))
            for part in parts
            if part.space.dtype == np.uint8 and part.field != "index"
        }
        example = {name: torch.from_numpy(x) for name, x in layout.allocate(1).items()}
        for part in (part for part in parts if part.field == "index"):
            example["index"][:, part.columns] = layout.one_hot_columns(part).start
        self.shapes = [tuple(each.shape[1:]) for each in self(example)]

    def __call__(self, fields: Mapping[str, Tensor]) -> list[Tensor]:
        return [self._read(part, fields[part.field]) for part in self.parts]

    def _read(self, part: Part, field: Tensor) -> Tensor:
        if part.field == "index":
            columns = self._layout.one_hot_columns(part)
            # A replay buffer's unwritten slots are read too, and hold 0.
            places = (field[:, part.columns] - columns.start).clamp(min=0)
            return one_hot(places, columns.stop - columns.start)
        if part.field == "text":
            return one_hot(field[:, part.columns] % _WORD_BINS, _WORD_BINS)
        values = field[:, part.columns] if part.field == "vector" else field.float()
        if math.prod(values.shape[1:]) <= _LARGEST_FLAT_IMAGE:
            values = values.flatten(1)
        return values / self._brightest[part.path] if part.path in self._brightest else values


class Network(nn.Module):
    """An MLP on several tensors, of which each picture first goes through convolutions."""

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], widths: Sequence[int], outputs: int
    ) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(
            ImageEncoder("auto", shape, None) if len(shape) > 1 else nn.Identity()
            for shape in shapes
        )
        pairs = zip(self.encoders, shapes, strict=True)
        inputs = sum(x.size if isinstance(x, ImageEncoder) else shape[0] for x, shape in pairs)
        self.layers = mlp(inputs, widths, outputs, "relu", 1.0)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        features = [encoder(x) for encoder, x in zip(self.encoders, inputs, strict=True)]
        outputs: Tensor = self.layers(torch.cat(features, dim=1))
        return outputs
