"""A gradient step on the tape: for any loss and optimiser, on the CPU."""

import copy
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from briskrl.backends.tape import optimizers
from briskrl.backends.tape.helpers import Helpers
from briskrl.backends.tape.modes import Modes
from briskrl.backends.tape.obstacles import Obstacle
from briskrl.backends.tape.program import aligned
from briskrl.backends.tape.recording import Tensors
from briskrl.backends.tape.taped import History, Taped

Module = TypeVar("Module", bound=torch.nn.Module)
BatchType = TypeVar("BatchType")
SettingsType = TypeVar("SettingsType")

_LINE = 16  # floats in a cache line
_MOST_TAPES, _MOST_BYTES = 64, 2**28  # that are kept, for batches of various shapes
_REPORT = "loss and statistics"


# What a batch is made from: its form, and arrays. Those of one form have the same names and shapes.
Request = tuple[Hashable, Mapping[str, np.ndarray]]


class _Form(NamedTuple):
    tape: Taped
    inputs: dict[str, np.ndarray]
    names: list[str]  # of the statistics
    report: list[np.ndarray]


class TapeGradientStep(Generic[Module, BatchType, SettingsType]):
    """See `GradientStep`. Whatever the tape declines, it does in PyTorch on the same memory.

    Args:
        make_batch: from a request's form and its arrays, as tensors. It is recorded too.
        checks_each_batch: if false, only plain numbers and flags may change within an update.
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
    ) -> None:
        self._module, self._loss, self._make_batch = module, loss, make_batch
        self._optimizer, self._max_grad_norm = optimizer, max_grad_norm or math.inf
        self._helpers, self._modes, self._history = helpers, Modes(module), History("learning")
        self._checks_each_batch = checks_each_batch
        self._forms: dict[Hashable, _Form] = {}  # the least recently used first
        self._prepared: dict[Hashable, _Form] = {}  # in this update
        self._settings: SettingsType | None = None  # a copy, so that it is one object throughout
        self._given: dict[str, object] | None = None
        self._last_loss = np.zeros(1, np.float32)
        self._statistics: list[tuple[list[str], list[float]]] = []
        self._norms: list[float] = []
        self._parameters: list[Tensor] = []
        self._signature: list[object] = []
        self._optimizer_tape: optimizers.OptimizerTape | None = None
        self._lay_out()

    # Parameters

    def _lay_out(self) -> None:
        """Give the parameters' gradients their places in one flat tensor."""
        groups = self._optimizer.param_groups if self._optimizer else []
        found = itertools.chain(self._module.parameters(), *(group["params"] for group in groups))
        parameters = list(dict.fromkeys(found))
        if list(map(id, parameters)) == list(map(id, self._parameters)):
            return
        self._parameters, self._forms, self._signature = parameters, {}, []
        starts = [
            0,
            *itertools.accumulate(-(-each.numel() // _LINE) * _LINE for each in parameters),
        ]
        flat = aligned((starts[-1],))
        self.gradient = torch.from_numpy(flat)
        self._arrays, self._gradients = [], []
        for parameter, start in zip(parameters, starts, strict=False):  # each in its own layout
            order = optimizers.memory_order(parameter)
            array = flat[start : start + parameter.numel()].reshape(parameter.permute(order).shape)
            self._arrays.append(array)
            self._gradients.append(torch.from_numpy(array.transpose(np.argsort(order))))
        self._attach_gradients()

    def _attach_gradients(self) -> None:
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            wanted = gradient if parameter.requires_grad else None
            if parameter.grad is not wanted:
                gradient.zero_()
                parameter.grad, self._signature = wanted, []

    def _start_update(self) -> None:
        self._modes.set(True)
        self._follow_changes()

    def _follow_changes(self) -> None:
        self._attach_gradients()
        self._prepared.clear()
        if self._optimizer and self._signature != self._optimizer_signature():
            self._lay_out()
            self._optimizer_tape, self._signature = None, []

    def _optimizer_signature(self) -> list[object]:
        assert self._optimizer is not None
        if optimizers.has_kernel(self._optimizer):
            return optimizers.signature(self._optimizer)
        return [[len(group["params"]) for group in self._optimizer.param_groups]]

    # The gradient

    def _record(self, request: Request) -> _Form:
        inputs = {name: np.array(array)[None] for name, array in request[1].items()}
        module, parameters, settings = self._module, self._parameters, self._settings
        loss, make_batch, arrays = self._loss, self._make_batch, self._arrays
        names: list[str] = []
        report: list[np.ndarray] = []

        def step(tensors: Tensors) -> Tensors:
            value, statistics = loss(module, make_batch(request[0], tensors), settings)  # type: ignore[arg-type]
            names[:] = statistics
            numbers = [each.detach().float().mean() for each in (value, *statistics.values())]
            return {_REPORT: torch.stack(numbers), **_gradients_of(value, parameters)}

        def array_for(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name != _REPORT:
                return arrays[int(name)][None]
            report[:] = [np.zeros(shape, np.float32)]
            return report[0][None]

        roots = module, loss, make_batch, settings, parameters
        tape = Taped(step, roots, inputs, array_for, self._history, helpers=self._helpers)
        return _Form(tape, {name: array[0] for name, array in inputs.items()}, names, report)

    def tape_for(self, request: Request, settings: SettingsType) -> Taped:
        """Record a step ahead of the first update."""
        self._start_update()
        self._take_settings(settings)
        tape = self._prepare(request).tape
        self._end_update()
        return tape

    def _prepare(self, request: Request) -> _Form:
        form = self._forms.pop(request[0], None)
        if form:
            before = form.tape.recording
            form.tape.prepare()
            if form.tape.recording is not before:
                parameters = self._parameters
                self._lay_out()  # in case the module has gained one
                form = form if self._parameters is parameters else None
        form = self._forms[request[0]] = self._prepared[request[0]] = form or self._record(request)
        if len(self._forms) > 2:
            sizes = [
                each.tape.player.program.arena_size
                for each in self._forms.values()
                if each.tape.player
            ]
            if len(self._forms) > _MOST_TAPES or sum(sizes) > _MOST_BYTES:
                self._prepared.pop(oldest := next(iter(self._forms)), None)
                del self._forms[oldest]
        return form

    def backward(self, request: Request, settings: SettingsType) -> None:
        if not self._statistics:
            self._start_update()
        elif self._checks_each_batch:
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
        tensors = {name: torch.as_tensor(array) for name, array in request[1].items()}
        loss, statistics = self._loss(self._module, self._make_batch(request[0], tensors), settings)
        self.gradient.zero_()
        loss.backward()
        self._last_loss[...] = loss.item()
        values = [each.detach().double().mean().item() for each in statistics.values()]
        self._statistics.append((list(statistics), values))

    def latest(self, name: str) -> float:
        names, values = self._statistics[-1]
        return values[names.index(name)]

    # The optimiser

    def apply(self) -> None:
        assert self._optimizer is not None
        if not self._signature:
            self._optimizer_tape = self._tape_optimizer(self._optimizer)
            self._signature = self._optimizer_signature()
        if self._optimizer_tape:
            self._norms.append(self._optimizer_tape.step())
            return
        norm = torch.linalg.vector_norm(self.gradient).item() + 0 * self._last_loss.item()
        self._norms.append(norm)
        if math.isfinite(norm):
            if norm + 1e-6 > self._max_grad_norm:
                self.gradient *= self._max_grad_norm / (norm + 1e-6)
            self._optimizer.step()

    def _tape_optimizer(self, optimizer: torch.optim.Optimizer) -> optimizers.OptimizerTape | None:
        if not optimizers.has_kernel(optimizer) or not all(
            p.permute(optimizers.memory_order(p)).is_contiguous() for p in self._parameters
        ):
            return None
        optimizer._opt_called = True  # type: ignore[attr-defined]  # which a scheduler looks for
        pairs = zip(self._parameters, self._arrays, strict=True)
        gradients = {parameter: array for parameter, array in pairs if parameter.requires_grad}
        tapes = [form.tape for form in self._prepared.values() if form.tape.player][:1]
        buffers = [item for tape in tapes for item in tape.buffers.items() if item[0] != _REPORT]
        branches = {self._parameters[int(name)]: buffer.branch for name, buffer in buffers}
        return optimizers.OptimizerTape(
            optimizer, gradients, self._last_loss, self._max_grad_norm, branches, self._helpers
        )

    def _end_update(self) -> None:
        self._helpers.rest()
        self._modes.set(False)

    def pop_statistics(self) -> dict[str, float]:
        history, norms, self._statistics, self._norms = self._statistics, self._norms, [], []
        self._end_update()
        series: dict[str, list[float]] = {}
        for names, rows in itertools.groupby(history, operator.itemgetter(0)):
            for name, column in zip(
                names, zip(*(values for _, values in rows), strict=True), strict=True
            ):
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


def _gradients_of(loss: Tensor, parameters: list[Tensor]) -> dict[str, Tensor]:
    """Return what `loss.backward()` would leave in the parameters, by their positions."""
    learning = {str(n): each for n, each in enumerate(parameters) if each.requires_grad}
    known = set(learning.values())
    for leaf in _leaves(loss):
        if leaf not in known and isinstance(leaf, torch.nn.Parameter):
            raise Obstacle(
                "has a gradient for a parameter that the optimiser does not hold", "the loss"
            )
        if leaf._post_accumulate_grad_hooks:
            raise Obstacle("has a parameter with a hook that follows its gradient", "the loss")
    found = torch.autograd.grad(loss, list(learning.values()), materialize_grads=True)
    pairs = zip(learning.items(), found, strict=True)
    return {name: slope.permute(optimizers.memory_order(each)) for (name, each), slope in pairs}
