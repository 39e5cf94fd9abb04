"""Build a torch optimiser from the config."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from briskrl.errors import UserError, did_you_mean
from briskrl.imports import instantiate, locate

OptimizerSetting = str | Callable[..., torch.optim.Optimizer]  # the config's `optimizer`
_BY_NAME = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
}
_EPSILON = 1e-5  # as in SB3 and CleanRL
_SKIPPED_BY_COMPILER = ("add_param_group", "state_dict", "load_state_dict")
_MARK = "__dynamo_disable"


@contextmanager
def without_compiler() -> Iterator[None]:
    """Build, save or load an optimiser without importing torch's compiler, which takes 2 seconds.

    These methods import it only to tell it to skip them, and not if they have a mark that it has
    been told. Should torch drop the mark, they merely import it again.
    """
    methods = (getattr(torch.optim.Optimizer, name) for name in _SKIPPED_BY_COMPILER)
    inner = [each.__wrapped__ for each in methods if hasattr(each, "__wrapped__")]
    unmarked = [each for each in inner if _MARK not in vars(each)]
    for function in unmarked:
        vars(function)[_MARK] = function
    try:
        yield
    finally:
        for function in unmarked:
            del vars(function)[_MARK]


def check_optimizer(optimizer: OptimizerSetting, kwargs: dict[str, object]) -> None:
    """Refuse a name, or arguments of one of torch's own, before anything else is built."""
    if isinstance(optimizer, str) and optimizer.isidentifier():
        make_optimizer(optimizer, [torch.zeros(1, 1, requires_grad=True)], 1.0, kwargs)


def parameter_groups(agent: torch.nn.Module, critic_rate: float | None) -> list[dict[str, object]]:
    """Return all parameters as one group; or if it has a rate, the critic's own as a second."""
    if critic_rate is None:
        return [{"params": list(agent.parameters())}]
    named = list(agent.named_parameters())
    return [
        {"params": [each for name, each in named if not name.startswith("critic")]},
        {"params": [each for name, each in named if name.startswith("critic")], "lr": critic_rate},
    ]


def make_optimizer(
    optimizer: OptimizerSetting,
    parameters: Iterable[torch.Tensor | dict[str, object]],
    learning_rate: float,
    kwargs: dict[str, object],
) -> torch.optim.Optimizer:
    kind: Any = optimizer
    if isinstance(optimizer, str) and ("." in optimizer or ":" in optimizer):
        kind = locate(optimizer)
    elif isinstance(optimizer, str) and not (kind := _BY_NAME.get(optimizer.lower())):
        hint = did_you_mean(optimizer, _BY_NAME)
        raise UserError(f"optimizer={optimizer} is not in torch.optim, nor an import path.{hint}")
    if kind is torch.optim.LBFGS:
        raise UserError(
            f"optimizer={optimizer} needs a closure, and a step computes its loss once."
        )
    defaults: dict[str, object] = {}
    if kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop):
        defaults["eps"] = _EPSILON
    if kind in (torch.optim.Adam, torch.optim.AdamW) and "foreach" not in kwargs:
        defaults["fused"] = True
    try:
        with without_compiler():
            return kind(parameters, lr=learning_rate, **(defaults | instantiate(kwargs)))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"optimizer={optimizer} refuses optimizer_kwargs={kwargs}: {error}"
        ) from None
