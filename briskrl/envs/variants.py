"""One slot in a pool, and the environments that fill it for different tasks."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from briskrl.envs.adapters.old_gym import GymEnv, as_gymnasium, layers, owner_of
from briskrl.envs.make import is_batched
from briskrl.episodes import Info
from briskrl.errors import UserError
from briskrl.seeding import derive_seed
from briskrl.state import State, Stateful

_KEPT = 8  # built environments per slot. A curriculum may go back to any of its tasks
_in_use: WeakValueDictionary[int, object] = WeakValueDictionary()  # open environments, by id


@dataclass(frozen=True)
class Variant:
    """A task, as a pool needs it. Calling it builds its environment.

    Attributes:
        key: equal for tasks that one built environment can serve.
        built_with_setting: whether `build` has already taken the setting into account.
    """

    build: Callable[..., object]
    key: str = ""
    options: Any = None
    setting: object = None
    built_with_setting: bool = False

    def __call__(self, rank: int, seed: int) -> object:
        return self.build(rank=rank, seed=seed)


def constructor_seed(seed: int, index: int) -> int:
    return derive_seed(seed, "constructor", index)


@dataclass(frozen=True)
class StatefulLayers:
    """The layers of an environment that offer their state, outermost first."""

    owners: list[Stateful]

    @classmethod
    def of(cls, env: GymEnv) -> "StatefulLayers | None":
        offering = [each for each in layers(env) if owner_of(each, "state_dict") is each]
        owners = [each for each in offering if hasattr(each, "load_state_dict")]
        return cls(owners) if owners else None

    def state_dict(self) -> list[State]:
        return [owner.state_dict() for owner in self.owners]

    def load_state_dict(self, states: list[State]) -> None:
        for owner, state in zip(self.owners, states, strict=False):
            owner.load_state_dict(state)


class EnvSlot:
    """Holds the environment of the present task, and those of earlier ones for reuse."""

    def __init__(self, index: int, seed: int, variant: Variant, built: object) -> None:
        self._index, self._seed = index, seed
        self._built = {variant.key: self._adopt(built)}
        self._attributes: dict[str, object] = {}
        self._use(variant.key)
        self.variant: Variant | None = None

    def _adopt(self, built: object) -> GymEnv:
        if is_batched(built):
            raise UserError("it is a vector environment. Set num_workers=0.")
        env = as_gymnasium(built)
        innermost = layers(env)[-1]
        if id(innermost) in _in_use:
            raise UserError(
                "it is the very object that another environment is. `env` must build a new one at"
                " each call: write `lambda: MyEnv()`, not `lambda: env`."
            )
        with suppress(TypeError):  # a class with __slots__ may allow no weak reference
            _in_use[id(innermost)] = innermost
        return env

    def _use(self, key: str) -> None:
        self.env = self._built[key] = self._built.pop(key)  # the most recently used comes last
        self.masker = owner_of(self.env, "action_masks")
        self.stateful = StatefulLayers.of(self.env)

    def switch(self, variant: Variant) -> bool:
        """Prepare for a task, before a reset. Return whether a new environment was built."""
        is_new = variant.key not in self._built
        if is_new:
            env = self._adopt(variant(self._index, constructor_seed(self._seed, self._index)))
            self._built[variant.key] = env
            for name, value in self._attributes.items():
                _set(env, name, value)
            if len(self._built) > _KEPT:
                _close(self._built.pop(next(iter(self._built))))
        if self._built[variant.key] is not self.env:
            self._use(variant.key)
        if variant.setting is not None:
            if owner := owner_of(self.env, "set_curriculum"):
                owner.set_curriculum(copy.deepcopy(variant.setting))
            elif not variant.built_with_setting:
                raise UserError(
                    f"the task's setting is {variant.setting!r}, but there is no set_curriculum"
                    " method to take it. Give the task as {env: ...}, {env_kwargs: ...} or"
                    " {options: ...}."
                )
        self.variant = variant
        return is_new

    def reset(self, seed: int | None) -> tuple[object, Info]:
        if self.variant is None or self.variant.options is None:
            return self.env.reset(seed=seed)
        return self.env.reset(seed=seed, options=copy.deepcopy(self.variant.options))

    def set_attr(self, name: str, value: object) -> None:
        self._attributes[name] = value
        for env in self._built.values():
            _set(env, name, value)

    def close(self) -> None:
        while self._built:
            _close(self._built.popitem()[1])


def _close(env: GymEnv) -> None:
    _in_use.pop(id(layers(env)[-1]), None)
    env.close()


def _set(env: GymEnv, name: str, value: object) -> None:
    owner = owner_of(env, name)
    setattr(layers(env)[-1] if owner is None else owner, name, copy.deepcopy(value))
