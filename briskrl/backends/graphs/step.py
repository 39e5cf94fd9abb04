"""A gradient step as two CUDA graphs: the loss and its gradient, then the clip and the optimiser.

Between them the gradient may be averaged over ranks, edited, or dropped for its divergence.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from briskrl.backends.checks import History
from briskrl.backends.gradients import AnyLoss, Owns
from briskrl.backends.graphs.capture import Graph, warming_up
from briskrl.backends.graphs.graphed import Graphed
from briskrl.backends.requests import MakeBatch, Request
from briskrl.backends.tape import optimizers
from briskrl.backends.tape.losses import REPORT, Form, RecordedLoss
from briskrl.backends.tape.reach import Entry
from briskrl.backends.tape.recording import Step
from briskrl.backends.torch_actor import precision
from briskrl.backends.torch_step import TorchGradientStep
from briskrl.devices import to_device

_MOST_GRAPHS = 8  # for batches of various shapes. Each holds on to its memory
_SCHEDULED = ("clip_param", "entropy_coef")


class GraphedGradientStep(TorchGradientStep):
    """See `GradientStep`. What cannot be captured is done in PyTorch."""

    def __init__(
        self,
        module: torch.nn.Module,
        loss: AnyLoss,
        make_batch: MakeBatch,
        optimizer: torch.optim.Optimizer | None,
        max_grad_norm: float | None,
        history: History,
        *,
        batch_device: torch.device,
        bf16: bool,
        owns: Owns | None,
    ) -> None:
        parts = module, loss, make_batch, optimizer
        super().__init__(
            *parts, max_grad_norm, history.checks, batch_device=batch_device, bf16=bf16, owns=owns
        )
        self._recorded = RecordedLoss[Graphed](
            *parts, self._flat, history, self._capture, partial(precision, self._device, bf16)
        )
        self.obstacle = "the replay buffer is on the host" if batch_device.type == "cpu" else None
        self._loss_seen = torch.zeros((), device=self._device)
        self._rates: list[Tensor] = []
        self._applying: Graph[Tensor] | None = None
        self._signature: list[object] = []

    def record_ahead(self, request: Request, settings: object) -> None:
        """Capture before the first update, to learn of any `obstacle`."""
        if self.obstacle:
            return
        own = self._recorded.take_settings(settings)
        scheduled = (Entry(own, name, own[name]) for name in _SCHEDULED if name in own)
        self._recorded.history.changing = {each.place: each for each in scheduled}
        self.obstacle = self._recorded.record_ahead(request, settings).obstacle

    def _capture(
        self, form: Form[Graphed], step: Step, arrays: Mapping[str, np.ndarray]
    ) -> Graphed:
        inputs = {name: to_device(each, self._device).clone() for name, each in arrays.items()}
        step = step._replace(backward=form.backward_in_place)
        return Graphed(step, inputs, self._recorded.history)

    def backward(self, request: Request, settings: object) -> None:
        if self._batch_device.type == "cpu":
            super().backward(request, settings)
            return
        if not self._history:
            self._module.train()
        forms = self._recorded.forms
        has_room = request[0] in forms or len(forms) < _MOST_GRAPHS
        form = self._recorded.form_for(request, settings) if has_room else None
        self._flat = self._recorded.flat
        if form and (results := form.recorded.play()):
            self._last_loss, *values = results[REPORT].clone().unbind()
            self._history.append(dict(zip(form.names, values, strict=True)))
            form.add_to_strangers(results)
        else:
            self._backward_in_pytorch(request, settings)
            self._checks.expect_changes()

    def pop_statistics(self) -> dict[str, float]:
        self._recorded.finish()
        return super().pop_statistics()

    # The optimiser

    @property
    def captures_optimizer(self) -> bool:
        """Only the fused Adams keep their count of steps on the device, and read a rate there."""
        optimizer = self._optimizer
        return (
            type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
            and optimizer is not None
            and optimizers.has_kernel(optimizer)
            and all(group["fused"] for group in optimizer.param_groups)
        )

    def apply(self) -> None:
        if not self.captures_optimizer:
            super().apply()
            self._checks.expect_changes()  # it may be the user's code
            return
        self._flat.adopt()
        self._loss_seen.copy_(self._last_loss.reshape(()))
        with self._rates_on_device():
            if self._signature != self._built_in():  # this step makes any state that is missing
                self._applying = None
                with warming_up(self._device):
                    norm = self._clip_and_step(self._loss_seen)
                self._signature = self._built_in()
            else:
                self._applying = self._applying or Graph(
                    lambda: self._clip_and_step(self._loss_seen), self._device
                )
                norm = self._applying.replay()
        self._norms.append(norm.clone())

    def _built_in(self) -> list[object]:
        """Return all that the optimiser's graph holds fixed."""
        assert self._optimizer is not None
        groups = self._optimizer.param_groups
        options = [{k: v for k, v in each.items() if k not in ("lr", "params")} for each in groups]
        addresses = [each.data_ptr() for each in (self.gradient, *self._rates)]
        return [repr(options), addresses, optimizers.signature(self._optimizer)]

    @contextmanager
    def _rates_on_device(self) -> Iterator[None]:
        """Outside the block they are numbers, for schedules, callbacks and checkpoints."""
        assert self._optimizer is not None
        groups = self._optimizer.param_groups
        self._rates += [torch.zeros((), device=self._device) for _ in groups[len(self._rates) :]]
        own = [{"lr": group["lr"], "capturable": group["capturable"]} for group in groups]
        for group, rate in zip(groups, self._rates, strict=False):
            group |= {"lr": rate.fill_(group["lr"]), "capturable": True}
        try:
            yield
        finally:
            for group, options in zip(groups, own, strict=True):
                group |= options
