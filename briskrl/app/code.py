"""The user's code that a run uses, and what follows when that has changed.

Hooks that only report or save are not hashed. Of an object such as `args`, only the fields that are
read count, and code without a source file counts only by its name and arguments.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

from gymnasium.envs.registration import EnvSpec

from briskrl.agents import Agent
from briskrl.app.hooks import HOOKS, versions
from briskrl.app.routing import Router
from briskrl.backends.checks import Checks
from briskrl.definitions import is_built_in, is_library, name_of
from briskrl.envs.given import GivenEnv
from briskrl.envs.registry import resolve_env
from briskrl.fingerprints import BUILT_IN_CODE, REGISTRATION, fingerprint, fingerprint_of_files
from briskrl.imports import locate
from briskrl.ppo import PPO
from briskrl.seeding import derive_seed, separate_randomness
from briskrl.state import State

# Overrides of these watch a run. They change neither what it learns nor how that is scored.
_OBSERVERS = {"report", "save_checkpoint", "dump_failure_buffer", "build_infos_aggregator"}
_ENVIRONMENTS = {"env", "env_kwargs", "eval_env_kwargs", "wrappers"}
_BETWEEN_ACTING_STEPS = {"make_env", "make_vec_envs", "build_sampler", "self_play_opponent"}
_CALLBACK, _ARGUMENTS = "the callback ", "the arguments of "


def describe_code(router: Router) -> dict[str, str]:
    """Return a digest for each hook, setting and callback that has code of the user's."""
    owner, options = router.owner, router.schema.options
    code = {BUILT_IN_CODE: fingerprint_of_files(inspect.getfile(PPO), inspect.getfile(Agent))}
    own_classes = [base for base in owner.__mro__[:-1] if not is_built_in(base)]
    for hook in HOOKS:
        overrides = [method for _, method in versions(owner, hook)[:-1]]
        if overrides and hook not in _OBSERVERS:
            code[hook] = fingerprint(*overrides, *own_classes, without=HOOKS)
    if not is_built_in(router.schema.algorithm):
        code["algorithm"] = fingerprint(router.schema.algorithm)
    # A module may draw as it is imported. Building the environments would import it with this seed.
    with separate_randomness(derive_seed(router.config["seed"], False)):
        for key, value in router.config.items():
            names_code = key in options and options[key].names_code
            is_path = names_code or key.startswith("self_play_")
            if key not in ("callbacks", "algorithm", "cluster") and (
                found := list(_definitions(key, value, is_path))
            ):
                code[key] = fingerprint(*found)
        if isinstance(env := router.config["env"], str):
            with suppress(Exception):
                if spec := _spec_of(resolve_env(env)):
                    code[REGISTRATION] = fingerprint(spec.kwargs, spec.max_episode_steps)
        names: list[str] = []
        for callback in router.config["callbacks"]:
            if found := list(_definitions("callbacks", callback, is_path=True)):
                names.append(name_of(found[0]))
                name = f"{names[-1]} {names.count(names[-1])}".removesuffix(" 1")
                kinds = [each if inspect.isroutine(each) else _class_of(each) for each in found]
                code[_CALLBACK + name] = fingerprint(*kinds)
                code[_ARGUMENTS + name] = fingerprint(*found)
    return code


def describe_environment(router: Router) -> str:
    """Return a digest of the code and the arguments that build the environments."""
    code = describe_code(router)
    makers = {*_ENVIRONMENTS, REGISTRATION, "make_env", "make_vec_envs"}
    arguments = router.config["env_kwargs"], router.config["eval_env_kwargs"]
    return fingerprint([code.get(key) for key in sorted(makers)], arguments)


def checks_for(owner: type, code: Mapping[str, str]) -> Checks:
    """An environment alone is handed nothing that a step reads, so it needs no checks."""
    own = code.keys() - {BUILT_IN_CODE, REGISTRATION}
    checks = Checks(is_on=bool(own - _ENVIRONMENTS) or not is_built_in(owner), code=dict(code))
    checks.has_own_envs = bool(own & (_ENVIRONMENTS | _BETWEEN_ACTING_STEPS))
    return checks


def _class_of(value: object) -> type:
    return value if isinstance(value, type) else type(value)


def _definitions(key: object, value: object, is_path: bool) -> Iterator[object]:
    """Yield the functions, classes and objects that a setting holds, or names by import path."""
    if isinstance(value, Mapping):
        for inner, item in value.items():
            yield from _definitions(inner, item, is_path=inner == "_target_")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _definitions(key, item, is_path)
    elif isinstance(value, str):
        with suppress(Exception):  # building it will raise this again, and say more
            if key == "env":
                yield from _behind(resolve_env(value))
            elif is_path and (":" in value or ("." in value and "opponent" not in str(key))):
                yield locate(value)
    elif isinstance(value, GivenEnv):
        yield value.name, value.arguments, *value.layers
    elif callable(value) or key == "callbacks" or not is_library(type(value)):
        yield value


def _behind(builder: object) -> Iterator[object]:
    """Yield what builds an environment. Of a registered id, only if the user registered it."""
    if not (isinstance(builder, partial) and is_built_in(builder.func)):
        yield builder
    elif spec := _spec_of(builder):
        creator = (
            locate(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        )
        if not is_library(creator):
            yield creator


def _spec_of(builder: object) -> EnvSpec | None:
    first, *_ = builder.args if isinstance(builder, partial) and builder.args else [None]
    return first if isinstance(first, EnvSpec) else None


def changed_code(saved: State, now: State) -> list[str] | None:
    """Return what has other code in two records of provenance, or None if that is not known."""
    if saved["code"] is None:
        return None
    before, after = dict(saved["code"]), dict(now["code"])
    if saved["versions"].get("briskrl") != now["versions"].get("briskrl"):
        before[BUILT_IN_CODE] = after[BUILT_IN_CODE]  # an upgrade is no edit
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]


def edited_code(saved: State, now: State) -> list[str]:
    """Return the changes after which scores start afresh.

    `callbacks` is a free key, so adding one, removing one or giving other arguments is not such.
    """
    return [
        name
        for name in changed_code(saved, now) or ()
        if not name.startswith(_ARGUMENTS)
        if not name.startswith(_CALLBACK) or (name in saved["code"] and name in now["code"])
    ]


def listed(changes: list[str]) -> str:
    """Name the changes. A callback's arguments change with the callback."""
    implied = {each.replace(_CALLBACK, _ARGUMENTS) for each in changes if _CALLBACK in each}
    return ", ".join(each for each in changes if each not in implied)
