"""Collect lockstep's rollouts, bit for bit, with processes that meet only once in each."""

from functools import partial
from time import perf_counter
from typing import Any

from briskrl.backends.contract import Backend
from briskrl.envs.contract import EnvFailure
from briskrl.envs.pool import Pool
from briskrl.envs.shard import Shard
from briskrl.envs.worker import Worker
from briskrl.sampling.lockstep import LockstepSampler
from briskrl.sampling.runner import Kit, Runner, Start, Tape

# Of collecting, before the workers load the kernels. That takes about a second, which a short run
# would not win back.
_SECONDS_TOGETHER = 0.5
Tapes = dict[range, Tape]  # by the environments' indices


class ApartSampler(LockstepSampler):
    """Each process plays its share with a copy of the actor, and the tapes are read back in order.

    The weights and the noise are fixed before a rollout, and with one task and no replays a ticket
    depends only on its own environment. A rollout for which that does not hold is played together.
    """

    envs: Pool

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._seconds_together = 0.0
        self._actor: Any = None  # follows the agent's weights

    def _play(self, backend: Backend) -> None:
        tasks = [task for task, share in self.dealer.shares if share]
        is_coupled = self._cuts or self.dealer.buffer or len(tasks) > 1
        if is_coupled or not backend.acts_by_row or self._seconds_together < _SECONDS_TOGETHER:
            started = perf_counter()
            super()._play(backend)
            self._seconds_together += perf_counter() - started
            return
        self._step = 0
        self._observe(0)
        with self.envs.shares() as (local, workers):
            if self._actor is None:
                self._hand_out(backend, local, workers)
            tapes = self._run(local, workers, tasks[0])
        self._read(tapes)

    def _hand_out(self, backend: Any, local: Shard | None, workers: list[Worker]) -> None:
        def kit(envs: range) -> Kit:
            actor, dealer = backend.portable_actor(len(envs)), self.dealer.branch(0)
            return Kit(self.envs.layout, self.rollouts.steps, actor, dealer)

        for worker in workers:
            worker.ask("prepare_runner", kit(worker.indices))
        if local:
            buffers = self.envs.buffers.rows(slice(local.indices.start, local.indices.stop))
            self._runner = Runner(local, buffers, kit(local.indices))
        for worker in workers:
            worker.receive()
        self._actor = backend.portable_actor(1)

    def _run(self, local: Shard | None, workers: list[Worker], task: int) -> Tapes:
        """Return every share's tape, or those that have come once one has an error."""
        weights = self._actor.weights()

        def start_of(envs: range) -> Start:
            return Start(weights, self._noise[:, envs.start : envs.stop], self.dealer.dealt, task)

        for worker in workers:
            worker.ask("run", start_of(worker.indices))
        tapes: Tapes = {}
        self.env_seconds = 0.0
        if local:
            has_failed = partial(self._gather, workers, tapes, waits=False)
            tapes[local.indices] = own = self._runner.play(start_of(local.indices), has_failed)
            self.env_seconds = own.env_seconds
        started = perf_counter()
        self._gather(workers, tapes, waits=True)
        self.env_seconds += perf_counter() - started
        return tapes

    def _gather(self, workers: list[Worker], tapes: Tapes, waits: bool) -> bool:
        """Add the workers' tapes, up to one with an error. Return whether there is such a one."""
        has_failed = any(tape.error for tape in tapes.values())
        for worker in workers:
            if not has_failed and worker.indices not in tapes and (waits or worker.has_answer()):
                try:
                    tapes[worker.indices] = tape = worker.receive()
                except EnvFailure as failure:  # it died, and its tape with it
                    first = self._clock * self.envs.num_envs
                    frames = f"{first} to {first + self._rewards.size - 1}"
                    failure.where = f" (in frames {frames}; set env_timeout to be told which)"
                    raise
                has_failed = tape.error is not None
        return has_failed

    def _read(self, tapes: Tapes) -> None:
        """Store the tapes, or if one has an error, their steps before it, and raise it."""
        stored = self._staging.stored | {
            "actions": self.rollouts.actions.numpy(),
            "log_probs": self.rollouts.log_probs.numpy(),
            "rewards": self._rewards,
        }
        for envs, tape in tapes.items():
            for name, array in tape.arrays.items():
                stored[name][:, envs.start : envs.stop] = array
        error = next((tape.error for tape in tapes.values() if tape.error), None)
        self._step = next(tape.steps for tape in tapes.values() if tape.error is error)
        endings = (each for tape in tapes.values() for each in tape.endings if each[0] < self._step)
        for step, ending, final in sorted(endings, key=lambda each: (each[0], each[1].env)):
            for field, value in zip(self.envs.buffers.final.values(), final, strict=False):
                field[ending.env] = value
            self._end(step, ending)
        if error:
            raise error
