"""A reward model as a part of the checkpoint."""

import random
from collections import deque
from collections.abc import Iterator
from functools import reduce
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from briskrl.errors import UserError
from briskrl.rewards.model import RewardModel
from briskrl.state import State
from briskrl.storage.checkpoints import pack
from briskrl.storage.weights import OptimizerState

Path = tuple[str, ...]  # of attributes, from the model
_NUMBERS = (bool, int, float, np.generic, type(None))
_DATA = (Tensor, np.ndarray, list, dict, set, deque)
_CONSTANT = (str, bytes, tuple, slice, PurePath, Space, torch.device, torch.dtype, np.dtype)
_GENERATORS = (np.random.RandomState, random.Random, torch.Generator)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_DEEPEST = 4  # of objects that are no modules


class ModelState:
    """Saves the model's state dict, and the attributes of it, its layers and its helper objects.

    A number that is as the constructor left it is a setting, and is not saved.

    Attributes:
        unsaved: the attributes that a checkpoint cannot hold.
    """

    def __init__(self, model: RewardModel, device: torch.device) -> None:
        self._model, self._device = model, device
        self.unsaved: list[str] = []
        self._holders: list[Path] = []  # the objects whose plain attributes are saved
        self._optimizers: dict[Path, OptimizerState] = {}
        self._stateful: list[Path] = []
        self._left_out: set[Path] = set()
        for name, module in model.named_modules():
            if not type(module).__module__.startswith("torch."):
                self._survey(tuple(filter(None, name.split("."))), depth=0)
        self._settings = {path: x for path, x in self._attributes() if isinstance(x, _NUMBERS)}

    def _at(self, path: Path) -> Any:
        return reduce(getattr, path, self._model)

    def _survey(self, holder: Path, depth: int) -> None:
        self._holders.append(holder)
        for name, value in vars(self._at(holder)).items():
            path, is_ours = (*holder, name), type(value).__module__.startswith("briskrl.")
            if name in _OF_EVERY_MODULE or is_ours or isinstance(value, _CONSTANT):
                self._left_out.add(path)
            elif isinstance(value, torch.optim.Optimizer):
                self._optimizers[path] = OptimizerState(value, self._model)
            elif isinstance(value, np.random.Generator) or _can_be_packed(value):
                continue
            elif hasattr(value, "load_state_dict"):
                self._stateful.append(path)
            elif hasattr(value, "__dict__") and not isinstance(value, _DATA + _GENERATORS):
                if depth < _DEEPEST and not isinstance(value, type):
                    self._survey(path, depth + 1)
            else:
                self._left_out.add(path)
                if not callable(value):
                    self.unsaved.append(".".join(path))

    def _attributes(self) -> Iterator[tuple[Path, object]]:
        for holder in self._holders:
            for name, value in vars(self._at(holder)).items():
                if (*holder, name) not in self._left_out:
                    yield (*holder, name), value

    def state_dict(self) -> State:
        attributes = dict(self._attributes())
        return {
            "model": self._model.state_dict(),
            "optimizers": {path: each.state_dict() for path, each in self._optimizers.items()},
            "stateful": {path: self._at(path).state_dict() for path in self._stateful},
            "generators": {
                path: each.bit_generator.state
                for path, each in attributes.items()
                if isinstance(each, np.random.Generator)
            },
            "attributes": {
                path: each
                for path, each in attributes.items()
                if isinstance(each, _NUMBERS + _DATA) and self._settings.get(path, ...) is not each
            },
        }

    def load_state_dict(self, state: State) -> None:
        try:
            self._model.load_state_dict(state["model"])
            for path, saved in state["optimizers"].items():
                self._optimizers[path].load_state_dict(saved)
            for path, saved in state["stateful"].items():
                self._at(path).load_state_dict(saved)
            for path, saved in state["generators"].items():
                self._at(path).bit_generator.state = saved
            for path, value in state["attributes"].items():
                moved = value.to(self._device) if isinstance(value, Tensor) else value
                setattr(self._at(path[:-1]), path[-1], moved)
        except (RuntimeError, KeyError, AttributeError) as error:
            raise UserError(f"The reward model is not the one that was saved: {error}") from None


def _can_be_packed(value: object) -> bool:
    if not isinstance(value, _NUMBERS + _DATA):
        return False
    try:
        pack(value)
    except UserError:
        return False
    return True
