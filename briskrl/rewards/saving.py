"""A reward model as a part of the checkpoint."""

from collections import deque

import numpy as np
import torch
from torch import Tensor, nn

from briskrl.errors import UserError
from briskrl.rewards.model import RewardModel
from briskrl.state import State
from briskrl.storage.checkpoints import pack
from briskrl.storage.weights import OptimizerState

_NUMBERS = (bool, int, float, np.generic, type(None))
_DATA = (Tensor, np.ndarray, list, dict, set, deque)


class ModelState:
    """Its state dict, its generator, and each attribute that is an optimiser or plain data.

    A number that is as the constructor left it is a setting, and is not saved.
    """

    def __init__(self, model: RewardModel, device: torch.device) -> None:
        self._model, self._device, own = model, device, vars(model)
        self._optimizers = {
            name: OptimizerState(each, model)
            for name, each in own.items()
            if isinstance(each, torch.optim.Optimizer)
        }
        self._settings = {name: each for name, each in own.items() if isinstance(each, _NUMBERS)}
        self._left_out = {*vars(nn.Module()), *(k for k, x in own.items() if not _can_be_saved(x))}

    def _is_setting(self, name: str, value: object) -> bool:
        return isinstance(value, _NUMBERS) and self._settings.get(name, ...) is value

    def state_dict(self) -> State:
        model = self._model
        return {
            "model": model.state_dict(),
            "generator": model.generator.bit_generator.state,
            "optimizers": {name: each.state_dict() for name, each in self._optimizers.items()},
            "attributes": {
                name: each
                for name, each in vars(model).items()
                if isinstance(each, _NUMBERS + _DATA) and name not in self._left_out
                if not self._is_setting(name, each)
            },
        }

    def load_state_dict(self, state: State) -> None:
        model = self._model
        try:
            model.load_state_dict(state["model"])
        except RuntimeError as error:
            raise UserError(f"The reward model is not the one that was saved. {error}") from None
        model.generator.bit_generator.state = state["generator"]
        for name, optimizer in self._optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])
        for name, value in state["attributes"].items():
            setattr(model, name, value.to(self._device) if isinstance(value, Tensor) else value)


def _can_be_saved(value: object) -> bool:
    if not isinstance(value, _NUMBERS + _DATA):
        return False
    try:
        pack(value)
    except UserError:
        return False
    return True
