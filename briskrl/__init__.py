"""A fast PPO trainer. These names are the public interface, with the hooks and config keys."""

import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from briskrl.errors import UserError
from briskrl.imports import ROOT, TOP_LEVEL

if TYPE_CHECKING:
    from trainer import Callback, Trainer, load_policy, train

__all__ = ["Callback", "Trainer", "UserError", "load_policy", "train"]


def __getattr__(name: str) -> Any:
    # Lazy, because `trainer` imports this package, and because workers must not import torch.
    if name not in __all__:
        raise AttributeError(f"module 'briskrl' has no attribute {name!r}")
    for module in TOP_LEVEL:
        spec = importlib.util.find_spec(module)
        if spec and spec.origin and Path(spec.origin).resolve() != ROOT / f"{module}.py":
            raise ImportError(f"{spec.origin} hides briskrl's module {module!r}. Rename it.")
    return getattr(importlib.import_module("trainer"), name)
