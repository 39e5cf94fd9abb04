"""A gradient step on the tape: for any loss and optimiser, on the CPU."""

import itertools
import math
import operator
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from briskrl.backends.checks import History
from briskrl.backends.gradients import AnyLoss, FlatGradient, Owns, as_tensors
from briskrl.backends.modes import Modes
from briskrl.backends.requests import MakeBatch, Request
from briskrl.backends.tape import optimizers
from briskrl.backends.tape.helpers import Helpers
from briskrl.backends.tape.losses import REPORT, Form, RecordedLoss
from briskrl.backends.tape.recording import Step
from briskrl.backends.tape.taped import Taped

_LINE = 16  # floats in a cache line


class TapeGradientStep:
    """See `GradientStep`. Whatever the tape declines, it does in PyTorch on the same memory."""

    def __init__(
        self,
        module: torch.nn.Module,
        loss: AnyLoss,
        make_batch: MakeBatch,
        optimizer: torch.optim.Optimizer | None,
        max_grad_norm: float | None,
        history: History,
        helpers: Helpers,
        owns: Owns | None,
    ) -> None:
        self._module, self._loss, self._make_batch = module, loss, make_batch
        self._optimizer, self._max_grad_norm = optimizer, max_grad_norm or math.inf
        self._helpers, self._checks = helpers, history.checks
        self._modes = Modes(module, history.checks)
        flat = FlatGradient(module, optimizer, owns, _LINE)
        self._recorded = RecordedLoss[Taped](
            module, loss, make_batch, optimizer, flat, history, self._build
        )
        self._last_loss = np.zeros(1, np.float32)
        self._statistics: list[tuple[tuple[str, ...], list[float]]] = []
        self._norms: list[float] = []
        self._optimizer_tape: optimizers.OptimizerTape | None = None
        self._version: int | None = None  # of the checks, when it last followed the optimiser
        self._signature: list[object] = []
        self._layout: object = None

    @property
    def gradient(self) -> Tensor:
        return self._recorded.flat.tensor

    # The gradient

    def _build(self, form: Form[Taped], step: Step, arrays: Mapping[str, np.ndarray]) -> Taped:
        inputs = {name: np.array(array)[None] for name, array in arrays.items()}
        views = enumerate(zip(form.flat.views, form.flat.orders, strict=True))
        gradients = {str(n): view.permute(order).numpy()[None] for n, (view, order) in views}
        return Taped(step, inputs, self._recorded.history, results=gradients, helpers=self._helpers)

    def record_ahead(self, request: Request, settings: object) -> Taped:
        """Record before the first update, to learn of any obstacle."""
        return self._recorded.record_ahead(request, settings)

    def backward(self, request: Request, settings: object) -> None:
        if not self._statistics:
            self._modes.set(True)
        if form := self._recorded.form_for(request, settings):
            tape = form.recorded
            if tape.threads > 1:
                self._helpers.wake(tape.threads)
            if not tape.play(0):
                self._last_loss[0], *values = tape.results[REPORT].tolist()[0]
                self._statistics.append((form.names, values))
                if form.strangers:
                    form.add_to_strangers(tape.results)
                return
        self._backward_in_pytorch(request, settings)

    def _backward_in_pytorch(self, request: Request, settings: object) -> None:
        self._helpers.rest()
        self._checks.expect_changes()
        tensors = {name: torch.as_tensor(array) for name, array in request[1].items()}
        loss, statistics = self._loss(self._module, self._make_batch(request[0], tensors), settings)
        self._recorded.flat.fill(loss)
        self._last_loss[...] = loss.item()
        values = [each.item() for each in as_tensors(statistics, loss).values()]
        self._statistics.append((tuple(statistics), values))

    def latest(self, name: str) -> float | None:
        names, values = self._statistics[-1]
        return values[names.index(name)] if name in names else None

    # The optimiser

    def apply(self) -> None:
        assert self._optimizer is not None
        checks, flat = self._checks, self._recorded.flat
        if checks.now() != self._version or self._recorded.guards_each_step:
            self._version = checks.version
            flat.adopt()
            self._follow_optimizer(self._optimizer, flat)
        if self._optimizer_tape:
            self._norms.append(self._optimizer_tape.step())
            return
        loss = torch.from_numpy(self._last_loss)
        self._norms.append(flat.clip_and_step(self._optimizer, loss, self._max_grad_norm).item())
        checks.expect_changes()  # it may be the user's code

    def _follow_optimizer(self, optimizer: torch.optim.Optimizer, flat: FlatGradient) -> None:
        if self._optimizer_tape:
            self._optimizer_tape.expect_changes()
        if self._signature == [flat, optimizers.signature(optimizer)]:
            return
        gradients = {each: each.grad for each in flat.parameters if each.grad is not None}
        layout = optimizers.layout(optimizer, gradients)
        if layout is None:
            self._optimizer_tape = None
        elif self._optimizer_tape and self._layout == (flat, layout):
            self._optimizer_tape.follow_moves()
        else:
            self._optimizer_tape = self._tape_optimizer(optimizer, gradients)
            self._layout = flat, optimizers.layout(optimizer, gradients)  # with the state it made
        self._signature = [flat, optimizers.signature(optimizer)]

    def _tape_optimizer(
        self, optimizer: torch.optim.Optimizer, gradients: Mapping[Tensor, Tensor]
    ) -> optimizers.OptimizerTape:
        optimizer._opt_called = True  # type: ignore[attr-defined]  # which a scheduler looks for
        tapes = [each.recorded for each in self._recorded.prepared.values()]
        buffers = next((each.buffers for each in tapes if each.player), {})
        parameters = enumerate(self._recorded.flat.parameters)
        branches = {each: buffers[str(n)].branch for n, each in parameters if str(n) in buffers}
        return optimizers.OptimizerTape(
            optimizer, gradients, self._last_loss, self._max_grad_norm, branches, self._helpers
        )

    def pop_statistics(self) -> dict[str, float]:
        history, norms, self._statistics, self._norms = self._statistics, self._norms, [], []
        self._helpers.rest()
        self._recorded.finish()
        self._modes.set(False)
        self._version = None
        series: dict[str, list[float]] = {}
        for names, rows in itertools.groupby(history, operator.itemgetter(0)):
            columns = zip(*(values for _, values in rows), strict=True)
            for name, column in zip(names, columns, strict=True):
                series.setdefault(name, []).extend(column)
        if norms:
            series["grad_norm"] = norms
        return {name: sum(values) / len(values) for name, values in series.items()}
