"""Route a flat config to the hooks that name its keys."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from inspect import Parameter
from typing import Any, NamedTuple, TypeVar, cast

from briskrl.config import DEFAULTS
from briskrl.errors import UserError
from briskrl.imports import named_by
from briskrl.storage.sources import CheckpointReader

Function = TypeVar("Function", bound=Callable[..., object])
Result = TypeVar("Result")
Config = Mapping[str, Any]  # flat and validated. config.py gives each key's type

_PARTS = ("envs", "device", "agent", "optimizer")
# Each hook, and what it may name beside the config's keys. In any other hook, such a name is free
# to be an option of the user's.
HOOKS: dict[str, tuple[str, ...]] = {
    "args_to_methods": (),
    "structure_config": ("config",),
    "run": (),
    "make_env": ("rank", "evaluating", "curriculum_setting", "render_mode"),
    "make_vec_envs": ("evaluating", "task", "curriculum_setting"),
    "build_agent": ("envs", "device"),
    "build_optimizer": ("envs", "device", "agent"),
    "build_rollouts": _PARTS,
    "build_ppo": _PARTS,
    "build_learner": (*_PARTS, "rollouts", "process_group"),
    "build_sampler": ("envs", "device", "agent", "rollouts", "scheduler"),
    "build_infos_aggregator": (),
    "initialize_curriculum": ("curriculum_state",),
    "build_failure_buffer": (),
    "dump_failure_buffer": ("run", "failure_buffer"),
    "evaluate": ("run",),
    "report": ("run", "frames", "metrics"),
    "save_checkpoint": ("run", "path"),
    "load_checkpoint": ("run", "path"),
}
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Router:
    """Calls a trainer's hooks, each with the config keys and the context that it names.

    It never changes: `replace` returns another.

    Args:
        routes: by hook, the values that it gets in place of the config's.
        checkpoints: the reader through which any settings were inherited from `load_path`.
    """

    def __init__(
        self,
        owner: type,
        config: Config,
        routes: Mapping[str, Config] | None = None,
        checkpoints: CheckpointReader | None = None,
    ) -> None:
        self.owner = owner
        self.config: Config = dict(config)
        self._routes = routes or {}
        self.checkpoints = checkpoints or CheckpointReader()

    @staticmethod
    def current() -> "Router":
        call = _current_call.get()
        if call is None:
            raise UserError("This hook can be called only during a run: use train() or main().")
        return call.router

    def arguments(self, hook: str) -> dict[str, Any]:
        return {**self.config, **self._routes.get(hook, {})}

    def replace(self, **changes: object) -> "Router":
        """Return a router that gives every hook these values."""
        routes = {hook: {**route, **changes} for hook, route in self._routes.items()}
        return Router(self.owner, {**self.config, **changes}, routes, self.checkpoints)

    def call(self, hook: str, /, **context: object) -> Any:
        """Call a hook. What it returns may be the user's, so the caller says what it expects."""
        _fill_in_overrides(self.owner)
        token = _current_call.set(_Call(self, hook, context))
        try:
            return getattr(self.owner, hook)()
        finally:
            _current_call.reset(token)

    def build(self, function: Callable[..., Result], /, *args: object, **context: object) -> Result:
        """Call any function or class with the config keys that it names."""
        named = named_by(function, self.config)
        for name in list(inspect.signature(function).parameters)[: len(args)]:
            named.pop(name, None)
        return function(*args, **(named | context))


class _Call(NamedTuple):
    router: Router
    hook: str
    context: dict[str, object]


_current_call: ContextVar[_Call | None] = ContextVar("current_call", default=None)


def call_in_any_process(owner: type, hook: str, config: Config, /, **context: object) -> object:
    """Call a hook with no router at hand. A partial of this pickles, for a worker."""
    return Router(owner, config).call(hook, **context)


def hook(function: Function) -> Function:
    """Fill in whatever a caller leaves out, so that `super().hook()` names only what it changes.

    It also lets a later release add a parameter to a hook without breaking any override.
    """
    return _filled(function, function.__name__, is_classmethod=True)


def _filled(function: Function, hook: str, is_classmethod: bool) -> Function:
    @functools.wraps(function)
    def filled(*args: object, **kwargs: object) -> object:
        positional = len(args) - 1 if is_classmethod else len(args)
        return function(*args, **_fill(function, hook, is_classmethod, positional, kwargs))

    vars(filled)["fills"] = function
    return cast(Function, filled)


def _fill_in_overrides(owner: type) -> None:
    """Do for each override what `hook` does, since a further subclass may call it by `super()`."""
    for name in HOOKS:
        for base, method in _versions(owner, name):
            if not _is_filled(method.__func__):
                filled = _filled(method.__func__, name, isinstance(method, classmethod))
                setattr(base, name, type(method)(filled))


