"""Step a list of environments, one by one, in this process."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from briskrl.envs.contract import IDLE, Buffers, Ending, EnvFailure, plain_info
from briskrl.envs.legacy import as_gymnasium, convert_space, layers, owner_of
from briskrl.envs.make import EnvFactory, is_batched, seeding_is_costly
from briskrl.errors import UserError
from briskrl.seeding import derive_seed
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.tree import Space, choices, leaves


@dataclass(frozen=True)
class Traits:
    """What a first reset shows of an environment."""

    observation_space: Space
    action_space: Space
    offers_masks: bool
    seeding_is_costly: bool


@contextmanager
def blaming(index: int, doing: str) -> Iterator[None]:
    """Turn whatever the block raises into a failure of the environment with that index."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise EnvFailure.caused_by(error, [index], doing) from error


def build_env(factory: EnvFactory, index: int, seed: int) -> Any:
    with blaming(index, "while being built"):
        return factory(rank=index, seed=derive_seed(seed, "constructor", index))


class Shard:
    """The environments with these indices. `attach` must be called before a reset."""

    def __init__(self, factory: EnvFactory, indices: range, seed: int, first: Any = None) -> None:
        self.indices, self._seed = indices, seed
        self.envs: list[Any] = []
        try:
            for index in indices:
                is_built = index == 0 and first is not None
                built = first if is_built else build_env(factory, index, seed)
                if is_batched(built):
                    raise EnvFailure([index], "it is a vector environment. Set num_workers=0.")
                self.envs.append(as_gymnasium(built))
        except BaseException:
            self.close()
            raise
        self._maskers = [owner_of(env, "action_masks") for env in self.envs]
        self._keepers = [_keeper_of_state(env) for env in self.envs]
        self._infos: list[dict[str, Any]] = [{} for _ in indices]
        self._states_at_reset: list[Any] = [None] * len(indices)
        self._restored: dict[int, dict[str, Any]] = {}
        self._playing = [(row, env.step) for row, env in enumerate(self.envs)]

    def traits(self) -> Traits:
        env = self.envs[0]
        with blaming(self.indices[0], "in reset"):
            _, info = _checked_reset(env.reset(seed=derive_seed(self._seed, "probe")))
            spaces = convert_space(env.observation_space), convert_space(env.action_space)
        offers_masks = MASK_KEY in info or self._maskers[0] is not None
        return Traits(*spaces, offers_masks, seeding_is_costly(env))

    def attach(self, layout: Layout, buffers: Buffers) -> None:
        """Take the rows of the buffers that belong to these environments."""
        self._layout = layout
        self._buffers = buffers.rows(slice(self.indices.start, self.indices.stop))
        self._decode = layout.actions.decoder()
        self._write = layout.observations.writer(self._buffers.observations)
        self._write_final = layout.observations.writer(self._buffers.final)
        if layout.masked:
            self._buffers.final["mask"][:] = True  # only the critic sees a final observation
        for index, env in zip(self.indices, self.envs, strict=True):
            spaces = (convert_space(env.observation_space), convert_space(env.action_space))
            ours = (layout.observation_space, layout.action_space)
            for theirs, expected in zip(spaces, ours, strict=True):
                if _shapes(theirs) != _shapes(expected):
                    raise EnvFailure([index], f"its space {theirs} differs from {expected}.")

    def reset(self, indices: Sequence[int]) -> None:
        rows = [index - self.indices.start for index in indices]
        awake = {row for row, _ in self._playing}.union(rows)
        self._playing = [(row, self.envs[row].step) for row in sorted(awake)]
        for index, row in zip(indices, rows, strict=True):
            with blaming(index, "in reset"):
                self._reset(row)

    def _reset(self, row: int) -> None:
        self._infos[row] = {}
        seed = int(self._buffers.seeds[row])
        if seed == IDLE:
            self._playing = [entry for entry in self._playing if entry[0] != row]
            return
        if keeper := self._keepers[row]:
            self._states_at_reset[row] = copy.deepcopy(keeper.state_dict())
        observation, info = self.envs[row].reset(seed=None if seed < 0 else seed)
        self._write(row, observation)
        if self._layout.masked:
            self._write_mask(row, observation, info)

    def step(self, actions: np.ndarray) -> list[Ending]:
        """Step each environment that is not idle. This loop's overhead is paid on every frame."""
        endings = []
        decoded = self._decode(actions)
        write, rewards, infos = self._write, self._buffers.rewards, self._infos
        masked = self._layout.masked
        row = 0
        try:
            for row, step in self._playing:
                observation, reward, terminated, truncated, info = step(decoded[row])
                try:
                    rewards[row] = reward
                except (TypeError, ValueError):
                    rewards[row] = _one_number(reward)
                if info:
                    infos[row].update(info)
                if terminated or truncated:
                    index = self.indices[row]
                    endings.append(Ending(index, bool(terminated), plain_info(infos[row])))
                    if not terminated:
                        self._write_final(row, observation)
                    self._reset(row)
                else:
                    write(row, observation)
                    if masked:
                        self._write_mask(row, observation, info)
        except (Exception, SystemExit) as error:
            raise EnvFailure.caused_by(error, [self.indices[row]], "in step or reset") from error
        return endings

    def _write_mask(self, row: int, observation: Any, info: dict[str, Any]) -> None:
        if self._layout.mask_in_observation:
            mask = observation[MASK_KEY]
        elif masker := self._maskers[row]:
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
        if restored is not None:
            self._load_state(row, restored["at_reset"])
        with blaming(self.indices[row], "in reset"):
            self._reset(row)
        self._playing = [(row, self.envs[row].step)]
        actions, going = np.zeros_like(self._buffers.actions), True
        for action in history:
            actions[row] = action
            try:
                going = not self.step(actions)
            except EnvFailure:  # it has taken another course, on which an old action is illegal
                going = False
            if not going:
                break
        if restored is not None:
            self._load_state(row, restored["now"])
        return going

    def own_states(self) -> list[Any]:
        """Return each offered state as it is now, and as it was before the episode's reset."""
        return [
            {"now": keeper.state_dict(), "at_reset": at_reset} if keeper else None
            for keeper, at_reset in zip(self._keepers, self._states_at_reset, strict=True)
        ]

    def restore_own_states(self, states: Sequence[Any]) -> None:
        self._restored = {
            row: state for row, state in enumerate(states) if state and self._keepers[row]
        }
        for row, state in self._restored.items():
            self._load_state(row, state["now"])

    def _load_state(self, row: int, state: Any) -> None:
        with blaming(self.indices[row], "in load_state_dict"):
            self._keepers[row].load_state_dict(copy.deepcopy(state))

    def get_attr(self, index: int, name: str) -> Any:
        return getattr(self._owner(index, name), name)

    def set_attr(self, index: int, name: str, value: Any) -> None:
        env = self.envs[index - self.indices.start]
        setattr(owner_of(env, name) or layers(env)[-1], name, copy.deepcopy(value))

    def env_method(self, index: int, name: str, args: Any, kwargs: Any) -> Any:
        method = self.get_attr(index, name)
        with blaming(index, f"in {name}"):
            return method(*args, **kwargs)

    def _owner(self, index: int, name: str) -> Any:
        owner = owner_of(self.envs[index - self.indices.start], name)
        if owner is None:
            raise AttributeError(f"Environment {index} and its wrappers have no {name!r}.")
        return owner

    def close(self) -> None:
        while self.envs:
            self.envs.pop().close()


def _keeper_of_state(env: Any) -> Any:
    owner = owner_of(env, "state_dict")
    return owner if hasattr(owner, "load_state_dict") else None


def _checked_reset(result: Any) -> tuple[Any, dict[str, Any]]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise UserError("the reset of a gymnasium.Env must return (observation, info).")
    return result


def _one_number(reward: Any) -> float:
    values = np.asarray(reward)
    if values.size != 1 or values.dtype.kind not in "biuf":
        raise UserError(f"the reward is {reward!r}, not one number.")
    return float(values.item())


def _shapes(space: Space) -> Any:
    return [(path, leaf.shape, str(choices(leaf))) for path, leaf in leaves(space)]
