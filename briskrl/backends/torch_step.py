"""A gradient step in PyTorch: for any loss, optimiser and device."""

import importlib
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeVar

import torch
from torch import Tensor

from briskrl.backends.gradients import FlatGradient, Owns, as_tensors, parameters_of, step_only
from briskrl.backends.torch_actor import precision
from briskrl.devices import widest_float

Module = TypeVar("Module", bound=torch.nn.Module)
BatchType = TypeVar("BatchType")
SettingsType = TypeVar("SettingsType")


class TorchGradientStep(Generic[Module, BatchType, SettingsType]):
    """See `GradientStep`. On an accelerator, only `pop_statistics` waits for the device.

    Args:
        loss: returns the loss and its statistics, from the module, a batch and the settings.
        bf16: whether the loss runs under autocast.
        compiled: whether the loss goes through `torch.compile`.
        owns: which parameters it changes, if not all.
    """

    def __init__(
        self,
        module: Module,
        loss: Callable[[Module, BatchType, SettingsType], tuple[Tensor, dict[str, Tensor]]],
        optimizer: torch.optim.Optimizer | None = None,
        max_grad_norm: float | None = None,
        bf16: bool = False,
        compiled: bool = False,
        *,
        owns: Owns | None = None,
    ) -> None:
        self._module, self._optimizer, self._owns = module, optimizer, owns
        self._max_grad_norm = max_grad_norm or math.inf
        self._device = next(module.parameters()).device
        self._precision = precision(self._device, bf16)
        self._loss = loss
        self._timing: Callable[[], AbstractContextManager[None]] = nullcontext
        if compiled:
            from briskrl.backends.compiled import CompiledLoss  # the compiler is slow to import

            self._loss = CompiledLoss(loss, self._device)
            self._timing = self._loss.off_the_clock
        if optimizer:
            # Its first step would import this, for 2 seconds of the run's clock.
            importlib.import_module("torch._dynamo")
        self._flat = FlatGradient(parameters_of(module, optimizer, owns))
        self.gradient = self._flat.tensor
        self._history: list[dict[str, Tensor]] = []
        self._norms: list[Tensor] = []

    def _follow_parameters(self) -> None:
        if not self._history:
            self._module.train()
            parameters = parameters_of(self._module, self._optimizer, self._owns)
            if not self._flat.is_for(parameters):
                self._flat = FlatGradient(parameters)
                self.gradient = self._flat.tensor
        self._flat.attach()

    def backward(self, batch: BatchType, settings: SettingsType) -> None:
        self._follow_parameters()
        with self._timing():
            with self._precision:
                loss, statistics = self._loss(self._module, batch, settings)
            self._flat.fill(loss, is_partial=self._owns is not None)
        self._last_loss = loss.detach()
        self._history.append(as_tensors(statistics, loss))

    def latest(self, name: str) -> Tensor | None:
        return self._history[-1].get(name)

    def apply(self) -> None:
        self._flat.adopt()
        self._norms.append(self._clip_and_step(self._last_loss))

    def _clip_and_step(self, loss: Tensor) -> Tensor:
        """Return the gradient's norm."""
        assert self._optimizer is not None
        # The second term makes the norm NaN if the loss is not finite.
        norm = torch.linalg.vector_norm(self.gradient) + 0 * loss
        if self._device.type == "cpu":
            if not math.isfinite(size := norm.item()):
                return norm
            if size + 1e-6 > self._max_grad_norm:
                self.gradient *= self._max_grad_norm / (size + 1e-6)
        else:  # reading the norm would wait for the device, so a non-finite gradient becomes 0
            self.gradient *= (self._max_grad_norm / (norm + 1e-6)).clamp(max=1)
            self.gradient.masked_fill_(~norm.isfinite(), 0)
        step_only(self._optimizer, self._flat.parameters)
        return norm

    def pop_statistics(self) -> dict[str, float]:
        history, norms, self._history, self._norms = self._history, self._norms, [], []
        self._module.eval()
        if not history:
            return {}
        names = dict.fromkeys(name for each in history for name in each)
        series = {name: [each[name] for each in history if name in each] for name in names}
        if norms:
            series["grad_norm"] = norms
        wide = widest_float(self._device)
        means = torch.stack([torch.stack(values).to(wide).mean() for values in series.values()])
        return dict(zip(series, means.tolist(), strict=True))
