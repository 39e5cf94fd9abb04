"""Collect lockstep's rollouts, bit for bit, with processes that meet only once in each."""

from time import perf_counter
from typing import Any

from briskrl.backends.contract import Backend
from briskrl.envs.contract import EnvFailure
from briskrl.envs.pool import Pool
from briskrl.envs.worker import Worker
from briskrl.sampling.lockstep import LockstepSampler
from briskrl.sampling.runner import Runner, Start, Tape

# Of collecting, before the workers load the kernels. That takes about a second, which a short run
# would not win back.
_SECONDS_TOGETHER = 0.5


class ApartSampler(LockstepSampler):
    """Each process plays its share with a copy of the actor, and the tapes are read back in order.

    The weights and the noise are fixed before a rollout, and with one task and no replays a ticket
    depends only on its own environment. A rollout for which that does not hold is played together.
    """

    envs: Pool

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._local, self._workers = self.envs.shares()
        self._seconds_together = 0.0
        self._actor: Any = None
        self._runner: Runner | None = None

    def _play(self, backend: Backend) -> None:
        tasks = [task for task, share in self.dealer.shares if share]
        is_coupled = self._cuts or self.dealer.buffer or len(tasks) > 1
        if is_coupled or not backend.acts_by_row or self._seconds_together < _SECONDS_TOGETHER:
            started = perf_counter()
            super()._play(backend)
            self._seconds_together += perf_counter() - started
            return
        self._actor = self._actor or self._hand_out(backend)
        self._step, weights = 0, self._actor.weights()

        def start_of(envs: range) -> Start:
            noise = self._noise[:, envs.start : envs.stop]
            return Start(weights, noise, self.dealer.dealt, tasks[0])

        self._observe(0)
        for worker in self._workers:
            worker.ask("run", start_of(worker.indices))
        tapes = {}
        if self._local and self._runner:
            tapes[self._local.indices] = self._runner.play(start_of(self._local.indices))
        started = perf_counter()
        self.env_seconds = sum(tape.env_seconds for tape in tapes.values())
        tapes |= {worker.indices: self._tape_of(worker) for worker in self._workers}
        self.env_seconds += perf_counter() - started
        self._read(tapes)

    def _hand_out(self, backend: Any) -> Any:
        """Give each process a runner, and return an actor that follows the agent."""

        def kit(envs: range) -> tuple[Any, ...]:
            return self.rollouts.steps, backend.portable_actor(len(envs)), self.dealer.branch(0)

        for worker in self._workers:
            worker.ask("prepare_runner", *kit(worker.indices))
        if self._local:
            share = self._local.indices
            buffers = self.envs.buffers.rows(slice(share.start, share.stop))
            self._runner = Runner(self._local, self.envs.layout, buffers, *kit(share))
        for worker in self._workers:
            self._tape_of(worker)
        return backend.portable_actor(1)

    def _tape_of(self, worker: Worker) -> Any:
        try:
            return worker.receive()
        except EnvFailure as failure:  # it died, and its tape with it
            first = self._clock * self.envs.num_envs
            last = first + self.rollouts.steps * self.envs.num_envs - 1
            failure.where = f" (in frames {first} to {last}; set env_timeout to be told which)"
            raise

    def _read(self, tapes: dict[range, Tape]) -> None:
        """Store the tapes as far as all of them reach, and raise what lockstep would have."""
        rollouts = self.rollouts
        stored = self._staging.stored | {
            "actions": rollouts.actions.numpy(),
            "log_probs": rollouts.log_probs.numpy(),
            "rewards": self._rewards,
        }
        for envs, tape in tapes.items():
            for name, array in tape.arrays.items():
                stored[name][:, envs.start : envs.stop] = array
        shortest = min(tapes.values(), key=lambda tape: tape.steps)
        endings = (each for tape in tapes.values() for each in tape.endings)
        for step, ending, final in sorted(endings, key=lambda each: each[0]):
            if step < shortest.steps:
                for field, value in zip(self.envs.buffers.final.values(), final, strict=False):
                    field[ending.env] = value
                self._end(step, ending)
        if shortest.error:
            self._step = shortest.steps
            raise shortest.error
