"""Move a module's parameters into one flat array, of which they become views."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from briskrl.backends.fused.pointers import LINE, aligned


class FlatParameters:
    """The weights and the gradient, which torch and the kernels both see."""

    def __init__(self, module: nn.Module) -> None:
        self.parameters = list(module.parameters())
        ends = np.cumsum([-(-p.numel() // LINE) * LINE for p in self.parameters]).tolist()
        self.size = ends[-1]
        self.starts = dict(zip(self.parameters, [0, *ends[:-1]], strict=True))
        self.weights, self.transposed, self.gradient = self.zeros(), self.zeros(), self.zeros()
        self._views = list(zip(self.views(self.weights), self.views(self.gradient), strict=True))
        self.adopt()

    def adopt(self) -> None:
        """Take in any parameter whose memory has been replaced, as by `parameter.data = ...`."""
        for parameter, (weight, gradient) in zip(self.parameters, self._views, strict=True):
            if parameter.data_ptr() != weight.data_ptr():
                parameter.data = weight.copy_(parameter.detach())
            if parameter.grad is not gradient:
                parameter.grad = gradient

    def zeros(self) -> np.ndarray:
        return aligned(self.size)

    def part(self, array: np.ndarray, parameter: Tensor | None) -> np.ndarray:
        """Return the parameter's part of a flat array, in its shape. Empty for None."""
        if parameter is None:
            return array[:0]
        start = self.starts[parameter]  # type: ignore[index]
        return array[start : start + parameter.numel()].reshape(parameter.shape)

    def views(self, array: np.ndarray) -> list[Tensor]:
        return [torch.from_numpy(self.part(array, parameter)) for parameter in self.parameters]

    def spans(self, parameters: list[Tensor]) -> list[slice]:
        """Return the fewest slices of a flat array that cover these parameters and no others."""
        chosen, spans = set(map(id, parameters)), [slice(0, 0)]
        bounds = pairwise([*self.starts.values(), self.size])
        for parameter, (start, stop) in zip(self.parameters, bounds, strict=True):
            if id(parameter) in chosen:
                spans.append(slice(spans.pop().start if spans[-1].stop == start else start, stop))
        return [span for span in spans if span.stop]