def _is_filled(function: object) -> bool:
    # A user's decorator copies our mark onto its wrapper, but then wraps something else.
    inner = getattr(function, "fills", None)
    return inner is not None and inner is getattr(function, "__wrapped__", None)


def _fill(
    function: Callable[..., object],
    hook: str,
    is_classmethod: bool,
    positional: int,
    given: dict[str, object],
) -> dict[str, object]:
    """Return the keyword arguments for one version of a hook, which was given some already."""
    call = _current_call.get()
    if call is None:
        return given
    owner, config = call.router.owner, call.router.arguments(hook)
    context = call.context
    if call.hook != hook:  # one hook calls another
        context = {key: value for key, value in context.items() if key in HOOKS.get(hook, ())}

    own = list(inspect.signature(function).parameters.values())
    if is_classmethod and own[0].kind is not Parameter.VAR_POSITIONAL:
        del own[0]
    slots = [each for each in own if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    wanted = [each for each in own if each not in slots[:positional] and each.kind in _NAMED]
    parents = _signatures_after(function, owner, hook)
    if not parents:  # an override may pass on all that it was offered
        names = {each.name for each in own}
        offered = config.keys() | context.keys()
        given = {key: value for key, value in given.items() if key in names or key not in offered}

    is_called_by_router = call.hook == hook and len(parents) + 1 == len(_versions(owner, hook))
    filled = {}
    if _takes_any_keyword(own) and positional <= len(slots):
        for name in _named_through_kwargs(parents) - {each.name for each in own}:
            if name in context or name in config:
                filled[name] = context[name] if name in context else config[name]
    for parameter in wanted:
        name = parameter.name
        if name in context and not _is_users_task(hook, parameter):
            filled[name] = context[name]
        elif name in config:
            if is_called_by_router or not (parents and _keeps_own_default(parameter, config)):
                filled[name] = config[name]
        elif name not in given and parameter.default is parameter.empty:
            raise UserError(f"{owner.__name__}.{hook} needs {name}. Give {name}=...")
    return filled | given


def _keeps_own_default(parameter: Parameter, config: Config) -> bool:
    """Whether an override has a default for one of our keys, which the user has left alone."""
    name = parameter.name
    has_default = parameter.default is not parameter.empty
    return has_default and name in DEFAULTS and bool(config[name] == DEFAULTS[name])


def _takes_any_keyword(parameters: Iterable[Parameter]) -> bool:
    return any(each.kind is Parameter.VAR_KEYWORD for each in parameters)


def _named_through_kwargs(parents: list[inspect.Signature]) -> set[str]:
    """Return what `**kwargs` receives: the parent's names, and so on if that has `**kwargs`."""
    names: set[str] = set()
    for parent in parents:
        names |= {name for name, each in parent.parameters.items() if each.kind in _NAMED}
        if not _takes_any_keyword(parent.parameters.values()):
            break
    return names


def _is_users_task(hook: str, parameter: Parameter) -> bool:
    """Whether it is a `task` with a default of its own, and so not the curriculum's."""
    has_default = parameter.default is not parameter.empty and parameter.default is not None
    return hook == "make_vec_envs" and parameter.name == "task" and has_default


def _versions(owner: type, hook: str) -> list[tuple[type, "classmethod | staticmethod"]]:
    """Return each class's own version of a hook, the most derived first."""
    found: list[tuple[type, classmethod | staticmethod]] = []
    for base in owner.__mro__:
        if hook in vars(base):
            method = vars(base)[hook]
            if not isinstance(method, classmethod | staticmethod):
                raise UserError(f"{base.__name__}.{hook} must be a @classmethod or @staticmethod.")
            found.append((base, method))
    return found


def _signatures(owner: type, hook: str) -> list[inspect.Signature]:
    return [inspect.signature(method.__get__(None, owner)) for _, method in _versions(owner, hook)]


def _signatures_after(function: object, owner: type, hook: str) -> list[inspect.Signature]:
    """Return the signatures of the versions that `super()` leads to from this one."""
    for position, (_, method) in enumerate(_versions(owner, hook)):
        if getattr(method.__func__, "fills", None) is function:
            return _signatures(owner, hook)[position + 1 :]
    return []


def parameters(owner: type, hook: str) -> dict[str, Parameter]:
    """Return the parameters that a hook names, across the class's bases."""
    named: dict[str, Parameter] = {}
    for signature in reversed(_signatures(owner, hook)):
        named |= {key: each for key, each in signature.parameters.items() if each.kind in _NAMED}
    return named


def settings_of(owner: type, hook: str) -> dict[str, Parameter]:
    """Return the parameters of a hook that the config fills."""
    return {
        key: each
        for key, each in parameters(owner, hook).items()
        # `device` is a key too: the hook gets the device that it stands for.
        if key not in HOOKS[hook] or key == "device" or _is_users_task(hook, each)
    }


def is_overridden(owner: type, hook: str) -> bool:
    return len(_versions(owner, hook)) > 1
