"""The rules, by the names of their operations."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from briskrl.backends.tape.writer import Operand

Rule = Callable[..., Operand | Sequence[Operand | None]]
Function = TypeVar("Function", bound=Rule)
POINTWISE: dict[str, Rule] = {}
SHAPED: dict[str, Rule] = {}


class NoRule(Exception):
    """A rule does not cover these arguments."""


def only_if(condition: object) -> None:
    if not condition:
        raise NoRule


def pointwise(function: Function) -> Function:
    POINTWISE[function.__name__.strip("_")] = function
    return function


def shaped(function: Function) -> Function:
    SHAPED[function.__name__.strip("_")] = function
    return function
