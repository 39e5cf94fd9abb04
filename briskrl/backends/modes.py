"""Call a module's `train` and `eval`; or, where those only set flags, set the flags."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from briskrl.backends.checks import Checks

_methods_of = operator.attrgetter("train", "eval", "children", "__setattr__")
_PLAIN_METHODS = {_methods_of(nn.Module), _methods_of(nn.RNNBase)}


class Modes:
    """The real methods take 50 microseconds, which is as long as a short rollout."""

    def __init__(self, module: nn.Module, checks: Checks) -> None:
        self._module, self._checks = module, checks
        self._look()

    def _look(self) -> None:
        self._modules = list(self._module.modules())
        self._attributes = [vars(each) for each in self._modules]
        self._children = [each._modules for each in self._modules]
        self._before = [dict(each.items()) for each in self._children]
        self._version = -1

    def _only_sets_flags(self) -> bool:
        methods = set(map(_methods_of, set(map(type, self._modules))))
        return methods <= _PLAIN_METHODS and not any(
            "train" in each or "eval" in each for each in self._attributes
        )

    def set(self, is_training: bool) -> None:
        checks = self._checks
        if checks.is_on or self._version < 0:
            self._follow()
        if self._is_plain:
            for attributes in self._attributes:
                attributes["training"] = is_training
        else:
            (self._module.train if is_training else self._module.eval)()
            checks.expect_changes()

    def _follow(self) -> None:
        if self._checks.now() != self._version:
            if self._children != self._before:
                self._look()
            self._is_plain, self._version = self._only_sets_flags(), self._checks.version


@contextmanager
def pretending(module: nn.Module, is_training: bool) -> Iterator[None]:
    """Set the flags to record ahead of time, where backend=torch calls no `train` or `eval`."""
    flags = [(each, each.training) for each in module.modules()]
    for each, _ in flags:
        each.training = is_training
    try:
        yield
    finally:
        for each, was_training in flags:
            each.training = was_training
