"""One process's share of a rollout, played with no word to any other process."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from briskrl.envs.contract import Buffers, Ending
from briskrl.envs.shard import Shard
from briskrl.errors import UserError
from briskrl.sampling.episodes import NOT_FINITE, EpisodeScheduler
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import Fields

_LOOK_SECONDS = 0.1  # between looks at whether the share is still wanted


class Kit(NamedTuple):
    """What a runner is built from."""

    layout: Layout
    steps: int
    actor: Any  # a `PortableActor`
    dealer: EpisodeScheduler  # its own, which deals the tickets that the run's will


class Start(NamedTuple):
    """What a share of one rollout follows from, beside its environments."""

    weights: np.ndarray
    noise: np.ndarray
    dealt: list[int]
    task: int


class Tape(NamedTuple):
    """What happened. Arrays are (steps, envs, ...), and observations have one more step."""

    arrays: Fields  # by their names in the storage
    endings: list[tuple[int, Ending, list[np.ndarray]]]  # with the step and the final observation
    steps: int  # that were completed
    error: UserError | None  # of the next step
    env_seconds: float


class Runner:
    """Plays a shard, whose rows of the buffers it is given."""

    def __init__(self, shard: Shard, buffers: Buffers, kit: Kit) -> None:
        self._shard, self._buffers = shard, buffers
        layout, steps, self._actor, self._dealer = kit
        count = len(shard.indices)
        self._arrays: Fields = layout.observations.allocate(steps + 1, count) | {
            "actions": np.zeros((steps, count, layout.actions.width), np.float32),
            "log_probs": np.zeros((steps, count), np.float32),
            "rewards": np.zeros((steps, count)),
        }
        self._noise = np.zeros_like(self._arrays["actions"])
        self._act = self._actor.acting_on(self._arrays, self._noise)
        self._actions = list(self._arrays["actions"])

    def play(self, start: Start, is_recalled: Callable[[], bool]) -> Tape:
        """Play to the rollout's end, to an error, or until the rest is no longer wanted."""
        self._actor.load(start.weights)
        self._noise[:], self._dealer.dealt = start.noise, list(start.dealt)
        self._dealer.set_mixture([(start.task, 1.0)])
        # This loop's overhead is paid on every step, so what it needs is looked up once.
        act, step_envs, arrays = self._act, self._shard.step, self._arrays
        fields = [(arrays[name], now) for name, now in self._buffers.observations.items()]
        rewards, stored = self._buffers.rewards, arrays["rewards"]
        ended: list[tuple[int, Ending, list[np.ndarray]]] = []
        step, waited, next_look = 0, 0.0, _LOOK_SECONDS
        try:
            for field, now in fields:
                field[0] = now
            for step, actions in enumerate(self._actions):
                if not act(step):
                    raise UserError(NOT_FINITE)
                started = perf_counter()
                endings = step_envs(actions)
                waited += perf_counter() - started
                stored[step] = rewards
                for ending in endings:
                    ended.append((step, ending, self._end(ending)))
                for field, now in fields:
                    field[step + 1] = now
                if waited > next_look:
                    next_look = waited + _LOOK_SECONDS
                    if is_recalled():
                        break
        except UserError as error:
            return Tape(arrays, ended, step, error, waited)
        return Tape(arrays, ended, step + 1, None, waited)

    def _end(self, ending: Ending) -> list[np.ndarray]:
        """Deal the next ticket, and return the final observation if it is needed."""
        row, ticket = ending.env - self._shard.indices.start, self._dealer.deal(ending.env)
        self._buffers.set_next(row, ticket.seed, ticket.task)
        return [] if ending.terminated else self._buffers.copy_final(row)
