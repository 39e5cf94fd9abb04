"""Route a flat config to the hooks that name its keys."""

import dataclasses
import dis
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any, NamedTuple, TypeVar, cast

from briskrl.algorithm import Algorithm
from briskrl.app.hooks import HOOKS, NAMED, is_overridden, private_names, signatures, versions
from briskrl.app.schema import Schema
from briskrl.definitions import is_built_in
from briskrl.errors import UserError
from briskrl.imports import named_by
from briskrl.migrations import OWN
from briskrl.settings.stored_form import stored
from briskrl.storage.sources import CheckpointReader

Function = TypeVar("Function", bound=Callable[..., object])
Result = TypeVar("Result")
Config = Mapping[str, Any]  # flat and validated. The schema gives each key's type


@dataclass
class Router:
    """Calls a trainer's hooks, each with the config keys and the context that it names.

    Attributes:
        checkpoints: the reader through which any settings were inherited from `load_path`.
        given: the keys that the user has set, or `of_experiment` has.
        routes: by hook, the values that it gets in place of the config's.
        taken: a record, for `unused_keys`, of the keys that hooks have taken from the config, and
            of the hooks whose built-in version has run.
        called: the hooks of which any version has run.
        passed: the keys for which an override has given the built-in version a value of its own.
        from_env: the defaults that the environment has decided, once it is built.
        room: the capacities that sets have needed so far, in training (False) and in evaluation.
    """

    schema: Schema
    config: Config
    checkpoints: CheckpointReader = field(default_factory=CheckpointReader)
    given: frozenset[str] = frozenset()
    of_experiment: frozenset[str] = frozenset()
    routes: Mapping[str, Config] = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)
    called: set[str] = field(default_factory=set)
    passed: dict[str, object] = field(default_factory=dict)
    from_env: dict[str, object] = field(default_factory=dict)
    room: Mapping[bool, Mapping[str, int]] = field(default_factory=dict)

    @property
    def owner(self) -> type:
        return self.schema.owner

    @property
    def method(self) -> Algorithm:
        return self.schema.algorithm(self.config)

    @property
    def has_callbacks(self) -> bool:
        """Whether there may be any, of the user's or of the method's."""
        is_own = not is_built_in(self.schema.algorithm.callbacks)
        return bool(
            self.config["callbacks"] or is_own or is_overridden(self.owner, "build_callbacks")
        )

    def stored_settings(self) -> Config:
        """Return the config as a run's files hold it."""
        never_stored = "log_dir", "config_file", "trust_code", "cluster"
        return dict(stored({k: x for k, x in self.config.items() if k not in never_stored}))

    def arguments(self, hook: str) -> dict[str, Any]:
        return {**self.config, **self.routes.get(hook, {})}

    def replace(self, **changes: object) -> "Router":
        """Return a router that gives every hook these values, and keeps the same records."""
        routes = {hook: {**route, **changes} for hook, route in self.routes.items()}
        return dataclasses.replace(self, config={**self.config, **changes}, routes=routes)

    def call(self, hook: str, /, **context: object) -> Any:
        """Call a hook. What it returns may be the user's, so the caller says what it expects."""
        _fill_in_overrides(self.owner)
        token = _current_call.set(_Call(self, hook, context, passed_on={}))
        try:
            return getattr(self.owner, hook)()
        finally:
            _current_call.reset(token)

    def offer(self, hook: str, /, **context: object) -> Any:
        """Call a hook with as much of the context as it may name."""
        return self.call(hook, **{key: x for key, x in context.items() if key in HOOKS[hook]})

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
    # Arguments that an override was given and does not name. The parent that does takes them out.
    passed_on: dict[str, object]


_current_call: ContextVar[_Call | None] = ContextVar("current_call", default=None)


@dataclass
class HookCall:
    """A call of a hook that can be pickled, so that a worker can make it without the router."""

    owner: type
    hook: str
    config: Config
    context: Config
    keys_used: set[str]

    def __call__(self, **more: object) -> object:
        router = Router(Schema(self.owner), self.config, taken=self.keys_used)
        return router.call(self.hook, **self.context, **more)


def hook(function: Callable[..., Result]) -> Callable[..., Result]:
    """Fill in whatever a caller leaves out, so that `super().hook()` names only what it changes.

    It also lets a later release add a parameter to a hook without breaking any override. To a type
    checker it takes any arguments, as its overrides and their calls of `super()` do.
    """
    return _filled(function, function.__name__, is_classmethod=True)


def _filled(function: Function, hook: str, is_classmethod: bool) -> Function:
    @functools.wraps(function)
    def filled(*args: object, **kwargs: object) -> object:
        return _call_filled(function, hook, is_classmethod, args, kwargs)

    vars(filled)["fills"] = function
    return cast(Function, filled)


def _fill_in_overrides(owner: type) -> None:
    """Do for each override what `hook` does, since a further subclass may call it by `super()`."""
    for name in HOOKS:
        for base, method in versions(owner, name):
            if not _is_filled(method.__func__):
                filled = _filled(method.__func__, name, isinstance(method, classmethod))
                setattr(base, name, type(method)(filled))


def _is_filled(function: object) -> bool:
    # A user's decorator copies our mark onto its wrapper, but then wraps something else.
    inner = getattr(function, "fills", None)
    return inner is not None and inner is getattr(function, "__wrapped__", None)


