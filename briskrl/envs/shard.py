"""Step a list of environments, one by one, in this process."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from briskrl.envs.adapters.old_gym import GymEnv, convert_space, owner_of
from briskrl.envs.contract import IDLE, Buffers, Ending, EnvFailure, Identity, OwnState, plain_info
from briskrl.envs.identity import identify
from briskrl.envs.make import EnvFactory, seeding_is_costly
from briskrl.envs.variants import EnvSlot, Variant, constructor_seed
from briskrl.episodes import Info
from briskrl.errors import UserError
from briskrl.seeding import derive_seed
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.tree import Space, choices, leaves
from briskrl.state import State


@dataclass(frozen=True)
class Traits:
    """What a first reset shows of an environment."""

    observation_space: Space
    action_space: Space
    offers_masks: bool
    seeding_is_costly: bool
    identity: Identity


@contextmanager
def blaming(index: int, doing: str) -> Iterator[None]:
    """Turn whatever the block raises into a failure of the environment with that index."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise EnvFailure.caused_by(error, [index], doing) from error


def build_env(factory: EnvFactory, index: int, seed: int) -> object:
    with blaming(index, "while being built"):
        return factory(rank=index, seed=constructor_seed(seed, index))


class Shard:
    """The environments with these indices. `attach` must be called before a reset.

    Args:
        factory: builds the environments of task 0.
        first: environment 0, if it has been built already.
    """

    def __init__(
        self, factory: EnvFactory, indices: range, seed: int, first: object = None
    ) -> None:
        self.indices, self._seed = indices, seed
        self._variants = {0: factory if isinstance(factory, Variant) else Variant(factory)}
        self._slots: list[EnvSlot] = []
        try:
            for index in indices:
                built = (
                    first if index == 0 and first is not None else build_env(factory, index, seed)
                )
                with blaming(index, "while being built"):
                    self._slots.append(EnvSlot(index, seed, self._variants[0], built))
        except BaseException:
            self.close()
            raise
        self._infos: list[Info] = [{} for _ in indices]
        self._states_at_reset: list[list[State] | None] = [None] * len(indices)
        self._restored: dict[int, OwnState] = {}
        self._playing = list(range(len(indices)))
        # What is set before the first reset is set again by each process, so it is not saved.
        self._changes: list[dict[str, object]] = [{} for _ in indices]
        self._has_begun = False
        self.before_reset: Callable[[int], None] | None = None  # may yet set the seed and the task

    def traits(self) -> Traits:
        slot = self._slots[0]
        with blaming(self.indices[0], "in reset"):
            slot.switch(self._variants[0])
            _, info = _checked_reset(slot.reset(derive_seed(self._seed, "probe")))
        offers_masks = MASK_KEY in info or slot.masker is not None
        used = frozenset(getattr(self._variants[0].build, "keys_used", ()))
        identity = identify(slot.env)._replace(keys_used=used)
        return Traits(*_spaces(slot.env), offers_masks, seeding_is_costly(slot.env), identity)

    def attach(self, layout: Layout, buffers: Buffers) -> None:
        """Take the rows of the buffers that belong to these environments."""
        self._layout = layout
        self._buffers = buffers.rows(slice(self.indices.start, self.indices.stop))
        self._observes_actions = layout.encoding.observe_previous_action
        self._decode = layout.actions.decoder()
        self._write = layout.observations.writer(self._buffers.observations)
        self._write_final = layout.observations.writer(self._buffers.final)
        if layout.masked:
            self._buffers.final["mask"][:] = True  # only the critic sees a final observation
        for index, slot in zip(self.indices, self._slots, strict=True):
            with blaming(index, "while being built"):
                self._check_spaces(slot.env)

    def _check_spaces(self, env: GymEnv) -> None:
        ours = self._layout.observation_space, self._layout.action_space
        for theirs, expected, is_action in zip(_spaces(env), ours, (False, True), strict=True):
            if _encoding(theirs, is_action) != _encoding(expected, is_action):
                raise UserError(f"its space {theirs} differs from the first one's, {expected}.")

    def define_task(self, number: int, variant: Variant) -> bool:
        """Learn of a task, and check any new kind of environment. Tell if that offers a state."""
        is_known = any(variant.key == each.key for each in self._variants.values())
        self._variants[number] = variant
        if not is_known and 0 in self.indices:
            built = build_env(variant, 0, self._seed)
            with blaming(0, "while being built"):
                trial = EnvSlot(0, self._seed, variant, built)
                try:
                    self._check_spaces(trial.env)
                finally:
                    trial.close()
            return trial.stateful is not None
        return False

    def reset(self, indices: Sequence[int]) -> None:
        rows = [index - self.indices.start for index in indices]
        self._playing, self._has_begun = sorted({*self._playing, *rows}), True
        for index, row in zip(indices, rows, strict=True):
            with blaming(index, "in reset"):
                self._reset(row)

    def _reset(self, row: int, state: list[State] | None = None) -> None:
        self._infos[row] = {}
        if self.before_reset:
            self.before_reset(self.indices[row])
        seed, slot = self._buffers.seeds.item(row), self._slots[row]
        if seed == IDLE:
            self._playing = [each for each in self._playing if each != row]
            return
        variant = self._variants[self._buffers.tasks.item(row)]
        if variant is not slot.variant and slot.switch(variant) and seed < 0:
            seed = derive_seed(self._seed, variant.key, self.indices[row])  # its first reset
        if slot.stateful is not None:
            if state is not None:
                slot.stateful.load_state_dict(copy.deepcopy(state))
            self._states_at_reset[row] = copy.deepcopy(slot.stateful.state_dict())
        observation, info = slot.reset(None if seed < 0 else seed)
        self._write(row, observation)
        if self._observes_actions:
            self._buffers.forget_actions(row)
        if self._layout.masked:
            self._write_mask(row, observation, info)

    def step(self, actions: np.ndarray) -> list[Ending]:
        """Step each environment that is not idle. This loop's overhead is paid on every frame."""
        endings = []
        decoded, slots = self._decode(actions), self._slots
        write, rewards, masked = self._write, self._buffers.rewards, self._layout.masked
        if self._observes_actions:
            self._buffers.note_actions(actions, self._playing)
        row = 0
        try:
            for row in self._playing:
                observation, reward, terminated, truncated, info = slots[row].env.step(decoded[row])
                try:
                    rewards[row] = reward
                except (TypeError, ValueError):
                    rewards[row] = _one_number(reward)
                if info:
                    self._infos[row].update(info)
                if terminated or truncated:
                    seen = plain_info(self._infos[row])
                    endings.append(Ending(self.indices[row], bool(terminated), seen))
                    self._buffers.write_final(self._write_final, row, observation, terminated)
                    self._reset(row)
                else:
                    write(row, observation)
                    if masked:
                        self._write_mask(row, observation, info)
        except (Exception, SystemExit) as error:
            raise EnvFailure.caused_by(error, [self.indices[row]], "in step or reset") from error
        return endings

    def _write_mask(self, row: int, observation: Any, info: Info) -> None:
        if self._layout.mask_in_observation:
            mask = observation[MASK_KEY]
        elif (masker := self._slots[row].masker) is not None:
            mask = masker.action_masks()
        elif (mask := info.get(MASK_KEY)) is None:
            raise UserError(f"its info has no {MASK_KEY!r}, though it had at the first reset.")
        self._buffers.observations["mask"][row] = self._layout.read_mask(mask)

    def replay(self, actions: Sequence[np.ndarray | None]) -> list[bool]:
        """Reset and repeat each environment's actions. Tell which episodes are still going."""
        everyone = self._playing
        going = [each is not None and self._replay(row, each) for row, each in enumerate(actions)]
        self._playing = everyone
        return going

    def _replay(self, row: int, history: np.ndarray) -> bool:
        restored = self._restored.pop(row, None)
        with blaming(self.indices[row], "in reset"):
            self._reset(row, restored["at_reset"] if restored else None)
        self._playing = [row]
        actions, going = np.zeros_like(self._buffers.actions), True
        for action in history:
            actions[row] = action
            try:
                going = not self.step(actions)
            except EnvFailure:  # it has taken another course, on which an old action is illegal
                going = False
            if not going:
                break
        self._load_state(row, restored["now"] if restored else None)
        return going

    def own_states(self) -> list[OwnState | None]:
        states: list[OwnState | None] = []
        for row, slot in enumerate(self._slots):
            if slot.stateful or self._changes[row]:
                now = slot.stateful.state_dict() if slot.stateful else None
                states.append(
                    OwnState(now=now, at_reset=self._states_at_reset[row], set=self._changes[row])
                )
            else:
                states.append(None)
        return states

    def restore_own_states(self, states: Sequence[OwnState | None]) -> None:
        self._has_begun = True
        self._restored = {row: state for row, state in enumerate(states) if state}
        for row, state in self._restored.items():
            for name, value in state["set"].items():
                self.set_attr(self.indices[row], name, value)
            self._load_state(row, state["now"])

    def _load_state(self, row: int, state: list[State] | None) -> None:
        if state is not None and (stateful := self._slots[row].stateful) is not None:
            with blaming(self.indices[row], "in load_state_dict"):
                stateful.load_state_dict(copy.deepcopy(state))

    def get_attr(self, index: int, name: str) -> object:
        owner = owner_of(self._slots[index - self.indices.start].env, name)
        if owner is None:
            raise AttributeError(f"Environment {index} and its wrappers have no {name!r}.")
        return getattr(owner, name)

    def set_attr(self, index: int, name: str, value: object) -> None:
        row = index - self.indices.start
        self._slots[row].set_attr(name, value)
        self._changes[row].pop(name, None)
        if self._has_begun and _is_plain(value):
            self._changes[row][name] = copy.deepcopy(value)

    def env_method(
        self, index: int, name: str, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        method: Any = self.get_attr(index, name)
        with blaming(index, f"in {name}"):
            return method(*args, **kwargs)

    def close(self) -> None:
        while self._slots:
            self._slots.pop().close()


def _checked_reset(result: object) -> tuple[Any, Info]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise UserError("the reset of a gymnasium.Env must return (observation, info).")
    return result


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (bool, int, float, str)


def _one_number(reward: object) -> float:
    values = np.asarray(reward)
    if values.size != 1 or values.dtype.kind not in "biuf":
        raise UserError(f"the reward is {reward!r}, not one number.")
    return float(values.item())


def _spaces(env: GymEnv) -> tuple[Space, Space]:
    return convert_space(env.observation_space), convert_space(env.action_space)


def _encoding(space: Space, is_action: bool) -> list[object]:
    """Return what must be equal in all environments. Any text can be read, so it may differ."""
    found: list[object] = []
    for path, leaf in leaves(space):
        bounds = [getattr(leaf, name, None) for name in ("low", "high") if is_action]
        arrays: list[Any] = [*(choices(leaf) or ()), *bounds]
        if leaf.shape is not None:
            found.append(
                (path, leaf.shape, leaf.dtype == np.uint8, [np.ravel(a).tolist() for a in arrays])
            )
    return found
