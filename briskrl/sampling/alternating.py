"""Collect rollouts with two halves of the environments taking turns."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import zip_longest

import numpy as np

from briskrl.envs.contract import Ending
from briskrl.envs.pool import Pool
from briskrl.errors import UserError
from briskrl.interfaces import Actor
from briskrl.sampling.collector import ActionsNotFinite, Collector
from briskrl.sampling.lockstep import LockstepSampler


class _Half:
    """Some of a pool's workers. They set off as soon as their actions are chosen."""

    def __init__(self, pool: Pool, envs: range) -> None:
        self._pool, self._envs = pool, slice(envs.start, envs.stop)

    def act(self, actor: Actor, step: int) -> np.ndarray | None:
        actions = actor.act(step, self._envs)
        if actions is not None:
            self._pool.send(actions, self._envs)
        return actions

    def step(self, actions: np.ndarray) -> list[Ending]:
        return self._pool.receive(self._envs)

    def reset(self, indices: Sequence[int]) -> None:
        self._pool.reset(indices)


class AlternatingSampler(LockstepSampler):
    """While workers step one half, the policy acts for the other.

    Episodes end and are scheduled in the same order at every run, so a run repeats as in lockstep.
    """

    envs: Pool

    @cached_property
    def _halves(self) -> dict[_Half, Collector]:
        count, halves = self.envs.num_envs, {}
        for envs in (range(count // 2), range(count // 2, count)):
            half, observe = _Half(self.envs, envs), self._staging.observer(envs)
            unroll = self._unroll.select(envs)
            halves[half] = Collector(half, self.envs.buffers, self.scheduler, unroll, observe)
        return halves

    def _play(self, actor: Actor, noise: np.ndarray) -> None:
        collectors = self._halves.values()
        plays = [
            collector.play(partial(half.act, actor), self._cuts)
            for half, collector in self._halves.items()
        ]
        try:
            for _ in zip_longest(*plays):  # each pauses while its workers step
                pass
        except ActionsNotFinite:  # of the half that has just stepped
            self._steps_done = max(each.step for each in collectors)
            raise
        except UserError:  # of the half that was to step next
            self._steps_done = min(each.step for each in collectors)
            raise
        finally:
            endings = [ending for each in collectors for ending in each.unroll.endings]
            self._unroll.endings = sorted(endings, key=lambda ending: ending.step)
            self.env_seconds = sum(each.env_seconds for each in collectors)
