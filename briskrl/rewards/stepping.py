"""A reward model's gradient steps and its forward pass: on the tape if possible."""

from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from briskrl.backends.choose import BackendOptions
from briskrl.backends.inference import Batched, where_it_runs
from briskrl.backends.torch_step import TorchGradientStep
from briskrl.errors import UserError, notify
from briskrl.interfaces import GradientStep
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


def _batch(form: object, tensors: Mapping[str, Tensor]) -> Experience | Tensors:
    assert isinstance(form, tuple)
    is_experience, _shapes = form
    return Experience.from_flat(tensors) if is_experience else dict(tensors)


class ModelBackend:
    """Computes a reward model's rewards, and takes its gradient steps.

    Args:
        example: one step, on the model's device.
    """

    def __init__(self, model: RewardModel, example: Experience, options: BackendOptions) -> None:
        self._model, self._device = model, example.actions.device
        is_float = all(each.dtype == torch.float32 for each in model.parameters())
        self._uses_tape = options.backend != "torch" and self._device.type == "cpu" and is_float
        blanks = {name: each[0].cpu().numpy() for name, each in example.flat().items()}
        self._forward = Batched(
            model,
            partial(_rewards, model),
            blanks,
            _ROWS_AT_ONCE,
            _ROWS_AT_ONCE,
            "the reward model",
        )
        self._step: GradientStep[Any, SimpleNamespace] | None = None

    @torch.no_grad()
    def rewards(self, experience: Experience) -> Tensor:
        pieces, flat = [], experience.flat()
        if self._uses_tape:
            self._forward.refresh()
        for first in range(0, experience.size, _ROWS_AT_ONCE):
            some = {name: each[first : first + _ROWS_AT_ONCE] for name, each in flat.items()}
            if self._uses_tape:
                found = self._forward({name: each.numpy() for name, each in some.items()})
                pieces.append(torch.from_numpy(found["rewards"].copy()))
            else:
                pieces.append(_rewards(self._model, some)["rewards"])
        return torch.cat(pieces)

    def describe(self) -> str:
        if not self._uses_tape:
            return "in PyTorch"
        self._forward.refresh()
        return self._forward.describe()

    def take_step(self, batch: Experience | Tensors) -> None:
        request: object = batch
        if self._uses_tape:
            flat = batch.flat() if isinstance(batch, Experience) else batch
            shapes = tuple((name, each.shape) for name, each in flat.items())
            arrays = {name: each.detach().numpy() for name, each in flat.items()}
            request = (isinstance(batch, Experience), shapes), arrays
        step = self._step = self._step or self._build_step(request)
        step.backward(request, _NO_SETTINGS)
        step.apply()

    def _build_step(self, request: Any) -> GradientStep[Any, SimpleNamespace]:
        model, optimizer = self._model, self._model.optimizer
        if optimizer is None:
            raise UserError(f"{type(model).__name__} calls learn, and has set no self.optimizer.")
        if not self._uses_tape:
            return TorchGradientStep(model, _loss, optimizer)
        from briskrl.backends.tape.helpers import Helpers  # a run in PyTorch need not load LLVM
        from briskrl.backends.tape.step import TapeGradientStep

        name = "the reward model's learning"
        step = TapeGradientStep(model, _loss, _batch, optimizer, None, Helpers(1), name=name)
        notify(f"the reward model learns {where_it_runs(step.tape_for(request, _NO_SETTINGS))}.")
        return step

    def pop_statistics(self) -> dict[str, float]:
        return self._step.pop_statistics() if self._step else {}