def _call_filled(
    function: Callable[..., object],
    hook: str,
    is_classmethod: bool,
    args: tuple[object, ...],
    given: dict[str, object],
) -> object:
    """Call one class's version of a hook, with what it names beside what it was given."""
    call = _current_call.get()
    if call is None:
        return function(*args, **given)
    router, owner = call.router, call.router.owner
    router.called.add(hook)
    own = list(inspect.signature(function).parameters.values())
    positional = len(args)
    if is_classmethod:
        positional -= 1
        if own[0].kind is not Parameter.VAR_POSITIONAL:
            del own[0]
    parents = _signatures_after(function, owner, hook)
    if not parents:
        by_position = zip((each.name for each in own), args[len(args) - positional :], strict=False)
        _note_passed(call, hook, dict(by_position) | call.passed_on | given)
    passed_on = set(call.passed_on)
    arguments = _offered_to(call, hook, own, positional, parents)
    named = arguments.keys() if _reads_its_kwargs(function, own) else {each.name for each in own}
    router.taken |= (named & arguments.keys()) - given.keys() - passed_on
    arguments |= given
    for parameter in _unbound(own, positional):
        if parameter.name not in arguments and parameter.default is parameter.empty:
            name = parameter.name
            raise UserError(f"{owner.__name__}.{hook} needs {name}. Give {name}=...")

    unnamed = set() if _takes_any_keyword(own) else given.keys() - {each.name for each in own}
    if not parents:  # an override may pass on all that it was offered
        for name in unnamed & {*router.config, *call.context}:
            del arguments[name]
    for_parents = unnamed & {name for parent in parents for name in parent.parameters}
    if not for_parents:
        return function(*args, **arguments)

    call.passed_on.update({name: arguments.pop(name) for name in for_parents})
    result = function(*args, **arguments)
    if unused := sorted(for_parents & call.passed_on.keys()):
        raise UserError(
            f"{function.__qualname__} neither takes {unused[0]} nor calls a parent that does."
        )
    return result


def _note_passed(call: _Call, hook: str, arguments: Mapping[str, object]) -> None:
    router, config = call.router, call.router.arguments(hook)
    router.taken.add(hook)
    for key in arguments.keys() & config.keys() - {*call.context, *HOOKS.get(hook, ())}:
        if arguments[key] is not config[key] and not call.context.get("evaluating"):
            router.passed[key] = arguments[key]


def _offered_to(
    call: _Call, hook: str, own: list[Parameter], positional: int, parents: list[inspect.Signature]
) -> dict[str, object]:
    """Return the values of the parameters that a version of a hook names, or gets by `**kwargs`."""
    router, context = call.router, call.context
    config = router.arguments(hook)
    built_in = signatures(router.owner, hook)[-1]
    private = private_names(built_in)
    if call.hook != hook:  # one hook calls another
        context = {key: x for key, x in context.items() if key in {*HOOKS.get(hook, ()), *private}}

    wanted = [each.name for each in _unbound(own, positional)]
    if _takes_any_keyword(own) and positional <= len(_positional(own)):
        wanted += sorted(_named_through_kwargs(parents) - {each.name for each in own} - private)
    offered = {}
    for name in wanted:
        if name in call.passed_on:
            offered[name] = call.passed_on.pop(name)
        elif name in private and not parents:
            if name in ("router", "method"):
                offered[name] = router if name == "router" else router.method
            elif name in context:
                offered[name] = context[name]
        elif name in context and name not in private:
            offered[name] = context[name]
        elif parents and OWN + name in config and name in {each.name for each in own}:
            offered[name] = config[OWN + name]
        elif name in config:
            offered[name] = config[name]
    return offered


def _positional(parameters: list[Parameter]) -> list[Parameter]:
    return [each for each in parameters if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]


def _unbound(parameters: list[Parameter], positional: int) -> list[Parameter]:
    """Return the named parameters that so many positional arguments leave open."""
    bound = {each.name for each in _positional(parameters)[:positional]}
    return [each for each in parameters if each.kind in NAMED and each.name not in bound]


def _takes_any_keyword(parameters: Iterable[Parameter]) -> bool:
    return any(each.kind is Parameter.VAR_KEYWORD for each in parameters)


def _reads_its_kwargs(function: Callable[..., object], parameters: list[Parameter]) -> bool:
    names = {each.name for each in parameters if each.kind is Parameter.VAR_KEYWORD}
    code = getattr(inspect.unwrap(function), "__code__", None)
    if not names or code is None:
        return bool(names)
    mentioned = (each.argval for each in dis.get_instructions(code))
    # Since Python 3.13 one instruction may load two variables.
    flat = (name for each in mentioned for name in (each if isinstance(each, tuple) else [each]))
    return any(isinstance(name, str) and name in names for name in flat)


def _named_through_kwargs(parents: list[inspect.Signature]) -> set[str]:
    """Return what `**kwargs` receives: the parent's names, and so on if that has `**kwargs`."""
    names: set[str] = set()
    for parent in parents:
        names |= {name for name, each in parent.parameters.items() if each.kind in NAMED}
        if not _takes_any_keyword(parent.parameters.values()):
            break
    return names


def _signatures_after(function: object, owner: type, hook: str) -> list[inspect.Signature]:
    """Return the signatures of the versions that `super()` leads to from this one."""
    for position, (_, method) in enumerate(versions(owner, hook)):
        if getattr(method.__func__, "fills", None) is function:
            return signatures(owner, hook)[position + 1 :]
    return []
