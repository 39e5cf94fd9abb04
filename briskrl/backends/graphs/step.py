"""A gradient step as two CUDA graphs: the loss and its gradient, then the clip and the optimiser.

Between them the gradient may be averaged over ranks, edited, or dropped for its divergence.
"""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from briskrl.backends.gradients import AnyLoss, Owns, as_tensors, memory_order
from briskrl.backends.graphs.capture import Graph, warming_up
from briskrl.backends.graphs.graphed import Graphed
from briskrl.backends.requests import Request
from briskrl.backends.tape import optimizers
from briskrl.backends.tape.reach import Entry
from briskrl.backends.tape.recording import Tensors
from briskrl.backends.tape.step import gradients_of
from briskrl.backends.tape.taped import History
from briskrl.backends.torch_actor import precision
from briskrl.backends.torch_step import TorchGradientStep
from briskrl.devices import to_device

_MOST_GRAPHS = 8  # for batches of various shapes. Each holds on to its memory
_ALL = "the loss and its statistics"
_SCHEDULED = ("clip_param", "entropy_coef")


class GraphedGradientStep(TorchGradientStep[Any, Any, Any]):
    """See `GradientStep`. What cannot be captured is done in PyTorch.

    Args:
        make_batch: from a request's form and its arrays, as tensors. It is captured too.
        batch_device: where it wants those, if that is not the module's device.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        loss: AnyLoss,
        make_batch: Callable[[Hashable, Tensors], object],
        optimizer: torch.optim.Optimizer | None,
        max_grad_norm: float | None,
        bf16: bool,
        owns: Owns | None = None,
        batch_device: torch.device | None = None,
    ) -> None:
        super().__init__(module, loss, optimizer, max_grad_norm, bf16, owns=owns)
        self._make_batch, self._bf16 = make_batch, bf16
        self._learning = History("learning")
        self._batch_device = batch_device or self._device
        self._graphs: dict[Hashable, Graphed] = {}
        self._laid_out = self._flat
        self._settings: object = None  # a copy, so that it is one object throughout
        self._loss_seen = torch.zeros((), device=self._device)
        self._rates: list[Tensor] = []
        self._applying: Graph[Tensor] | None = None
        self._signature: list[object] = []

    def capture_ahead(self, request: Request, settings: object) -> None:
        """Capture before the first update, to learn of any `obstacle`."""
        self._graph_for(request, settings)
        self._module.eval()

    @property
    def obstacle(self) -> str | None:
        if self._batch_device.type == "cpu":
            return "the replay buffer is on the host"
        return next((each.obstacle for each in self._graphs.values() if each.obstacle), None)

    def _graph_for(self, request: Request, settings: object) -> Graphed | None:
        """Return the graph for the request's shapes, with its arrays copied in, if there is one."""
        if self._batch_device.type == "cpu":
            return None
        self._follow_parameters()
        if self._flat is not self._laid_out:
            self._laid_out, self._graphs = self._flat, {}
        self._take_settings(settings)
        form, arrays = request
        tensors = {name: to_device(each, self._device) for name, each in arrays.items()}
        if form in self._graphs:
            graph = self._graphs[form]
            for name, tensor in tensors.items():
                graph.inputs[name].copy_(tensor)
            graph.prepare()
        elif len(self._graphs) < _MOST_GRAPHS:
            self._graphs[form] = self._capture(form, {k: x.clone() for k, x in tensors.items()})
        return self._graphs.get(form)

    def _take_settings(self, settings: object) -> None:
        if self._settings is None:
            self._settings = copy.copy(settings)
            own = vars(self._settings)
            scheduled = (Entry(own, name, own[name]) for name in _SCHEDULED if name in own)
            self._learning.changing = {each.place: each for each in scheduled}
        vars(self._settings).update(vars(settings))

    def _capture(self, form: Hashable, inputs: Tensors) -> Graphed:
        module, loss, make_batch, flat = self._module, self._loss, self._make_batch, self._flat
        settings, bf16, device = self._settings, self._bf16, self._device
        is_partial = self._owns is not None

        def step(tensors: Tensors) -> Tensors:
            with precision(device, bf16):
                value, statistics = loss(module, make_batch(form, tensors), settings)
            numbers = value.detach().reshape(()), *as_tensors(statistics, value).values()
            for position, gradient in gradients_of(value, flat, is_partial).items():
                view = flat.views[int(position)]
                view.permute(memory_order(view)).copy_(gradient)
            # Neighbours in one tensor, so that one copy keeps them all.
            joined = torch.stack([each.float() for each in numbers])
            return {_ALL: joined} | dict(zip(statistics, joined[1:], strict=True))

        roots = module, loss, make_batch, settings, flat.parameters
        return Graphed(step, roots, inputs, self._learning)

    def backward(self, batch: Request, settings: object) -> None:
        graph = self._graph_for(batch, settings)
        if graph and (results := graph.play()):
            self._last_loss, *values = results[_ALL].clone().unbind()
            self._history.append(dict(zip(list(results)[1:], values, strict=True)))
        else:
            tensors = {name: to_device(each, self._batch_device) for name, each in batch[1].items()}
            super().backward(self._make_batch(batch[0], tensors), settings)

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
