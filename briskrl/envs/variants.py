"""One index of a pool, and the environments that are built there for different tasks."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from gymnasium.wrappers import PassiveEnvChecker

from briskrl.envs.adapters.old_gym import as_gymnasium, with_info
from briskrl.envs.contract import BuildFailure, OwnState, blaming
from briskrl.envs.games.contract import is_game
from briskrl.envs.games.env import GameAsEnv, GameOptions
from briskrl.envs.games.from_spaces import AgentsInSpaces
from briskrl.envs.make import EnvFactory, is_batched
from briskrl.envs.objectives import RewardWeights, WeightedRewards
from briskrl.envs.scores import keep_score
from briskrl.envs.statistics import statistics_of
from briskrl.envs.wrapping import GymEnv, layers, owner_of
from briskrl.episodes import Info
from briskrl.errors import UserError
from briskrl.seeding import derive_seed
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import MASK_KEY
from briskrl.state import State, Stateful, is_storable

_KEPT = 8  # built environments per slot. A curriculum may go back to any of its tasks
_in_use: WeakValueDictionary[int, object] = WeakValueDictionary()  # open environments, by id


@dataclass(frozen=True)
class Variant:
    """A task, as a pool needs it. Calling it builds its environment.

    Attributes:
        key: equal for tasks that one built environment can serve.
        built_with_setting: whether `build` has already taken the setting into account.
        is_fresh: whether each episode gets a new environment.
    """

    build: Callable[..., object]
    key: str = ""
    options: Any = None
    setting: object = None
    built_with_setting: bool = False
    is_fresh: bool = False
    game_options: GameOptions = field(default_factory=GameOptions)
    reward_weights: RewardWeights | None = None

    def __call__(self, rank: int, seed: int) -> object:
        built = self.build(rank=rank, seed=seed)
        if is_batched(built):
            return built
        if self.game_options.from_spaces or self.reward_weights:
            for layer in layers(built):
                if isinstance(layer, PassiveEnvChecker):  # it would warn that this is no number
                    layer.checked_step = True
        if self.game_options.from_spaces and not is_game(built):
            built = AgentsInSpaces(as_gymnasium(built))
        if is_game(built):
            if self.reward_weights:
                raise UserError("reward_weights is for one agent, and this is a game.")
            return GameAsEnv(built, self.game_options)
        if self.reward_weights:
            return WeightedRewards(as_gymnasium(built), self.reward_weights)
        return built


def _constructor_seed(seed: int, index: int) -> int:
    return derive_seed(seed, "constructor", index)


def build_env(factory: EnvFactory, index: int, seed: int) -> object:
    with blaming(index, "while being built", BuildFailure):
        return factory(rank=index, seed=_constructor_seed(seed, index))


@dataclass(frozen=True)
class StatefulLayers:
    """The layers of an environment that offer their state, outermost first."""

    owners: list[Stateful]

    @classmethod
    def of(cls, env: GymEnv) -> "StatefulLayers | None":
        offering = [each for each in layers(env) if owner_of(each, "state_dict") is each]
        owners = [each for each in offering if hasattr(each, "load_state_dict")]
        owners += statistics_of(layers(env))
        return cls(owners) if owners else None

    def state_dict(self) -> list[State]:
        return [owner.state_dict() for owner in self.owners]

    def load_state_dict(self, states: list[State]) -> None:
        for owner, state in zip(self.owners, states, strict=False):
            owner.load_state_dict(state)


class EnvSlot:
    """Holds the environment of the present task, and those of earlier ones for reuse.

    Attributes:
        is_in_episode: whether it has been reset, and its episode has not ended.
    """

    def __init__(self, index: int, seed: int, variant: Variant, built: object) -> None:
        self.index, self._seed = index, seed
        self._built = {variant.key: self._adopt(built)}
        self._attributes: dict[str, object] = {}
        self._saved_attributes: dict[str, object] = {}
        self.state_at_reset: list[State] | None = None
        self._waiting: dict[str, list[State]] = {}  # the states of environments that are not built
        self._used: set[str] = set()  # the keys of those that have been reset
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
        self.stateful, self.scorekeeper = StatefulLayers.of(self.env), keep_score(self.env)
        self._key, self.is_in_episode = key, False
        self._renew_world = _WORLDS.get(type(layers(self.env)[-1]).__module__)

    def _build(self, variant: Variant) -> None:
        env = self._adopt(variant(self.index, _constructor_seed(self._seed, self.index)))
        self._built[variant.key] = env
        for name, value in self._attributes.items():
            _set(env, name, value)
        if (stateful := StatefulLayers.of(env)) and variant.key in self._waiting:
            stateful.load_state_dict(self._waiting.pop(variant.key))

    def _discard(self, key: str) -> None:
        env = self._built.pop(key)
        self._used.discard(key)
        try:
            if stateful := StatefulLayers.of(env):
                self._waiting[key] = copy.deepcopy(stateful.state_dict())
        finally:
            _close(env)

    def renew(self, default: Variant) -> None:
        """Close environments that have failed, as far as they allow, and build the present one."""
        for key in list(self._built):
            with suppress(Exception, SystemExit):
                self._discard(key)
        self.switch(self.variant or default)

    def switch(self, variant: Variant) -> bool:
        """Prepare for a task, before a reset. Return whether a new environment was built."""
        if variant.is_fresh and variant.key in self._used:
            self._discard(variant.key)
        is_new = variant.key not in self._built
        if is_new:
            self._build(variant)
            if len(self._built) > _KEPT:
                self._discard(next(iter(self._built)))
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
        if self._renew_world and seed is not None:
            self._renew_world(layers(self.env)[-1])
        if self.variant is None or self.variant.options is None:
            result = self.env.reset(seed=seed)
        else:
            result = self.env.reset(seed=seed, options=copy.deepcopy(self.variant.options))
        self._used.add(self._key)
        self.is_in_episode = True
        return with_info(result, self.env.observation_space)

    def mask(self, layout: Layout, observation: Any, info: Info) -> object:
        """Return the action mask as the environment gives it."""
        if layout.mask_in_observation:
            return observation[MASK_KEY]
        if self.masker is not None:
            return self.masker.action_masks()
        if (mask := info.get(MASK_KEY)) is None:
            raise UserError(f"its info has no {MASK_KEY!r}, though it had at the first reset.")
        return mask

    @property
    def choices(self) -> int:
        """How many its Discrete action space has now."""
        return int(getattr(self.env.action_space, "n", 0))

    def abandon_game(self) -> None:
        """Make the next reset a real one, though the game has lives left."""
        if self.scorekeeper and (owner := owner_of(self.env, "was_real_done")):
            owner.was_real_done = True

    def own_state(self, has_tasks: bool) -> OwnState | None:
        built = {key: StatefulLayers.of(env) for key, env in self._built.items()}
        by_task = self._waiting | {key: each.state_dict() for key, each in built.items() if each}
        if not (by_task or self._saved_attributes):
            return None
        return OwnState(
            now=self.stateful.state_dict() if self.stateful else None,
            at_reset=self.state_at_reset,
            set=self._saved_attributes,
            by_task=by_task if has_tasks else {},
        )

    def restore_own_state(self, own: OwnState) -> None:
        for name, value in own["set"].items():
            self.set_attr(name, value, is_saved=True)
        if not (by_task := own.get("by_task")):
            self.load_state(own["now"])
            return
        with blaming(self.index, "in load_state_dict"):
            for key, state in copy.deepcopy(by_task).items():
                if key not in self._built:
                    self._waiting[key] = state
                elif stateful := StatefulLayers.of(self._built[key]):
                    stateful.load_state_dict(state)

    def load_state(self, state: list[State] | None) -> None:
        if state is not None and self.stateful is not None:
            with blaming(self.index, "in load_state_dict"):
                self.stateful.load_state_dict(copy.deepcopy(state))

    def set_attr(self, name: str, value: object, is_saved: bool) -> None:
        self._attributes[name] = value
        for env in self._built.values():
            _set(env, name, value)
        self._saved_attributes.pop(name, None)
        if is_saved and is_storable(value):
            self._saved_attributes[name] = copy.deepcopy(value)

    def close(self) -> None:
        while self._built:
            _close(self._built.popitem()[1])


def _renew_walkers_world(env: Any) -> None:
    env._destroy()
    env.world = type(env.world)(gravity=tuple(env.world.gravity))


def _renew_cars_world(env: Any) -> None:
    env._destroy()
    env.road, env.world = None, type(env.world)(gravity=tuple(env.world.gravity))


# A used Box2D world orders its contacts by its past, so these would not repeat an episode.
_WORLDS = {
    "gymnasium.envs.box2d.bipedal_walker": _renew_walkers_world,
    "gymnasium.envs.box2d.car_racing": _renew_cars_world,
}


def _close(env: GymEnv) -> None:
    _in_use.pop(id(layers(env)[-1]), None)
    env.close()


def _set(env: GymEnv, name: str, value: object) -> None:
    owner = owner_of(env, name)
    setattr(layers(env)[-1] if owner is None else owner, name, copy.deepcopy(value))
