"""Give each episode the task or replay that lockstep would, while processes play by themselves.

In lockstep, the n-th episode to end triggers the scheduler's n-th draw. To find n, each process
posts its endings in shared memory, and counts the earlier ones of all processes. A draw is needed
only at the environment's next reset, a whole episode later, so a process seldom has to wait.
"""

import time
from collections.abc import Callable

import numpy as np

from briskrl.envs.contract import Allocator, Buffers
from briskrl.episodes import EpisodeSpec
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.sampling.unroll import Unroll

_PAUSE_SECONDS = 2e-5


class EndingBoard:
    """Shared memory in which each process posts its progress and the episodes that have ended.

    Attributes:
        steps_done: by environment.
        endings: (steps, 2, envs), in lockstep's order: at each step, any cuts come second.
    """

    def __init__(self, steps: int, num_envs: int, zeros: Allocator) -> None:
        self.steps_done = zeros((num_envs,), np.int64)
        self.endings = zeros((steps, 2, num_envs), bool)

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
        position = (2 * step + is_cut) * len(self._board.steps_done) + env
        earlier = np.count_nonzero(self._board.endings.reshape(-1)[:position])
        while len(self._draws) <= earlier:
            self._draws.append(self._scheduler.draw())
        self._scheduler.assign(env, self._draws[earlier], self._buffers)
