"""Give each episode the task or replay that lockstep would, while processes play by themselves.

In lockstep, the n-th episode to end triggers the scheduler's n-th draw. To find n, each process
posts its endings in shared memory, and counts the earlier ones of all processes. A draw is needed
only at the environment's next reset, a whole episode later, so a process seldom has to wait.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from briskrl.envs.contract import Buffers
from briskrl.envs.shared_memory import map_shared
from briskrl.episodes import EpisodeSpec
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.sampling.unroll import Unroll

_PAUSE_SECONDS = 2e-5


class BoardLayout(NamedTuple):
    """Where an `EndingBoard` lies in the workers' shared file."""

    offset: int
    steps: int
    num_envs: int


class EndingBoard:
    """Shared memory in which each process posts its progress and the episodes that have ended.

    Attributes:
        steps_done: by environment.
        endings: (steps, 2, envs), in lockstep's order: at each step, any cuts come second.
    """

    def __init__(self, descriptor: int, layout: BoardLayout) -> None:
        offset, steps, count = self.layout = layout
        memory = map_shared(descriptor, offset, count * (8 + 2 * steps))
        self.steps_done = np.ndarray(count, np.int64, memory)
        self.endings = np.ndarray((steps, 2, count), bool, memory, 8 * count)

    def clear(self) -> None:
        self.steps_done[:] = self.endings[:] = 0


class ShareScheduler:
    """Stands for the scheduler in one process, for one rollout.

    Args:
        scheduler: a copy of the run's own, from `EpisodeScheduler.forecast`.
        is_cancelled: tells whether the rollout has failed elsewhere, so that waiting is futile.
    """

    def __init__(
        self,
        scheduler: EpisodeScheduler,
        board: EndingBoard,
        unroll: Unroll,
        buffers: Buffers,
        is_cancelled: Callable[[], bool],
    ) -> None:
        self._scheduler, self._board, self._unroll = scheduler, board, unroll
        self._buffers, self._is_cancelled = buffers, is_cancelled
        self.playing = scheduler.playing
        self._draws: list[EpisodeSpec] = []
        self._undrawn: dict[int, tuple[int, int]] = {}  # by environment: its place on the board

    def advance(self, env: int, buffers: Buffers) -> None:
        ending = self._unroll.endings[-1]
        self.playing[env] = self._scheduler.upcoming[env]
        self._undrawn[env] = place = ending.step, int(ending.is_cut)
        self._board.endings[(*place, env)] = True

    def before_reset(self, env: int) -> None:
        if env not in self._undrawn:
            return
        step, is_cut = self._undrawn.pop(env)
        while self._board.steps_done.min() <= step and not self._is_cancelled():
            time.sleep(_PAUSE_SECONDS)
        position = (2 * step + is_cut) * self._board.layout.num_envs + env
        earlier = np.count_nonzero(self._board.endings.reshape(-1)[:position])
        while len(self._draws) <= earlier:
            self._draws.append(self._scheduler.draw())
        self._scheduler.assign(env, self._draws[earlier], self._buffers)
