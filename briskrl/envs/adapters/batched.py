"""What the adapters of vector environments share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from briskrl.envs.contract import Buffers, Ending, EnvFailure, Envs, Indices
from briskrl.envs.identity import identify
from briskrl.seeding import derive_seed
from briskrl.spaces.layout import Encoding, Layout
from briskrl.spaces.tree import Space

EVERY_ROW = slice(None)


class BatchedEnvs(Envs):
    """A source that resets by itself, so that only `reset` can seed it."""

    def __init__(self, env: Any, encoding: Encoding, seed: int) -> None:
        self.env, self.num_envs = env, int(env.num_envs)
        self.description, self.identity = type(env).__name__, identify(env)
        with self._blaming("in reset"):
            offers_masks = self._probe(derive_seed(seed, "probe"))
        self.layout = Layout(*self._spaces(), encoding, offers_masks)
        self.buffers = Buffers.allocate(self.layout, self.num_envs)
        if self.layout.masked:
            self.buffers.final["mask"][:] = True

    @abstractmethod
    def _probe(self, seed: int) -> bool:
        """Reset, and tell whether masks come by info or by a method."""

    @abstractmethod
    def _spaces(self) -> tuple[Space, Space]: ...

    @abstractmethod
    def _reset(self, seed: int | None) -> None: ...

    @abstractmethod
    def _step(self, actions: Any) -> list[Ending]: ...

    @contextmanager
    def _blaming(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise EnvFailure.caused_by(error, range(self.num_envs), doing) from error

    def reset(self, indices: Indices = None) -> None:
        seed = int(self.buffers.seeds[0])
        with self._blaming("in reset"):
            self._reset(seed if seed >= 0 else None)
        self.buffers.forget_actions(EVERY_ROW)

    def _write_final(self, index: int, observation: object, terminated: bool) -> None:
        write = partial(self.layout.observations.write, self.buffers.final)
        self.buffers.write_final(write, index, observation, terminated)

    def step(self, actions: np.ndarray) -> list[Ending]:
        if self.layout.encoding.observe_previous_action:
            self.buffers.note_actions(actions, EVERY_ROW)
        with self._blaming("in step"):
            endings = self._step(self.layout.actions.decode_batch(actions))
        self.buffers.forget_actions([ending.env for ending in endings])
        return endings

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def map_nested(value: object, function: Callable[..., object]) -> Any:
    if isinstance(value, dict):
        return {key: map_nested(item, function) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map_nested(item, function) for item in value)
    return function(value)
