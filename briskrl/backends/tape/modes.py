"""Switch a module between training and evaluation, without the cost of `train()`."""

from torch import nn


class Modes:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._look()

    def _look(self) -> None:
        modules = list(self._module.modules())
        self._attributes = [vars(each) for each in modules]
        self._children = [each._modules for each in modules if each._modules]
        self._before = [dict(each) for each in self._children]
        self._is_plain = all(
            type(each).train is nn.Module.train and type(each).eval is nn.Module.eval
            for each in modules
        )

    def set(self, is_training: bool) -> None:
        if self._children != self._before:
            self._look()
        if not self._is_plain:
            (self._module.train if is_training else self._module.eval)()
            return
        for attributes in self._attributes:
            attributes["training"] = is_training
