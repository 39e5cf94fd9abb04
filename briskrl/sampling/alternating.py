"""Collect rollouts with two halves of the environments taking turns."""

from time import perf_counter
from typing import Any

from briskrl.backends.contract import Backend
from briskrl.envs.pool import Pool
from briskrl.errors import UserError
from briskrl.sampling.episodes import NOT_FINITE
from briskrl.sampling.lockstep import LockstepSampler


class AlternatingSampler(LockstepSampler):
    """While workers step one half, the policy acts for the other.

    Episodes end and tickets are dealt in the same order as in lockstep, so a run is as repeatable.
    """

    envs: Pool

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        middle = self.envs.num_envs // 2
        if not isinstance(self.envs, Pool) or not self.envs.can_alternate(middle):
            raise UserError(
                "sampler=alternating needs single environments and an even num_workers, of at least"
                " 2 and at most num_envs."
            )
        halves = slice(0, middle), slice(middle, self.envs.num_envs)
        self._halves = [(half, self._staging.observer(half)) for half in halves]

    def _play(self, backend: Backend) -> None:
        steps, self.env_seconds = self.rollouts.steps, 0.0
        for half, observe in self._halves:
            observe(0)
            self._send(backend, 0, half)
        for step in range(steps):
            for half, observe in self._halves:
                self._step, started = step, perf_counter()
                endings = self.envs.receive(half)
                self.env_seconds += perf_counter() - started
                self._rewards[step, half] = self.envs.buffers.rewards[half]
                for ending in endings:
                    self._end(step, ending)
                self._cut(step, half)
                observe(step + 1)
                if step + 1 < steps:
                    self._send(backend, step + 1, half)

    def _send(self, backend: Any, step: int, half: slice) -> None:
        actions = backend.act(step, half)
        if actions is None:
            self._step = step
            raise UserError(NOT_FINITE)
        self.envs.send(actions, half)
