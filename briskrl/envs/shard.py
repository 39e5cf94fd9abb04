"""Step a shard, which is one process's share of a pool's environments, one by one."""

import copy
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import numpy as np

from briskrl.envs.adapters.old_gym import five_values
from briskrl.envs.contract import (
    IDLE,
    Buffers,
    Ending,
    EnvFailure,
    OwnState,
    blaming,
)
from briskrl.envs.games.env import GameAsEnv
from briskrl.envs.goal_infos import write_info
from briskrl.envs.infos import merger, note_step_infos, plain_info, warn_of_late_mask
from briskrl.envs.make import EnvFactory
from briskrl.envs.scores import score_in
from briskrl.envs.threads import Threads
from briskrl.envs.traits import Traits, bootstraps_every_ending, check_spaces, examine
from briskrl.envs.variants import EnvSlot, Variant, build_env
from briskrl.envs.wrapping import GymEnv, owner_of
from briskrl.episodes import Info, Score
from briskrl.errors import notify_once
from briskrl.seeding import derive_seed
from briskrl.spaces.layout import Encoding, Layout
from briskrl.spaces.observations import INFO, UNSUPPORTED, refuse_undeclared
from briskrl.spaces.parts import Fields
from briskrl.spaces.resolution import watching
from briskrl.spaces.values import as_flag, as_number
from briskrl.state import State

Result = TypeVar("Result")
_LONGEST_PLAY_OUT = 100_000  # steps


