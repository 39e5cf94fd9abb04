"""A gradient step on the tape: for any loss and optimiser, on the CPU."""

import copy
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from briskrl.backends.gradients import (
    FlatGradient,
    Owns,
    as_tensors,
    memory_order,
    parameters_of,
    step_only,
)
from briskrl.backends.requests import Request
from briskrl.backends.tape import optimizers
from briskrl.backends.tape.helpers import Helpers
from briskrl.backends.tape.modes import Modes
from briskrl.backends.tape.obstacles import Obstacle
from briskrl.backends.tape.recording import Tensors
from briskrl.backends.tape.taped import History, Taped

Module = TypeVar("Module", bound=torch.nn.Module)
BatchType = TypeVar("BatchType")
SettingsType = TypeVar("SettingsType")

_LINE = 16  # floats in a cache line
_MOST_TAPES, _MOST_BYTES = 64, 2**28  # that are kept, for batches of various shapes
_REPORT = "loss and statistics"


class _Form(NamedTuple):
    """The tape for batches of one shape, with the arrays that it reads and writes."""

    tape: Taped
    inputs: dict[str, np.ndarray]
    names: list[str]  # of the statistics
    report: list[np.ndarray]  # one array: the loss, then the statistics


class TapeGradientStep(Generic[Module, BatchType, SettingsType]):
    """See `GradientStep`. Whatever the tape declines, it does in PyTorch on the same memory.

    Args:
        make_batch: from a request's form and its arrays, as tensors. It is recorded too.
        checks_each_batch: if false, only plain numbers and flags may change within an update.
        owns: which parameters it changes, if not all.
        name: for a message.
    """

    def __init__(
        self,
        module: Module,
        loss: Callable[[Module, BatchType, SettingsType], tuple[Tensor, dict[str, Tensor]]],
        make_batch: Callable[[Hashable, Tensors], BatchType],
        optimizer: torch.optim.Optimizer | None,
        max_grad_norm: float | None,
        helpers: Helpers,
        checks_each_batch: bool = True,
        owns: Owns | None = None,
        name: str = "learning",
    ) -> None:
        self._module, self._loss, self._make_batch = module, loss, make_batch
        self._optimizer, self._max_grad_norm = optimizer, max_grad_norm or math.inf
        self._helpers, self._modes, self._history = helpers, Modes(module), History(name)
        self._checks_each_batch, self._owns = checks_each_batch, owns
        self._forms: dict[Hashable, _Form] = {}  # the least recently used first
        self._prepared: dict[Hashable, _Form] = {}  # in this update
        self._settings: SettingsType | None = None  # a copy, so that it is one object throughout
        self._given: dict[str, object] | None = None
        self._last_loss = np.zeros(1, np.float32)
        self._statistics: list[tuple[list[str], list[float]]] = []
        self._norms: list[float] = []
        self._may_have_changed = True  # whether the user's code has run since the last look
        self._optimized = self._count_optimized()
        self._signature: list[object] = []
        self._optimizer_tape: optimizers.OptimizerTape | None = None
        self._flat = FlatGradient(parameters_of(module, optimizer, owns), _LINE)
        self.gradient = self._flat.tensor

    # Following changes

    def _lay_out(self) -> bool:
        """Return whether the parameters have changed, so that no tape holds any more."""
        parameters = parameters_of(self._module, self._optimizer, self._owns)
        if self._flat.is_for(parameters):
            return False
        self._flat, self._forms, self._prepared = FlatGradient(parameters, _LINE), {}, {}
        self.gradient, self._optimizer_tape, self._signature = self._flat.tensor, None, []
        self._flat.attach()
        return True

    def _follow_changes(self) -> None:
        self._flat.attach()
        self._prepared.clear()
        if self._optimizer and self._count_optimized() != self._optimized:
            self._optimized = self._count_optimized()
            self._lay_out()

    def _count_optimized(self) -> int:
        groups = self._optimizer.param_groups if self._optimizer else []
        return sum(len(group["params"]) for group in groups)

    # The gradient

    def _record(self, request: Request) -> _Form:
        form, arrays = request
        inputs = {name: np.array(array)[None] for name, array in arrays.items()}
        module, loss, make_batch, flat = self._module, self._loss, self._make_batch, self._flat
        settings = cast(SettingsType, self._settings)
        is_partial = self._owns is not None
        names: list[str] = []
        report: list[np.ndarray] = []

        def step(tensors: Tensors) -> Tensors:
            value, statistics = loss(module, make_batch(form, tensors), settings)
            names[:] = statistics
            numbers = [
                x.float().mean() for x in (value.detach(), *as_tensors(statistics, value).values())
            ]
            return {_REPORT: torch.stack(numbers), **gradients_of(value, flat, is_partial)}

        def array_for(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name != _REPORT:
                view = flat.views[int(name)]
                return view.permute(memory_order(view)).numpy()[None]
            report[:] = [np.zeros(shape, np.float32)]
            return report[0][None]

        roots = module, loss, make_batch, settings, flat.parameters
        tape = Taped(step, roots, inputs, array_for, self._history, helpers=self._helpers)
        return _Form(tape, {name: array[0] for name, array in inputs.items()}, names, report)

    def tape_for(self, request: Request, settings: SettingsType) -> Taped:
        """Record a step ahead of the first update."""
        self._modes.set(True)
        self._follow_changes()
        self._take_settings(settings)
        tape = self._prepare(request).tape
        self._end_update()
        return tape

    def _prepare(self, request: Request) -> _Form:
        key = request[0]
        form = self._forms.pop(key, None)
        if form and not form.tape.still_holds():
            if self._lay_out():
                form = None
            else:
                form.tape.record_again()
        form = self._forms[key] = self._prepared[key] = form or self._record(request)
        if len(self._forms) > 2 and (
            len(self._forms) > _MOST_TAPES
            or sum(each.tape.size for each in self._forms.values()) > _MOST_BYTES
        ):
            self._prepared.pop(oldest := next(iter(self._forms)), None)
            del self._forms[oldest]
        return form

    def backward(self, request: Request, settings: SettingsType) -> None:
        if not self._statistics:
            self._modes.set(True)
        if self._may_have_changed:
            self._follow_changes()
        if vars(settings) != self._given:
            self._take_settings(settings)
        form, arrays = request
        prepared = self._prepared.get(form)
        if prepared is None or not prepared.tape.recording.has_same_numbers():
            prepared = self._prepare(request)
        tape, inputs, names, report = prepared
        for name, array in arrays.items():
            inputs[name][...] = array
        if tape.threads > 1:
            self._helpers.wake(tape.threads)
        if tape.play(0):
            self._backward_in_pytorch(request, settings)
        else:
            self._last_loss[0], *values = report[0].tolist()
            self._statistics.append((names, values))

    def _take_settings(self, settings: SettingsType) -> None:
        self._settings, self._given = self._settings or copy.copy(settings), dict(vars(settings))
        vars(self._settings).update(self._given)
        self._prepared.clear()

    def _backward_in_pytorch(self, request: Request, settings: SettingsType) -> None:
        self._helpers.rest()
        self._may_have_changed = True
        tensors = {name: torch.as_tensor(array) for name, array in request[1].items()}
        loss, statistics = self._loss(self._module, self._make_batch(request[0], tensors), settings)
        self._flat.fill(loss, is_partial=self._owns is not None)
        self._last_loss[...] = loss.item()
        values = [each.double().mean().item() for each in as_tensors(statistics, loss).values()]
        self._statistics.append((list(statistics), values))

    def latest(self, name: str) -> float | None:
        names, values = self._statistics[-1]
        return values[names.index(name)] if name in names else None

    # The optimiser

    def apply(self) -> None:
        assert self._optimizer is not None
        if self._may_have_changed:
            self._flat.adopt()
            if self._signature != optimizers.signature(self._optimizer):
                self._optimizer_tape = self._tape_optimizer(self._optimizer)
                self._signature = optimizers.signature(self._optimizer)
            # An optimiser that PyTorch steps may be the user's code.
            self._may_have_changed = self._checks_each_batch or self._optimizer_tape is None
        if self._optimizer_tape:
            self._norms.append(self._optimizer_tape.step())
            return
        # The second term makes the norm NaN if the loss is not finite.
        norm = torch.linalg.vector_norm(self.gradient).item() + 0 * self._last_loss.item()
        self._norms.append(norm)
        if math.isfinite(norm):
            if norm + 1e-6 > self._max_grad_norm:
                self.gradient *= self._max_grad_norm / (norm + 1e-6)
            step_only(self._optimizer, self._flat.parameters)

    def _tape_optimizer(self, optimizer: torch.optim.Optimizer) -> optimizers.OptimizerTape | None:
        parameters = self._flat.parameters
        is_dense = all(each.permute(memory_order(each)).is_contiguous() for each in parameters)
        if not (is_dense and optimizers.has_kernel(optimizer)):
            return None
        optimizer._opt_called = True  # type: ignore[attr-defined]  # which a scheduler looks for
        gradients = {each: each.grad for each in parameters if each.grad is not None}
        tapes = [form.tape for form in self._prepared.values() if form.tape.player][:1]
        buffers = [item for tape in tapes for item in tape.buffers.items() if item[0] != _REPORT]
        branches = {parameters[int(name)]: buffer.branch for name, buffer in buffers}
        return optimizers.OptimizerTape(
            optimizer, gradients, self._last_loss, self._max_grad_norm, branches, self._helpers
        )

    def _end_update(self) -> None:
        self._helpers.rest()
        self._modes.set(False)
        self._may_have_changed = True

    def pop_statistics(self) -> dict[str, float]:
        history, norms, self._statistics, self._norms = self._statistics, self._norms, [], []
        self._end_update()
        series: dict[str, list[float]] = {}
        for names, rows in itertools.groupby(history, operator.itemgetter(0)):
            columns = zip(*(values for _, values in rows), strict=True)
            for name, column in zip(names, columns, strict=True):
                series.setdefault(name, []).extend(column)
        if norms:
            series["grad_norm"] = norms
        return {name: sum(values) / len(values) for name, values in series.items()}


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def gradients_of(loss: Tensor, flat: FlatGradient, is_partial: bool) -> dict[str, Tensor]:
    """Return what `loss.backward()` would leave in the parameters, by their positions."""
    learning = {str(n): each for n, each in enumerate(flat.parameters) if each.requires_grad}
    known = set(learning.values())
    for leaf in _leaves(loss):
        if not is_partial and leaf not in known and isinstance(leaf, torch.nn.Parameter):
            raise Obstacle(
                "has a gradient for a parameter that the optimiser does not hold", "the loss"
            )
        if leaf._post_accumulate_grad_hooks:
            raise Obstacle("has a parameter with a hook that follows its gradient", "the loss")
    found = torch.autograd.grad(loss, list(learning.values()), materialize_grads=True)
    orders = list(map(memory_order, flat.views))
    pairs = zip(learning, found, strict=True)
    return {name: slope.permute(orders[int(name)]) for name, slope in pairs}
