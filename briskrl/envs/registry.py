"""Turn the `env` setting into a callable that builds it, in any process."""

import dataclasses
import importlib.util
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from briskrl.envs.adapters.old_gym import LegacyEnv
from briskrl.errors import UserError, did_you_mean
from briskrl.extras import require
from briskrl.imports import import_module, locate

# Families of ids that a package registers when imported: the pattern, the module, its extra.
_FAMILIES = (
    (r"ALE/.*|.*NoFrameskip-v\d", "ale_py", "atari"),
    (r"(MiniGrid|BabyAI)-.*", "minigrid", "minigrid"),
    (r"MinAtar/.*", "minatar", "minatar"),
    (r"popgym-.*", "popgym", "popgym"),
)
# Packages that are imported, if they are installed, for an id that nothing has registered yet.
_OTHERS = (
    (r"dm_control/.*", "shimmy"),
    (r"(Point|Ant)Maze_.*|(Fetch|Hand|Adroit|Franka).*", "gymnasium_robotics"),
    (r"[a-z-]+-v\d+", "highway_env"),
    (r"[A-Z]\w+-v[04]", "ale_py"),
    (r"rware-.*", "rware"),
    (r"[a-z0-9-]+-v\d+", "mo_gymnasium"),
)
# Gymnasium's own environments that need a further package: part of the entry point, the module.
_SIMULATORS = {".mujoco.": "mujoco", ".box2d.": "Box2D"}


def resolve_env(env: str | Callable[..., object]) -> Callable[..., object]:
    """Return what builds `env`. The result needs no registration in the process that calls it."""
    if callable(env):
        return env
    if env.startswith("dm_env_rpc:"):
        require("dm_env_rpc", "dm_env_rpc", "env=dm_env_rpc://")
        return _find_servers(env.removeprefix("dm_env_rpc://"))
    module, _, name = env.rpartition(":")
    if module == "envpool":
        require("envpool", "envpool", env)
        return partial(_make_envpool, name)
    if module == "pettingzoo":
        require("pettingzoo", "pettingzoo", env)
        return _find_pettingzoo(name)
    if module == "openspiel":
        require("pyspiel", "openspiel", env)
        return _find_openspiel(name)
    if module == "gym":
        require("gym", "gym", env)
    if module:
        imported = import_module(module)
        if re.fullmatch(r"[\w.]+", name) and (
            hasattr(imported, name.partition(".")[0]) or name not in gymnasium.registry
        ):
            return locate(env)
    for pattern, family, extra in _FAMILIES:
        if re.fullmatch(pattern, name) and name not in gymnasium.registry:
            require(family, extra, name)
            importlib.import_module(family)
            if family == "minatar":  # the only one that waits to be asked
                importlib.import_module("minatar.gym").register_envs()
    if not module:
        _import_provider(name)
    old_registry = sys.modules["gym"].envs.registry if "gym" in sys.modules else {}
    if name in old_registry and (module == "gym" or name not in gymnasium.registry):
        return partial(_make_old, old_registry[name])
    return partial(_make_registered, _find_spec(name, env))


def _find_servers(addresses: str) -> Callable[..., object]:
    from briskrl.envs.adapters.rpc_connection import read_addresses  # these need the extra
    from briskrl.envs.adapters.rpc_env import RpcEnv

    return partial(RpcEnv, read_addresses(addresses))


def _find_pettingzoo(name: str) -> Callable[..., object]:
    """Prefer the parallel form, whose agents act in one batch."""
    pettingzoo = importlib.import_module("pettingzoo")
    if name.startswith("mpe/"):
        require("mpe2", "pettingzoo", name)
        importlib.import_module("mpe2")  # it registers them
    registries = {"parallel": pettingzoo.parallel_registry, "aec": pettingzoo.aec_registry}
    for kind in registries:
        with suppress(pettingzoo.env_registry.exceptions.PettingZooRegistryError):
            return partial(_make_pettingzoo, kind, pettingzoo.spec(kind, name))
    hint = did_you_mean(name, [each for registry in registries.values() for each in registry])
    raise UserError(f"PettingZoo has no {name}.{hint} For your own, write env=module:function.")


def _make_pettingzoo(kind: str, spec: object, /, **kwargs: Any) -> object:
    return importlib.import_module("pettingzoo").make(kind, spec, **kwargs)


def _find_openspiel(name: str) -> Callable[..., object]:
    known, short = importlib.import_module("pyspiel").registered_names(), name.partition("(")[0]
    if short not in known:
        raise UserError(f"OpenSpiel has no {short}.{did_you_mean(short, known)}")
    return partial(_make_openspiel, name)


def _make_openspiel(name: str, /, render_mode: str | None = None, **kwargs: Any) -> object:
    pyspiel = importlib.import_module("pyspiel")
    parameters = pyspiel.game_parameters_from_string(name) | kwargs
    return pyspiel.load_game(parameters.pop("name"), parameters)


def _import_provider(name: str) -> None:
    for pattern, module in _OTHERS:
        is_wanted = re.fullmatch(pattern, name) and name not in gymnasium.registry
        if is_wanted and importlib.util.find_spec(module.partition(".")[0]):
            importlib.import_module(module)


def _find_spec(name: str, given: str) -> EnvSpec:
    versions = [spec for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0] == name]
    spec = gymnasium.registry.get(name) or max(versions, key=lambda s: s.version or 0, default=None)
    if spec is None:
        hint = did_you_mean(name, gymnasium.registry) or (
            " For your own, write env=module:Class, or env=module:Id-v0 if the module registers it."
        )
        raise UserError(f"env={given} is not a registered environment.{hint}")
    if not isinstance(spec.entry_point, str):
        return spec
    for fragment, module in _SIMULATORS.items():
        if spec.entry_point.startswith("gymnasium.") and fragment in spec.entry_point:
            require(module, module.lower(), name)
    if spec.entry_point.startswith("__main__"):  # a worker's __main__ is not the user's script
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def _make_registered(spec: EnvSpec, max_episode_steps: int | None = None, **kwargs: Any) -> object:
    return gymnasium.make(spec, max_episode_steps=max_episode_steps, **kwargs)


def _make_old(spec: Any, max_episode_steps: int | None = None, **kwargs: Any) -> object:
    # Not gym.make: its checker fails on NumPy 2, and its wrappers on a four-value step.
    creator = spec.entry_point
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    env = LegacyEnv(creator(**{**spec.kwargs, **kwargs}))
    limit = max_episode_steps or spec.max_episode_steps
    return gymnasium.wrappers.TimeLimit(env, limit) if limit else env


def _make_envpool(
    name: str, num_envs: int, seed: int, max_episode_steps: int | None = None, **kwargs: Any
) -> object:
    if max_episode_steps:
        kwargs["max_episode_steps"] = max_episode_steps
    envpool = importlib.import_module("envpool")
    return envpool.make(name, env_type="gymnasium", num_envs=num_envs, seed=seed, **kwargs)


def is_envpool(builder: Callable[..., object]) -> bool:
    return getattr(builder, "func", None) is _make_envpool


def is_registered(builder: Callable[..., object]) -> bool:
    """Whether it builds a registered id, and so takes `max_episode_steps` and `render_mode`."""
    return getattr(builder, "func", None) in (_make_registered, _make_old, _make_envpool)
