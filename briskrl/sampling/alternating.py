"""Collect rollouts with two halves of the environments taking turns."""

from functools import cached_property, partial
from itertools import zip_longest

import numpy as np

from briskrl.envs.pool import Pool
from briskrl.errors import UserError
from briskrl.interfaces import Actor
from briskrl.sampling.collector import ActionsNotFinite, Collector
from briskrl.sampling.lockstep import LockstepSampler


class AlternatingSampler(LockstepSampler):
    """While workers step one half, the policy acts for the other.

    Episodes end and are scheduled in the same order at every run, so a run repeats as in lockstep.
    """

    envs: Pool

    @cached_property
    def _halves(self) -> list[Collector]:
        count = self.envs.num_envs
        return [
            self._collector_for(range(count // 2)),
            self._collector_for(range(count // 2, count)),
        ]

    def _collector_for(self, envs: range) -> Collector:
        pool, unroll, columns = self.envs, self._unroll.select(envs), self._unroll.columns(envs)
        observe = self._staging.observer(envs)
        return Collector(
            pool, pool.buffers, self.scheduler, unroll, observe, lambda _: pool.receive(columns)
        )

    def _act(self, actor: Actor, columns: slice, step: int) -> np.ndarray | None:
        """A half's workers set off as soon as their actions are chosen."""
        actions = actor.act(step, columns)
        if actions is not None:
            self.envs.send(actions, columns)
        return actions

    def _play(self, actor: Actor, noise: np.ndarray) -> None:
        collectors = self._halves
        plays = [
            each.play(partial(self._act, actor, self._unroll.columns(each.unroll.envs)), self._cuts)
            for each in collectors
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
