"""A shard that restarts an environment which fails, and keeps what a new worker would need.

An episode of a deterministic environment is replayed, so that no one need know of the failure. Any
other ends as void, and no old action is sent.
"""

import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from briskrl.envs.channel import Pulse
from briskrl.envs.contract import IDLE, UNSEEDED, Ending, EnvFailure, blaming
from briskrl.envs.identity import identify
from briskrl.envs.journal import History, Journal
from briskrl.envs.make import EnvFactory
from briskrl.envs.restarts import TIMES_TO_BE_SURE, Outage, Supervision, as_repeated
from briskrl.envs.shard import Result, Shard
from briskrl.envs.traits import Traits
from briskrl.envs.variants import EnvSlot, Variant
from briskrl.errors import UserError
from briskrl.seeding import derive_seed
from briskrl.spaces.layout import Encoding
from briskrl.state import State

_LONGEST_EPISODE = 100_000  # steps whose actions are kept
_LONGEST_UNSEEDED = 256  # likewise, over several episodes of which only the first has a seed
_PASSING = (ConnectionError, TimeoutError, EOFError)  # however often they strike at one step
_MISTAKES = (UserError, TypeError, ImportError, NameError, AttributeError, SyntaxError)


class SupervisedShard(Shard):
    """`generation` tells it from the workers that had these environments before."""

    def __init__(
        self,
        factory: EnvFactory,
        indices: range,
        seed: int,
        threads: int,
        rules: Supervision,
        pulse: Pulse,
        generation: int,
    ) -> None:
        self._rules, self._pulse, self.journal = rules, pulse, Journal.of(indices)
        self._generation, self._renewals = generation, [0] * len(indices)
        self._outages: dict[int, Outage] = {}  # by row, until it has made a step again
        self._replaying: dict[int, tuple[int, int]] = {}  # by row, the spec of its next reset
        self._unseeded = set(range(len(indices)) if generation else ())  # rows that are new
        self._repeats: dict[int, bool] = {}  # by task
        super().__init__(factory, indices, seed, threads=threads)

    # Trying again

    def _back_off(self, row: int, failure: EnvFailure, tried_since: float) -> None:
        """Return when it is time for another attempt. Raise if there is to be none."""
        if not self._rules.restarts:
            raise failure
        if row not in self._outages:
            self._outages[row] = Outage(self._rules.wait)
            self._pulse.report(failure)
        with self._pulse.slowly():
            self._outages[row].pause(failure, time.monotonic() - tried_since)

    def _persist(self, row: int, attempt: Callable[[], Result], is_start: bool = False) -> Result:
        """Repeat an attempt, each time with a new environment. At the start, a mistake ends it."""
        has_failed = False
        while True:
            began = time.monotonic()
            try:
                if has_failed and row < len(self._slots):
                    self._renew(row)
                result = attempt()
            except EnvFailure as failure:
                if is_start and isinstance(_root_of(failure), _MISTAKES):
                    raise
                self._back_off(row, failure, began)
                has_failed = True
            else:
                if is_start:
                    self._outages.pop(row, None)
                return result

    def _renew(self, row: int) -> None:
        self._renewals[row] += 1
        self._unseeded.add(row)
        with self._pulse.slowly(), blaming(self.indices[row], "while being built"):
            self._slots[row].renew(self._variants[0])

    def _build_slot(self, factory: EnvFactory, index: int, built: object) -> EnvSlot:
        build = partial(super()._build_slot, factory, index, built)
        with self._pulse.slowly():
            return self._persist(index - self.indices.start, build, is_start=True)

    def traits(self, encoding: Encoding) -> Traits:
        return self._persist(0, partial(super().traits, encoding), is_start=True)

    def define_task(self, number: int, variant: Variant) -> bool:
        return self._persist(0, partial(super().define_task, number, variant), is_start=True)

    # The journal

    def _history(self, row: int) -> History:
        return self.journal.histories[self.indices[row]]

    def _checksum(self, row: int) -> int:
        checksum = 0
        for field in self._buffers.observations.values():
            checksum = zlib.crc32(field[row], checksum)
        return checksum

    def _next_spec(self, row: int) -> tuple[int, int]:
        if spec := self._replaying.get(row):
            self._replaying[row] = UNSEEDED, spec[1]
            return spec
        (seed, task), index = super()._next_spec(row), self.indices[row]
        if seed == UNSEEDED and row in self._unseeded:  # or its generator would have no seed
            seed = derive_seed(self._seed, "restart", self._generation, index, self._renewals[row])
        if seed != IDLE:
            self._unseeded.discard(row)
        earlier = self._history(row)
        if seed != UNSEEDED or task != earlier.task or earlier.seed == IDLE:
            self.journal.note(index, History(seed, task, bytearray() if seed >= 0 else None))
        elif len(earlier.actions or b"") > _LONGEST_UNSEEDED * self._buffers.actions[0].nbytes:
            self.journal.note(index, History(UNSEEDED, task))
        return seed, task

    def _note_state(self, row: int) -> None:
        history = self._history(row)
        if history.actions is not None:
            if history.task not in self._repeats:
                is_probed = self._variants[history.task].key == self._variants[0].key
                is_stock = identify(self._slots[row].env).is_stock
                self._repeats[history.task] = is_stock or (
                    is_probed and self._rules.is_deterministic
                )
            if self._repeats[history.task] and self._rules.recovers:
                history.seen = self._checksum(row)
            else:
                history.actions = None
        self.journal.note(self.indices[row], history)

    def _start_game(self, row: int, state: list[State] | None = None) -> None:
        self._persist(row, partial(self._start_afresh, row, state))

    def _start_afresh(self, row: int, state: list[State] | None = None) -> None:
        self._pulse.beat()
        self.journal.note(self.indices[row], History())
        super()._start_game(row, state)
        self._note_state(row)

    def _step_one(self, row: int, action: np.ndarray) -> list[Ending]:
        self._pulse.beat()
        history = self._history(row)
        endings = super()._step_one(row, action)
        if history is self._history(row) and history.actions is not None:
            history.actions += action.tobytes()
            if len(history.actions) > _LONGEST_EPISODE * action.nbytes:
                history.actions = None
        if endings or history.actions is not None:
            self._note_state(row)
        return endings

    def _bring_back(self, row: int, history: History) -> bool:
        """Replay it, if that is allowed. Return whether it shows the same observation again."""
        outage = self._outages.get(row)
        if history.actions is None or (outage and outage.seconds_left <= 0):
            return False  # the last attempt goes without, in case the replay is what fails
        actions = np.frombuffer(bytes(history.actions), np.float32)
        self._replaying[row] = history.seed, history.task
        try:
            super()._start_game(row)
            for action in actions.reshape(-1, self._layout.actions.width):
                self._pulse.beat()
                super()._step_one(row, action)
        finally:
            del self._replaying[row]
        self._unseeded.discard(row)
        self.journal.note(self.indices[row], history)
        return self._checksum(row) == history.seen

    # Stepping

    def step(self, actions: np.ndarray) -> list[Ending]:
        histories = self.journal.histories.values()
        lost = [row for row, history in enumerate(histories) if history.is_lost]
        rows = sorted({*self._playing, *lost}) if lost else self._playing
        by_row = self._each(lambda row: self._step_or_restart(row, actions[row]), rows)
        return [ending for endings in by_row for ending in endings]

    def _step_or_restart(self, row: int, action: np.ndarray) -> list[Ending]:
        history = self._history(row)
        if history.is_lost:
            return self._report_loss(row, history)
        errors: list[type] = []  # that this very step has raised
        has_failed = False
        while True:
            began, is_at_step = time.monotonic(), False
            try:
                if has_failed:
                    self._renew(row)
                    if not self._bring_back(row, history):
                        self._start_afresh(row)
                        return self._void(row)
                is_at_step = True
                endings = self._step_one(row, action)
            except EnvFailure as failure:
                cause = _root_of(failure)
                # Before an episode's first step, nothing has shown that the simulator is back.
                if is_at_step and history.actions and not isinstance(cause, _PASSING):
                    errors.append(type(cause))
                if errors.count(type(cause)) == TIMES_TO_BE_SURE:
                    raise as_repeated(failure) from None
                self._back_off(row, failure, began)
                has_failed = True
            else:
                self._outages.pop(row, None)
                return endings

    def _report_loss(self, row: int, history: History) -> list[Ending]:
        """Its next episode has begun already, but the sampler may have chosen another since."""
        seed, task = super()._next_spec(row)
        if (seed, task) == (history.seed, history.task) or (seed, task) == (UNSEEDED, history.task):
            self.journal.note(self.indices[row], replace(history, is_lost=False))
        else:
            with self._lock:
                self._playing = sorted({*self._playing, row})
            self._start_game(row)
        return self._void(row)

    def _void(self, row: int) -> list[Ending]:
        for numbers in (self._buffers.rewards, *self._buffers.extras.values()):
            numbers[row] = 0
        return [Ending(self.indices[row], terminated=True, info={}, void=True)]

    def take_over(self, histories: Mapping[int, History]) -> int | None:
        """Go on from where a lost worker was. Return the bytes replayed, unless some were lost."""
        self._playing = [row for row, x in enumerate(self.indices) if histories[x].seed != IDLE]
        for index, history in histories.items():
            self.journal.note(index, history)
        # The sampler may be yet to read what the last step has left here.
        buffers = self._buffers
        arrays = [buffers.rewards, *buffers.final.values(), *buffers.extras.values()]
        before = [each.copy() for each in arrays]
        self._each(
            lambda row: self._persist(row, partial(self._resume, row, histories)), self._playing
        )
        for array, kept in zip(arrays, before, strict=True):
            array[:] = kept
        now = self.journal.histories.values()
        is_whole = not any(each.is_lost for each in now)
        return sum(len(each.actions or b"") for each in now) if is_whole else None

    def _resume(self, row: int, histories: Mapping[int, History]) -> None:
        if not self._bring_back(row, histories[self.indices[row]]):
            self._start_afresh(row)
            self._history(row).is_lost = True


def _root_of(failure: BaseException) -> BaseException:
    """Return what the environment has raised."""
    while isinstance(failure, EnvFailure) and failure.__cause__:
        failure = failure.__cause__
    return failure
