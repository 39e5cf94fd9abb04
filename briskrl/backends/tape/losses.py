"""A loss and its gradient, recorded once for each shape of batch."""

import copy
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from briskrl.backends.checks import History
from briskrl.backends.gradients import AnyLoss, FlatGradient, as_tensors, leaves_of
from briskrl.backends.modes import pretending
from briskrl.backends.requests import MakeBatch, Request
from briskrl.backends.tape.calls import unobserved
from briskrl.backends.tape.obstacles import Obstacle
from briskrl.backends.tape.recorded import Recorded
from briskrl.backends.tape.recording import IsMade, Step, Tensors

Kind = TypeVar("Kind", bound=Recorded)
REPORT = "the loss and its statistics"  # a step's other results are gradients, by position
_LOSS = "loss"
_FIRST_STEPS = 100  # they show whether an edited `update` changes things between steps
_MOST_FORMS, _MOST_BYTES = 64, 2**28  # that are kept


class Form(Generic[Kind]):
    """The loss for batches of one shape.

    Attributes:
        names: of the statistics.
        strangers: tensors that want a gradient and are neither the module's nor the optimiser's,
            such as a Lagrange multiplier. Their positions follow the parameters'.
    """

    recorded: Kind

    def __init__(
        self, loss: Callable[[Tensors], tuple[Tensor, Tensors]], flat: FlatGradient
    ) -> None:
        self._loss, self.flat = loss, flat
        self.names: tuple[str, ...] = ()
        self.strangers: list[Tensor] = []

    def forward(self, tensors: Tensors) -> Tensors:
        value, statistics = self._loss(tensors)
        self.names = tuple(statistics)
        numbers = value.detach(), *as_tensors(statistics, value).values()
        return {_LOSS: value, REPORT: torch.stack([each.float().mean() for each in numbers])}

    def backward(self, results: Tensors, is_made: IsMade | None) -> Tensors:
        """Return what `FlatGradient.fill` would give each tensor."""
        loss, flat = results[_LOSS], self.flat
        if is_made:
            with unobserved():
                self._find_strangers(loss, is_made)
        with torch._C.DisableTorchFunction():
            wanted = dict(enumerate([*flat.parameters, *self.strangers]))
            wanted = {position: each for position, each in wanted.items() if each.requires_grad}
            edges = get_gradient_edge(loss), list(map(get_gradient_edge, wanted.values()))
        # Given edges and no tensors, autograd lets the check see the calls that hooks make.
        with torch.autograd.set_multithreading_enabled(False):  # or their Python would go unseen
            found = torch.autograd.grad(*edges, allow_unused=True)
        gradients = {REPORT: results[REPORT]}
        for (position, each), slope in zip(wanted.items(), found, strict=True):
            slope = torch.zeros_like(each) if slope is None else slope
            is_own = position < len(flat.views)
            gradients[str(position)] = slope.permute(flat.orders[position]) if is_own else slope
        return gradients

    def backward_in_place(self, results: Tensors, is_made: IsMade | None) -> Tensors:
        """As `backward`, but write the parameters' gradients into `flat`."""
        found, flat = dict(self.backward(results, is_made)), self.flat
        for position, view in enumerate(flat.views):
            if (gradient := found.pop(str(position), None)) is not None:
                view.permute(flat.orders[position]).copy_(gradient)
        return found

    def _find_strangers(self, loss: Tensor, is_made: IsMade) -> None:
        leaves = [each for each in leaves_of(loss) if each not in self.flat.others]
        if any(each._post_accumulate_grad_hooks for each in leaves):
            raise Obstacle("has a parameter with a hook that follows its gradient", "the loss")
        own = set(self.flat.parameters)
        self.strangers = [each for each in leaves if each not in own and not is_made(each)]

    def add_to_strangers(self, results: Mapping[str, np.ndarray] | Tensors) -> None:
        for position, each in enumerate(self.strangers, len(self.flat.parameters)):
            slope = torch.as_tensor(results[str(position)]).reshape(each.shape)
            if each.grad is None:
                each.grad = slope.clone()
            else:
                each.grad.add_(slope)


