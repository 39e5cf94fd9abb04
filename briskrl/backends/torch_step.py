"""A gradient step in PyTorch: for any loss, optimiser and device."""

import importlib
import math
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from briskrl.backends.gradients import FlatGradient, Owns, as_tensors, parameters_of, step_only
from briskrl.backends.torch_actor import precision

Module = TypeVar("Module", bound=torch.nn.Module)
BatchType = TypeVar("BatchType")
SettingsType = TypeVar("SettingsType")


class TorchGradientStep(Generic[Module, BatchType, SettingsType]):
    """See `GradientStep`. On CUDA, only `pop_statistics` waits for the device.

    Args:
        loss: returns the loss and its statistics, from the module, a batch and the settings.
        bf16: whether the loss runs under autocast.
        compiled: whether the loss goes through `torch.compile`.
        cuda_graphs: whether, on CUDA, the compiled loss and its backward pass replay as graphs.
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
        cuda_graphs: bool = False,
        owns: Owns | None = None,
    ) -> None:
        self._module, self._optimizer, self._owns = module, optimizer, owns
        self._max_grad_norm = max_grad_norm or math.inf
        self._device = next(module.parameters()).device
        self._precision = precision(self._device, bf16)
        self._has_graphs = cuda_graphs and self._device.type == "cuda"
        self._loss = loss
        if compiled or self._has_graphs:
            self._loss = torch.compile(loss, mode="reduce-overhead" if self._has_graphs else None)
        if optimizer:
            # Its first step would import this, for 2 seconds of the run's clock.
            importlib.import_module("torch._dynamo")
        self._flat = FlatGradient(parameters_of(module, optimizer, owns))
        self.gradient = self._flat.tensor
        self._history: list[dict[str, Tensor]] = []
        self._norms: list[Tensor] = []

    def backward(self, batch: BatchType, settings: SettingsType) -> None:
        if not self._history:
            self._module.train()
            parameters = parameters_of(self._module, self._optimizer, self._owns)
            if not self._flat.is_for(parameters):
                self._flat = FlatGradient(parameters)
                self.gradient = self._flat.tensor
        self._flat.attach()
        if self._has_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with self._precision:
            loss, statistics = self._loss(self._module, batch, settings)
        self._flat.fill(loss, is_partial=self._owns is not None)
        self._last_loss = loss.detach()
        statistics = as_tensors(statistics, loss)
        if self._has_graphs:  # the next replay overwrites its outputs
            statistics = {name: value.clone() for name, value in statistics.items()}
        self._history.append(statistics)

    def latest(self, name: str) -> Tensor | None:
        return self._history[-1].get(name)

    def apply(self) -> None:
        assert self._optimizer is not None
        self._flat.adopt()
        # The second term makes the norm NaN if the loss is not finite.
        norm = torch.linalg.vector_norm(self.gradient) + 0 * self._last_loss
        self._norms.append(norm)
        if self._device.type == "cpu":
            if not math.isfinite(size := norm.item()):
                return
            if size + 1e-6 > self._max_grad_norm:
                self.gradient *= self._max_grad_norm / (size + 1e-6)
        else:  # to ask would be to wait for the device: a gradient that is not finite becomes 0
            self.gradient *= (self._max_grad_norm / (norm + 1e-6)).clamp(max=1)
            self.gradient.masked_fill_(~norm.isfinite(), 0)
        step_only(self._optimizer, self._flat.parameters)

    def pop_statistics(self) -> dict[str, float]:
        history, norms, self._history, self._norms = self._history, self._norms, [], []
        self._module.eval()
        if not history:
            return {}
        names = dict.fromkeys(name for each in history for name in each)
        series = {name: [each[name] for each in history if name in each] for name in names}
        if norms:
            series["grad_norm"] = norms
        means = torch.stack([torch.stack(values).double().mean() for values in series.values()])
        return dict(zip(series, means.tolist(), strict=True))
