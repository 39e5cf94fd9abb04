"""Collect rollouts with all environments stepping together."""

import math

import numpy as np

from briskrl.envs.contract import EnvFailure, Envs
from briskrl.episodes import Episode, SuccessCriterion
from briskrl.errors import UserError
from briskrl.interfaces import Actor
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.base import BaseSampler
from briskrl.sampling.checks import few_numbers_in, first_non_finite
from briskrl.sampling.collector import Collector, Cuts, cuts_after
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.sampling.staging import Staging
from briskrl.spaces.noise import Noise


class LockstepSampler(BaseSampler):
    """One collector fills the storage. A subclass changes only who plays the steps."""

    def __init__(
        self,
        envs: Envs,
        rollouts: RolloutStorage,
        scheduler: EpisodeScheduler,
        criterion: SuccessCriterion,
        stagger_steps: int = 0,
        noise: Noise | None = None,
    ) -> None:
        super().__init__(envs, rollouts, scheduler, criterion, stagger_steps, noise)
        self._staging = Staging(rollouts, envs.buffers.observations)
        self._unroll = self._staging.unroll
        observe = self._staging.observer(self._unroll.envs)
        self._collector = Collector(envs, envs.buffers, scheduler, self._unroll, observe)
        arrays = [self._staging.stored_rewards, *self._unroll.observations.values()]
        self._few_numbers = few_numbers_in(arrays)
        self._has_memory = bool(rollouts.states.numel())
        self._cuts: Cuts = {}
        self._steps_done = 0  # of the rollout, by all environments

    def start(self) -> None:
        super().start()
        self._unroll.starts[-1] = self._tracker.lengths == 0
        self._cuts = self._pending_cuts()

    def restart(self) -> None:
        super().restart()
        self._unroll.starts[-1], self._cuts = True, {}

    def collect(self, actor: Actor) -> list[Episode]:
        """Fill the storage, and return the episodes that ended, in order of time and index."""
        rollouts, unroll = self.rollouts, self._unroll
        if self._has_memory:
            rollouts.states[0] = rollouts.states[-1]
        unroll.void = rollouts.void  # which a callback may have replaced
        noise = self._noise_process.draw(unroll.steps)
        actor.begin(noise)
        try:
            self._play(actor, noise)
        except UserError as error:
            self._finish(self._steps_done)  # a value that was not finite may be the first cause
            if isinstance(error, EnvFailure) and not error.where:
                self._locate(error, self._steps_done)
            raise
        self._finish(unroll.steps)
        self._store_finals([(ending.env, ending) for ending in unroll.endings])
        self._cuts = cuts_after(unroll, self._cuts)
        self._tracker.forget_finished()
        self.ended_at = self._tracker.record(unroll)
        return list(self.ended_at.values())

    def _play(self, actor: Actor, noise: np.ndarray) -> None:
        """Fill the unroll, and set `env_seconds`; on an error, `_steps_done`."""
        try:
            for _ in self._collector.play(actor.act, self._cuts):
                pass
        finally:
            self._steps_done, self.env_seconds = self._collector.step, self._collector.env_seconds

    def _finish(self, steps: int) -> None:
        """Complete the storage. Raise if a reward or observation of these steps is not finite."""
        self._staging.finish()
        # A sum is finite only if every term is, so the usual case needs no search.
        if self._few_numbers and math.isfinite(sum(map(sum, self._few_numbers))):
            return
        arrays = {name: field[: steps + 1] for name, field in self._unroll.observations.items()}
        arrays["reward"] = self._staging.stored_rewards[:steps]
        if fault := first_non_finite(self.rollouts.layout.observations, arrays):
            raise self._locate(EnvFailure([fault.column], fault.cause), fault.step) from None