class RecordedLoss(Generic[Kind]):
    """Keeps a `Form` for each shape, and has it follow the program.

    Args:
        build: returns a new form's `recorded`, from its step and a request's arrays.
        precision: what the loss runs under.

    Attributes:
        flat: it is replaced when the parameters change.
        guards_each_step: whether it does so even where none of the user's code is known to run.
        prepared: the forms that have been used since Python state last may have changed.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        loss: AnyLoss,
        make_batch: MakeBatch,
        optimizer: torch.optim.Optimizer | None,
        flat: FlatGradient,
        history: History,
        build: Callable[[Form[Kind], Step, Mapping[str, np.ndarray]], Kind],
        precision: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._module, self._loss, self._make_batch = module, loss, make_batch
        self._optimizer, self.flat, self.history, self._build = optimizer, flat, history, build
        self._precision, self._checks = precision, history.checks
        self.forms: dict[Hashable, Form[Kind]] = {}  # the least recently used first
        self.prepared: dict[Hashable, Form[Kind]] = {}
        self._settings: object = None  # a copy, so that it is one object throughout
        self._given: dict[str, object] | None = None
        self._version: int | None = None
        self._optimized = self._count_optimized()
        self.guards_each_step = True
        self._unguarded: Form[Kind] | None = None  # one that was played without its guards

    def form_for(self, request: Request, settings: object) -> Form[Kind] | None:
        """Return the form, with the request loaded; or None, if the loss runs in PyTorch."""
        key, arrays = request
        history = self.history
        if (version := self._checks.now()) != self._version:
            self._version, self._unguarded = version, None
            self._follow_parameters()
            self.guards_each_step = history.plays < _FIRST_STEPS or history.is_restless
        if history.distrust or not arrays:
            return None
        if vars(settings) != self._given:
            self.take_settings(settings)
        form = self.prepared.get(key)
        if form is None or not form.recorded.recording.has_same_numbers():
            form = self._prepare(request)
        elif not self.guards_each_step:
            self._unguarded = form
        elif not form.recorded.recording.guards.hold():
            history.is_restless = True
            self._checks.expect_changes()
            return self.form_for(request, settings)
        if form.recorded.obstacle:
            return None
        form.recorded.load(arrays)
        history.count(1)
        return form

    def record_ahead(self, request: Request, settings: object) -> Kind:
        self._follow_parameters()
        self.take_settings(settings)
        with pretending(self._module, is_training=True):
            form = self.forms[request[0]] = self._record(request)
        return form.recorded

    def finish(self) -> None:
        """End an update."""
        form, self._unguarded = self._unguarded, None
        if form and self._version == self._checks.version and self._module.training:
            form.recorded.refuse_unnoticed_change()
        self._version = None

    def take_settings(self, settings: object) -> dict[str, object]:
        """Return the attributes of the copy that the recordings read."""
        self._settings = copy.copy(settings) if self._settings is None else self._settings
        self._given = dict(vars(settings))
        vars(self._settings).update(self._given)
        self.prepared.clear()
        return vars(self._settings)

    def _count_optimized(self) -> int:
        groups = self._optimizer.param_groups if self._optimizer else []
        return sum(len(group["params"]) for group in groups)

    def _follow_parameters(self) -> None:
        self.prepared.clear()
        # Only a form that is played is sure to notice a module's new parameters.
        is_played = not any(each.recorded.obstacle for each in self.forms.values())
        if not is_played or self.history.distrust or self._count_optimized() != self._optimized:
            self._optimized = self._count_optimized()
            self._lay_out()
        elif self.flat.is_attached:
            return
        elif self._lay_out():
            self.history.charge("its parameters keep changing")
        self.flat.attach()

    def _lay_out(self) -> bool:
        """Return whether the parameters have changed, so that no form holds any more."""
        flat, self.flat = self.flat, self.flat.renewed()
        if flat is not self.flat:
            self.forms, self.prepared = {}, {}
            self.flat.attach()
        return flat is not self.flat

    def _prepare(self, request: Request) -> Form[Kind]:
        key, arrays = request
        form = self.forms.pop(key, None)
        if form:
            form.recorded.load(arrays)
        if form and (cause := form.recorded.change()):
            self.forms, self.prepared = {}, {}  # the other shapes would each pay for this change
            if self._lay_out():
                self.history.charge(cause)
                form = None
            else:
                form.recorded.record_again(cause)
        elif form is None:
            self.history.begin()
            self._lay_out()
        form = self.forms[key] = self.prepared[key] = form or self._record(request)
        size = sum(each.recorded.size for each in self.forms.values())
        if len(self.forms) > _MOST_FORMS or (len(self.forms) > 2 and size > _MOST_BYTES):
            self.prepared.pop(oldest := next(iter(self.forms)), None)
            del self.forms[oldest]
            self.history.charge("its batches keep changing their shape")
        return form

    def _record(self, request: Request) -> Form[Kind]:
        module, loss, make_batch, key = self._module, self._loss, self._make_batch, request[0]
        settings, precision = self._settings, self._precision

        def loss_of(tensors: Tensors) -> tuple[Tensor, Tensors]:
            with precision():
                return loss(module, make_batch(key, tensors), settings)

        form = Form[Kind](loss_of, self.flat)
        roots = module, loss, make_batch, settings, self.flat.parameters
        form.recorded = self._build(form, Step(form.forward, roots, form.backward), request[1])
        return form
