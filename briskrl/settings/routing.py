"""Route a flat config to the hooks that name its keys."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from briskrl.errors import UserError
from briskrl.imports import named_by

Function = TypeVar("Function", bound=Callable[..., Any])
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_calling: ContextVar[tuple["Router", dict[str, Any]] | None] = ContextVar("calling", default=None)


def hook(function: Function) -> Function:
    """Fill in whatever a caller leaves out, so that `super().hook()` names only what it changes.

    It also lets a later release add a parameter to a hook without breaking any override.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def filled(*args: Any, **kwargs: Any) -> Any:
        if calling := _calling.get():
            router, context = calling
            offered = router.arguments(function.__name__) | context
            kwargs = {
                k: v for k, v in kwargs.items() if k in signature.parameters or k not in offered
            }
            unbound = list(signature.parameters)[len(args) :]
            kwargs = {name: offered[name] for name in unbound if name in offered} | kwargs
        return function(*args, **kwargs)

    return cast(Function, filled)


def _signatures(owner: type, name: str) -> list[inspect.Signature]:
    """Return the signature of each class's own version of a hook, the most derived first."""
    found = []
    for base in owner.__mro__:
        if name in vars(base):
            method = vars(base)[name]
            if not isinstance(method, classmethod | staticmethod):
                raise UserError(f"{base.__name__}.{name} must be a @classmethod or @staticmethod.")
            found.append(inspect.signature(method.__get__(None, owner)))
    return found


def parameters(owner: type, name: str) -> dict[str, inspect.Parameter]:
    """Return the parameters that a hook names, across the class's bases."""
    named: dict[str, inspect.Parameter] = {}
    for signature in reversed(_signatures(owner, name)):
        named |= {key: each for key, each in signature.parameters.items() if each.kind in _NAMED}
    return named


def is_overridden(owner: type, name: str) -> bool:
    return len(_signatures(owner, name)) > 1


class Router:
    """Calls a trainer's hooks, each with the config keys and the context that it names."""

    def __init__(self, owner: type, config: Mapping[str, Any]) -> None:
        self.owner, self.config = owner, dict(config)
        self.routes: Mapping[
            str, Mapping[str, Any]
        ] = {}  # by hook, where they are not the config's

    @staticmethod
    def current() -> "Router":
        calling = _calling.get()
        if calling is None:
            raise UserError("This hook can be called only during a run: use train() or main().")
        return calling[0]

    def arguments(self, name: str) -> dict[str, Any]:
        # The run's folder is known only once it has been claimed, which is after routing.
        folder = {"log_dir": self.config["log_dir"]} if self.config.get("log_dir") else {}
        return {**self.config, **self.routes.get(name, {}), **folder}

    def override(self, changes: Mapping[str, Any]) -> None:
        self.config |= changes
        self.routes = {
            name: {key: changes.get(key, value) for key, value in route.items()}
            for name, route in self.routes.items()
        }

    def call(self, name: str, /, **context: Any) -> Any:
        """Call a hook. `**kwargs` in an override receives what its parent names."""
        offered, arguments = self.arguments(name) | context, {}
        for depth, signature in enumerate(_signatures(self.owner, name)):
            for key, parameter in signature.parameters.items():
                if parameter.kind in _NAMED and key in offered:
                    arguments[key] = offered[key]
                elif (
                    parameter.kind in _NAMED and parameter.default is parameter.empty and not depth
                ):
                    raise UserError(f"{self.owner.__name__}.{name} needs {key}. Give {key}=...")
            if not any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
                break
        token = _calling.set((self, context))
        try:
            return getattr(self.owner, name)(**arguments)
        finally:
            _calling.reset(token)

    def build(self, function: Callable[..., Any], /, *args: Any, **context: Any) -> Any:
        """Call any function or class with the config keys that it names."""
        named = named_by(function, self.config)
        for name in list(inspect.signature(function).parameters)[: len(args)]:
            named.pop(name, None)
        return function(*args, **(named | context))

    def only(self, name: str, keys: Iterable[str]) -> "Router":
        """Return a router for one hook, with nothing else for a worker to unpickle."""
        arguments = self.arguments(name)
        return Router(self.owner, {key: arguments[key] for key in keys if key in arguments})