class Shard:
    """The environments with these indices. `attach` must be called before a reset.

    Args:
        factory: builds the environments of task 0.
        first: environment 0, if it has been built already.
        threads: how many may step at once.
    """

    def __init__(
        self, factory: EnvFactory, indices: range, seed: int, first: object = None, threads: int = 0
    ) -> None:
        self.indices, self._seed = indices, seed
        self._variants = {0: factory if isinstance(factory, Variant) else Variant(factory)}
        self._keys = {self._variants[0].key}
        self._slots: list[EnvSlot] = []
        count = min(threads, len(indices))
        self._threads, self._lock = Threads(count) if count > 1 else None, threading.Lock()
        try:
            for index in indices:
                self._slots.append(self._build_slot(factory, index, None if index else first))
        except BaseException:
            self.close()
            raise
        self._infos: list[Info] = [{} for _ in indices]
        self._restored: dict[int, OwnState] = {}
        self._playing = list(range(len(indices)))
        self._builds = [0] * len(indices)  # of fresh instances that had no seed
        self._probed: tuple[object, Info] | None = None
        self.before_reset: Callable[[int], None] | None = None  # may yet set the seed and the task

    def _build_slot(self, factory: EnvFactory, index: int, built: object) -> EnvSlot:
        built = build_env(factory, index, self._seed) if built is None else built
        with blaming(index, "while being built"):
            return EnvSlot(index, self._seed, self._variants[0], built)

    def _each(self, function: Callable[[int], Result], rows: Iterable[int]) -> list[Result]:
        return self._threads.map(function, rows) if self._threads else list(map(function, rows))

    @property
    def envs(self) -> list[GymEnv]:
        return [slot.env for slot in self._slots]

    def traits(self, encoding: Encoding) -> Traits:
        traits, self._probed = examine(self._slots[0], self._variants[0], encoding, self._seed)
        return traits

    def attach(self, layout: Layout, buffers: Buffers) -> None:
        """Take the rows of the buffers that belong to these environments."""
        self._layout = layout
        self._buffers = buffers.rows(self.indices)
        self._observes_actions = layout.encoding.observe_previous_action
        self._decode = layout.actions.decoder()
        self._write = layout.observations.writer(self._buffers.observations)
        self._write_final = layout.observations.writer(self._buffers.final)
        self._merge_info = merger(layout.encoding.success_rule)
        self._kept_infos = layout.encoding.kept_infos
        self._has_side_fields = bool(layout.has_mask or self._kept_infos or buffers.extras)
        self._bootstraps = bootstraps_every_ending(self.envs[0], layout.encoding)
        self._checks_keys = layout.encoding.ignore_keys != UNSUPPORTED
        is_game = isinstance(self.envs[0], GameAsEnv)
        if 0 in self.indices and layout.observations.vector_size and not is_game:
            self._write = watching(self._write, layout.observations, self._write_plainly)
        if layout.has_mask:
            self._buffers.final["mask"][:] = True
        for index, slot in zip(self.indices, self._slots, strict=True):
            with blaming(index, "while being built"):
                check_spaces(slot.env, layout)

    def _write_plainly(self, write: Callable[[int, object], None]) -> None:
        self._write = write

    def define_task(self, number: int, variant: Variant) -> bool:
        """Learn of a task, and check any new kind of environment. Tell if that offers a state."""
        is_known = variant.key in self._keys
        self._variants[number] = variant
        self._keys.add(variant.key)
        if not is_known and 0 in self.indices:
            built = build_env(variant, 0, self._seed)
            with (
                blaming(0, "while being built"),
                closing(EnvSlot(0, self._seed, variant, built)) as trial,
            ):
                check_spaces(trial.env, self._layout)
            return trial.stateful is not None
        return False

    def reset(self, indices: Sequence[int]) -> None:
        rows = [index - self.indices.start for index in indices]
        self._playing = sorted({*self._playing, *rows})
        self._each(self._start_game, rows)

    def _start_game(self, row: int, state: list[State] | None = None) -> None:
        slot = self._slots[row]
        with blaming(self.indices[row], "in reset"):
            slot.abandon_game()
            self._reset(row, state)
        if slot.scorekeeper:
            slot.scorekeeper.pop()

    def _next_spec(self, row: int) -> tuple[int, int]:
        """Return the seed and the task of the episode that is about to begin."""
        if self.before_reset:
            with self._lock:
                self.before_reset(self.indices[row])
        return self._buffers.seeds.item(row), self._buffers.tasks.item(row)

    def _reset(self, row: int, state: list[State] | None = None) -> None:
        self._infos[row] = {}
        (seed, task), slot = self._next_spec(row), self._slots[row]
        if seed == IDLE:
            with self._lock:  # a new list, since `step` may be going over it
                self._playing = self._playing.copy()
                self._playing.remove(row)
            return
        variant = self._variants[task]
        is_new = False
        if variant is not slot.variant or variant.is_fresh:
            is_new = slot.switch(variant)
        if is_new and seed < 0:
            seed = self._first_seed(row, variant)
        if slot.stateful is not None:
            if state is not None:
                slot.stateful.load_state_dict(copy.deepcopy(state))
            slot.state_at_reset = copy.deepcopy(slot.stateful.state_dict())
        try:
            first = slot.reset(None if seed < 0 else seed)
        except Exception as error:
            if isinstance(error, OSError) or not (slot.is_in_episode and self._play_out(row)):
                raise
            first = slot.reset(None if seed < 0 else seed)
            notify_once(
                f"the environment refuses a reset within an episode ({type(error).__name__}), so"
                " one that is dropped is played to its end with random actions."
            )
        self._observe_first(row, *first)

    def _first_seed(self, row: int, variant: Variant) -> int:
        """Return a seed for a new environment's first reset, where its episode has none."""
        if not variant.is_fresh:
            return derive_seed(self._seed, variant.key, self.indices[row])
        self._builds[row] += 1
        return derive_seed(self._seed, variant.key, self.indices[row], self._builds[row])

    def _observe_first(self, row: int, observation: object, info: Info) -> None:
        self._write(row, observation)
        if self._checks_keys:
            self._checks_keys = False
            refuse_undeclared(self._layout.observation_space, observation)
        if self._kept_infos:
            self._buffers.observations[INFO][row] = 0
        if row == 0:
            self._probed = None
        if self._observes_actions:
            self._buffers.forget_actions(row)
        if self._layout.has_mask:
            self._write_mask(row, observation, info)

    def _play_out(self, row: int) -> bool:
        """Play the episode in progress at random. Tell whether it has come to an end."""
        slot, layout, generator = self._slots[row], self._layout, np.random.default_rng(0)
        if row == 0 and self._probed and layout.has_mask:
            self._write(row, self._probed[0])
            self._write_mask(row, *self._probed)
        for _ in range(_LONGEST_PLAY_OUT):
            mask = self._buffers.observations["mask"][row, None] if layout.has_mask else None
            (action,) = self._decode(layout.actions.draw_at_random(generator, 1, mask))
            try:
                observation, _, terminated, truncated, info = five_values(slot.env.step(action))
            except Exception:
                return False  # the caller has the first cause
            if as_flag(terminated, "terminated") or as_flag(truncated, "truncated"):
                return True
            if layout.has_mask:
                self._write(row, observation)
                self._write_mask(row, observation, info)
        return False

    def step(self, actions: np.ndarray) -> list[Ending]:
        """Step each environment that is not idle."""
        if self._observes_actions:
            self._buffers.note_actions(self._playing, actions[self._playing])
        if not self._threads:
            return self._step(self._decode(actions), self._playing)
        decoded = self._decode(actions)
        by_row = self._threads.map(lambda row: self._step(decoded, (row,)), self._playing)
        return [ending for endings in by_row for ending in endings]

    def _step_one(self, row: int, action: np.ndarray) -> list[Ending]:
        if self._observes_actions:
            self._buffers.note_actions(row, action)
        return self._step({row: self._decode(action[None])[0]}, (row,))

    def _step(
        self, actions: Sequence[object] | Mapping[int, object] | np.ndarray, rows: Sequence[int]
    ) -> list[Ending]:
        """This loop's overhead is paid on every frame."""
        endings, slots = [], self._slots
        write, rewards, has_side_fields = self._write, self._buffers.rewards, self._has_side_fields
        row = 0
        try:
            for row in rows:
                result = slots[row].env.step(actions[row])
                try:
                    observation, reward, terminated, truncated, info = result
                    rewards[row] = reward
                    is_flagged, has_info = terminated or truncated, bool(info)
                except (TypeError, ValueError, RuntimeError):
                    observation, reward, terminated, truncated, info = five_values(result)
                    rewards[row], is_flagged = as_number(reward, "the reward"), True
                    info, has_info = {} if info is None else dict(info), True
                if has_info:
                    self._merge_info(self._infos[row], info)
                if is_flagged:  # it may not have ended: a flag such as [False] is truthy
                    terminated = as_flag(terminated, "terminated")
                    if as_flag(truncated, "truncated") or terminated:
                        endings.append(self._end(row, observation, terminated, info))
                        continue
                write(row, observation)
                if has_side_fields:
                    self._write_side_fields(row, observation, info or {})
        except (Exception, SystemExit) as error:
            raise EnvFailure.caused_by(error, [self.indices[row]], "in step or reset") from error
        return endings

    def _end(self, row: int, observation: object, terminated: bool, info: Info | None) -> Ending:
        """Note the end of an episode, and start the next."""
        slot, index = self._slots[row], self.indices[row]
        note_step_infos(self._buffers.extras, row, self._infos[row], info or {})
        seen = plain_info(self._infos[row], self._layout.encoding.keeps_large_infos)
        terminated &= not self._bootstraps
        self._buffers.write_final(self._write_final, row, observation, terminated)
        if self._kept_infos:
            write_info(self._kept_infos, info or {}, self._buffers.final[INFO][row])
        if self._layout.has_mask and not terminated:  # a Q-function bootstraps from legal choices
            read = partial(self._mask, self._buffers.final, row, observation, info or {})
            self._buffers.write_final_mask(row, read)
        warn_of_late_mask(self._layout, seen)
        slot.is_in_episode, keeper = False, slot.scorekeeper
        if keeper is None:
            self._reset(row)
            return Ending(index, terminated, seen, score=score_in(info) if info else None)

        # Only the reset shows whether the game goes on. If it does, evaluation must play on too.
        is_last = self._buffers.seeds.item(row) == IDLE
        if is_last and terminated and not keeper.has_score:
            self._observe_first(row, *slot.reset(None))
            if not keeper.has_score:
                return Ending(index, terminated, seen, game_goes_on=True)
        self._reset(row)
        if is_last or keeper is not slot.scorekeeper:
            keeper.end_game()
        score = keeper.pop()
        return Ending(index, terminated, seen, score=score, game_goes_on=score is None)

    def _write_side_fields(self, row: int, observation: Any, info: Info) -> None:
        if self._layout.has_mask:
            self._write_mask(row, observation, info)
        if self._kept_infos:
            write_info(self._kept_infos, info, self._buffers.observations[INFO][row])
        if self._buffers.extras:
            note_step_infos(self._buffers.extras, row, self._infos[row], info)

    def _write_mask(self, row: int, observation: Any, info: Info) -> None:
        fields = self._buffers.observations
        fields["mask"][row] = self._mask(fields, row, observation, info)

    def _mask(self, fields: Fields, row: int, observation: Any, info: Info) -> np.ndarray:
        """`fields` has the observation already."""
        layout, slot = self._layout, self._slots[row]
        mask = slot.mask(layout, observation, info) if layout.masked else None
        if layout.choosing:
            return layout.choosing.mask_for(fields, row, mask, slot.choices)
        return layout.read_mask(mask)

    def replay(self, actions: Sequence[np.ndarray | None]) -> list[bool]:
        """Reset and repeat each environment's actions. Tell which episodes are still going."""
        self._playing = list(range(len(actions)))  # also any that was idle, as after a probe
        return self._each(lambda row: self._replay(row, actions[row]), self._playing)

    def _replay(self, row: int, history: np.ndarray | None) -> bool:
        if history is None:
            return False
        restored, going = self._restored.pop(row, None), True
        self._start_game(row, restored["at_reset"] if restored else None)
        for action in history:
            try:
                going = not self._step_one(row, action)
            except EnvFailure:  # it has taken another course, on which an old action is illegal
                going = False
            if not going:
                break
        self._slots[row].load_state(restored["now"] if restored else None)
        return going

    def own_states(self) -> list[OwnState | None]:
        return [slot.own_state(has_tasks=len(self._keys) > 1) for slot in self._slots]

    def restore_own_states(self, states: Sequence[OwnState | None]) -> None:
        self._restored = {row: state for row, state in enumerate(states) if state}
        for row, state in self._restored.items():
            self._slots[row].restore_own_state(state)

    def score_so_far(self, index: int) -> Score | None:
        keeper = self._slots[index - self.indices.start].scorekeeper
        return keeper.so_far if keeper else None

    def get_attr(self, index: int, name: str) -> object:
        owner = owner_of(self._slots[index - self.indices.start].env, name)
        if owner is None:
            raise AttributeError(f"Environment {index} and its wrappers have no {name!r}.")
        return getattr(owner, name)

    def set_attr(self, index: int, name: str, value: object, has_begun: bool) -> None:
        # What is set before the first reset is set again by each process, so it is not saved.
        self._slots[index - self.indices.start].set_attr(name, value, is_saved=has_begun)

    def env_method(
        self, index: int, name: str, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        method: Any = self.get_attr(index, name)
        with blaming(index, f"in {name}"):
            return method(*args, **kwargs)

    def close(self) -> None:
        if self._threads:
            self._threads.close()
        while self._slots:
            self._slots.pop().close()
