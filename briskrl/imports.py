"""Find the users' modules and objects that a config names."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeVar

from briskrl.credentials import Secret
from briskrl.errors import UserError, did_you_mean

Value = TypeVar("Value")


def import_module(name: str) -> ModuleType:
    """Import a module, looking in the working directory too."""
    folder = os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        message = f"There is no module {name!r}, installed or in {folder}."
        if error.name == "examples":
            message += " briskrl's own examples are not installed, so run those in its repository."
        raise UserError(message) from None


def locate(path: str) -> Any:
    """Return the object at `module:name` or `module.name`."""
    module, _, attributes = path.partition(":") if ":" in path else path.rpartition(".")
    if not module or not attributes or module.startswith("."):
        raise UserError(f"{path!r} is not an import path. Write it as module:name.")
    found: Any = import_module(module)
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            hint = did_you_mean(attribute, dir(found))
            raise UserError(f"{path}: {module} has nothing named {attribute!r}.{hint}")
        found = getattr(found, attribute)
    return found


def instantiate(value: object, *arguments: object) -> Any:
    """Build each mapping that has a `_target_`, at any depth, and leave other values as they are.

    Hydra's own function would turn tuples into lists and copy the objects that a notebook passes.
    """
    if type(value) is list:
        return [instantiate(item) for item in value]
    if type(value) is not dict:
        return str(value) if isinstance(value, Secret) else value
    keywords = {key: instantiate(item) for key, item in value.items()}
    if "_target_" not in keywords:
        return keywords
    target = keywords.pop("_target_")
    target = locate(target) if isinstance(target, str) else target
    arguments = (*arguments, *keywords.pop("_args_", ()))
    keywords |= {
        key: tuple(keywords[key])
        for key, parameter in _parameters(target).items()
        if type(keywords.get(key)) is list and _wants_tuple(parameter.annotation)
    }
    if keywords.pop("_partial_", False):
        return lambda *later, **more: target(*arguments, *later, **{**keywords, **more})
    return target(*arguments, **keywords)


def _wants_tuple(annotation: object) -> bool:
    """YAML has no tuples. The annotation may be text, with names that cannot be looked up."""
    outermost = re.sub(r"(tuple|list|sequence)\[.*?\]+", r"\1", str(annotation).lower())
    return "tuple" in outermost and not re.search("list|sequence|iterable|any", outermost)


def _parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # some classes written in C have no signature
        return {}


def named_by(function: Callable[..., object], offered: Mapping[str, Value]) -> dict[str, Value]:
    """Return those of the offered arguments that the function's signature names."""
    parameters = _parameters(function)
    return {name: value for name, value in offered.items() if name in parameters}


def takes(function: Callable[..., object], name: str) -> bool:
    """Whether the function accepts this keyword, by name or in `**kwargs`."""
    try:
        inspect.signature(function).bind_partial(**{name: None})
    except (TypeError, ValueError):
        return False
    return True
