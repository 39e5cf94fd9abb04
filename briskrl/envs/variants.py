"""One place in a pool, and the environments that fill it for different tasks."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from briskrl.envs.legacy import as_gymnasium, layers, owner_of
from briskrl.envs.make import is_batched
from briskrl.errors import UserError
from briskrl.seeding import derive_seed

_KEPT = 8  # built environments per place. A curriculum may go back to any of its tasks


@dataclass(frozen=True)
class Variant:
    """A task, as a pool needs it. Calling it builds its environment.

    Attributes:
        key: equal for tasks that one built environment can serve.
        built_with_setting: whether `build` has already taken the setting into account.
    """

    build: Callable[..., Any]
    key: str = ""
    options: Any = None
    setting: Any = None
    built_with_setting: bool = False

    def __call__(self, rank: int, seed: int) -> Any:
        return self.build(rank=rank, seed=seed)


def constructor_seed(seed: int, index: int) -> int:
    return derive_seed(seed, "constructor", index)


class Place:
    """Holds the environment of the present task, and those of earlier ones for reuse."""

    def __init__(self, index: int, seed: int, variant: Variant, built: Any) -> None:
        self._index, self._seed = index, seed
        self._built = {variant.key: self._adopt(built)}
        self._attributes: dict[str, Any] = {}
        self._use(variant.key)
        self.variant: Variant | None = None

    def _adopt(self, built: Any) -> Any:
        if is_batched(built):
            raise UserError("it is a vector environment. Set num_workers=0.")
        return as_gymnasium(built)

    def _use(self, key: str) -> None:
        self.env = self._built[key] = self._built.pop(key)  # the most recently used comes last
        self.masker = owner_of(self.env, "action_masks")
        keeper = owner_of(self.env, "state_dict")
        self.keeper = keeper if hasattr(keeper, "load_state_dict") else None

    def switch(self, variant: Variant) -> bool:
        """Prepare for a task, before a reset. Return whether a new environment was built."""
        is_new = variant.key not in self._built
        if is_new:
            env = self._adopt(variant(self._index, constructor_seed(self._seed, self._index)))
            self._built[variant.key] = env
            for name, value in self._attributes.items():
                _set(env, name, value)
            if len(self._built) > _KEPT:
                self._built.pop(next(iter(self._built))).close()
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

    def reset(self, seed: int | None) -> Any:
        if self.variant is None or self.variant.options is None:
            return self.env.reset(seed=seed)
        return self.env.reset(seed=seed, options=copy.deepcopy(self.variant.options))

    def set_attr(self, name: str, value: Any) -> None:
        self._attributes[name] = value
        for env in self._built.values():
            _set(env, name, value)

    def close(self) -> None:
        while self._built:
            self._built.popitem()[1].close()


def _set(env: Any, name: str, value: Any) -> None:
    owner = owner_of(env, name)
    setattr(layers(env)[-1] if owner is None else owner, name, copy.deepcopy(value))
