"""A fast PPO trainer. These names are the public interface, with the hooks and config keys."""

import importlib
from typing import TYPE_CHECKING

from briskrl import bare_names, checkout
from briskrl.errors import UserError

if TYPE_CHECKING:
    from briskrl.trainer import Callback, Learner, Trainer, load_policy, train

__all__ = ["Callback", "Learner", "Trainer", "UserError", "load_policy", "train"]


def __getattr__(name: str) -> object:
    # Lazy, because workers import this package and must not import torch.
    if name not in __all__:
        raise AttributeError(f"module 'briskrl' has no attribute {name!r}")
    return getattr(importlib.import_module("briskrl.trainer"), name)


bare_names.install()
if checkout.IS_CHECKOUT:
    checkout.install()
