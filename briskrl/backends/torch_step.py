"""A gradient step in PyTorch: for any loss, optimiser and device."""

import importlib
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from briskrl.backends.checks import Checks
from briskrl.backends.gradients import AnyLoss, FlatGradient, Owns, as_tensors
from briskrl.backends.requests import MakeBatch, Request
from briskrl.backends.torch_actor import precision
from briskrl.devices import to_device, widest_float


class TorchGradientStep:
    """See `GradientStep`. On an accelerator, only `pop_statistics` waits for the device.

    Args:
        loss: returns the loss and its statistics, from the module, a batch and the settings.
        batch_device: where `make_batch` wants its tensors.
        bf16: whether the loss runs under autocast.
        compiled: whether the loss goes through `torch.compile`.
        owns: which parameters it changes, if not all.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        loss: AnyLoss,
        make_batch: MakeBatch,
        optimizer: torch.optim.Optimizer | None,
        max_grad_norm: float | None,
        checks: Checks,
        *,
        batch_device: torch.device,
        bf16: bool = False,
        compiled: bool = False,
        owns: Owns | None = None,
    ) -> None:
        self._module, self._optimizer, self._checks = module, optimizer, checks
        self._make_batch, self._batch_device = make_batch, batch_device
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
        self._flat = FlatGradient(module, optimizer, owns)
        self._history: list[dict[str, Tensor]] = []
        self._norms: list[Tensor] = []

    @property
    def gradient(self) -> Tensor:
        return self._flat.tensor

    def backward(self, request: Request, settings: object) -> None:
        if not self._history:
            self._module.train()
        if self._checks.is_on or not self._history:
            self._flat = self._flat.renewed()
        self._backward_in_pytorch(request, settings)

    def _backward_in_pytorch(self, request: Request, settings: object) -> None:
        form, arrays = request
        tensors = {name: to_device(each, self._batch_device) for name, each in arrays.items()}
        batch = self._make_batch(form, tensors)
        self._flat.attach()
        with self._timing():
            with self._precision:
                loss, statistics = self._loss(self._module, batch, settings)
            self._flat.fill(loss)
        self._last_loss = loss.detach()
        numbers = as_tensors(statistics, loss)
        if self._checks.is_on:  # the user's may be a buffer, which changes in place
            numbers = {name: each.clone() for name, each in numbers.items()}
        self._history.append(numbers)

    def latest(self, name: str) -> Tensor | None:
        return self._history[-1].get(name)

    def apply(self) -> None:
        self._flat.adopt()
        self._norms.append(self._clip_and_step(self._last_loss))

    def _clip_and_step(self, loss: Tensor) -> Tensor:
        """Return the gradient's norm."""
        assert self._optimizer is not None
        return self._flat.clip_and_step(self._optimizer, loss, self._max_grad_norm)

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
