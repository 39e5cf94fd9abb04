"""A reward model's gradient steps and its forward pass: on the tape if possible."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from briskrl.backends.engine import BackendOptions, Engine, Step
from briskrl.backends.inference import Batched
from briskrl.backends.requests import Request
from briskrl.errors import UserError, notify
from briskrl.rewards.model import Experience, RewardModel, Tensors

_ROWS_AT_ONCE = 256
_NO_SETTINGS = SimpleNamespace()


def _rewards(model: RewardModel, flat: Mapping[str, Tensor]) -> Tensors:
    return {"rewards": model(Experience.from_flat(flat)).float()}


def _loss(model: RewardModel, batch: object, settings: object) -> tuple[Tensor, Tensors]:
    result = model.loss(batch)
    if isinstance(result, Tensor):
        raise UserError("A loss must return a pair: the tensor, and a dict of statistics.")
    return result


@dataclass(eq=False)
class _Whole:
    """A batch that is not plain tensors by name, and so is handed to PyTorch as it is."""

    batch: object


def _batch(form: Hashable, tensors: Mapping[str, Tensor]) -> object:
    if isinstance(form, _Whole):
        return form.batch
    assert isinstance(form, tuple)
    is_experience, _shapes = form
    return Experience.from_flat(tensors) if is_experience else dict(tensors)


def _are_plain(tensors: Mapping[str, object]) -> bool:
    return all(
        type(each) is Tensor and not each.requires_grad and each.dtype != torch.bfloat16
        for each in tensors.values()
    )


class ModelBackend:
    """Computes a reward model's rewards, and takes its gradient steps.

    Args:
        example: one step, on the model's device.
        options: the learner's, of which only the backend applies.
    """

    def __init__(self, model: RewardModel, example: Experience, options: BackendOptions) -> None:
        self._model, self._device = model, example.actions.device
        self._options = BackendOptions(options.backend, checks=options.checks)
        engine = Engine(model, None, self._options, self._device)
        blanks = {name: each[0].cpu().numpy() for name, each in example.flat().items()}
        forward = partial(_rewards, model)
        self._forward = Batched(
            engine, forward, blanks, _ROWS_AT_ONCE, _ROWS_AT_ONCE, "the reward model"
        )
        self._step: Step | None = None

    @torch.no_grad()
    def rewards(self, experience: Experience) -> Tensor:
        pieces, flat = [], experience.flat()
        self._forward.refresh()
        for first in range(0, experience.size, _ROWS_AT_ONCE):
            some = {name: each[first : first + _ROWS_AT_ONCE] for name, each in flat.items()}
            if self._device.type == "cpu":
                found = self._forward({name: each.numpy() for name, each in some.items()})
                pieces.append(torch.from_numpy(found["rewards"].copy()))
            else:
                pieces.append(_rewards(self._model, some)["rewards"])
        return torch.cat(pieces)

    def describe(self) -> str:
        return self._forward.describe()

    def take_step(self, batch: Experience | Tensors) -> None:
        request = self._request_for(batch)
        self._options.checks.expect_changes()  # `update` runs between the steps
        step = self._step = self._step or self._build_step(request)
        step.backward(request, _NO_SETTINGS)
        step.apply()

    def _request_for(self, batch: Experience | Tensors) -> Request:
        flat = batch.flat() if type(batch) is Experience else batch
        if not (self._device.type == "cpu" and type(flat) is dict and _are_plain(flat)):
            return _Whole(batch), {}
        shapes = tuple((name, each.shape, each.dtype) for name, each in flat.items())
        arrays = {name: each.numpy() for name, each in flat.items()}
        return (type(batch) is Experience, shapes), arrays

    def _build_step(self, request: Request) -> Step:
        model, optimizer = self._model, self._model.optimizer
        if optimizer is None:
            raise UserError(f"{type(model).__name__} calls learn, and has set no self.optimizer.")
        engine = Engine(model, optimizer, self._options, self._device)
        name = "the reward model's learning"
        step = engine.gradient_step(_loss, _batch, request, _NO_SETTINGS, name=name)
        if engine.uses_tape:
            notify(f"the reward model learns {engine.where_it_learns()}.")
        return step

    def pop_statistics(self) -> dict[str, float]:
        self._options.checks.expect_changes()
        return self._step.pop_statistics() if self._step else {}
