"""Keep the latest whole update in memory, and save it when a run ends early."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

from briskrl.app.checkpointing import Checkpointer
from briskrl.app.job import Job
from briskrl.app.run import Run
from briskrl.backends.checks import StaleSteps
from briskrl.envs.contract import WorkerLost
from briskrl.errors import Interrupted
from briskrl.rollouts import Array, numpy_if_cpu
from briskrl.spaces.sets import TooManyElements
from briskrl.state import State
from briskrl.storage.folder import CHECKPOINT

# Snapshots may take this share of the run's time, and this much ahead of it.
_SHARE, _ADVANCE_SECONDS = 0.01, 0.05


class Snapshots:
    """A snapshot is a packed copy of the state. It shares read-only arrays: see `pack`."""

    def __init__(self, job: Job, checkpointer: Checkpointer) -> None:
        self._job, self._checkpointer = job, checkpointer
        self._due_at = -math.inf
        self._earlier: State | None = None  # for a failure that puts the latest steps in doubt
        # It serves only if a callback fails in this update. After a later failure, a resume from it
        # would call `on_update` again, and without its rollout.
        self._before_callbacks: State | None = None
        self._rewound: tuple[State, State] = {}, {}  # a callback's attributes, and what they were
        self._weights: list[Array] = []  # if it is out of date, a failure falls back on a snapshot

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._due_at

    def take(self) -> None:
        """All ranks must call it."""
        latest, checks = self._checkpointer.snapshot, self._job.checks
        if latest and checks.is_on:
            is_checked = latest["frames"] + 2 * checks.longest_period < self._job.progress.frames
            self._earlier = latest if is_checked or not self._earlier else self._earlier
        self._checkpointer.snapshot = self._timed() or latest
        self._job.process.signals.reclaim()

    def take_before_callbacks(self) -> None:
        """With it, what an `on_update` has done before it raises is undone."""
        is_wanted = self.is_due and self._job.process.group.size == 1
        self._before_callbacks = self._timed() if is_wanted else None

    @contextmanager
    def watch(self, run: Run, callback: object) -> Iterator[None]:
        """If an `on_update` raises, see whether the live state can do without a snapshot.

        Attributes that it has assigned can be rewound. Any other trace of it cannot.
        """
        if self._before_callbacks or not self._job.progress.is_between_updates:
            yield
            return
        attributes = getattr(callback, "__dict__", {})
        self._weights = self._weights or _weights(run)
        before, traces = dict(attributes), _traces(run, self._weights, attributes)
        try:
            yield
        except BaseException:
            self._job.progress.is_between_updates = traces == _traces(run, _weights(run), before)
            self._rewound = attributes, before
            raise

    def _live_state(self) -> State | None:
        attributes, before = self._rewound
        now = dict(attributes)
        try:
            attributes.clear()
            attributes.update(before)
            return self._checkpointer.whole_state(Exception)
        finally:
            attributes.clear()
            attributes.update(now)

    def _timed(self) -> State | None:
        started, self._weights = time.monotonic(), []
        state = self._checkpointer.whole_state(WorkerLost)  # the next step may restart it
        earliest = max(self._due_at, started - _ADVANCE_SECONDS / _SHARE)
        self._due_at = earliest + (time.monotonic() - started) / _SHARE
        return state

    def _latest(self, was_sudden: bool) -> State | None:
        progress, snapshot = self._job.progress, self._checkpointer.snapshot
        if pending := progress.pending:
            own = snapshot if pending.losses is None else self._before_callbacks
            if own and own["frames"] == progress.frames:
                return own
        # The live state would need the other ranks', and a signal may have cut any change in half.
        if progress.is_between_updates and self._job.process.group.size == 1 and not was_sudden:
            return self._live_state() or snapshot
        return snapshot

    def _before(self, frames: int) -> State | None:
        saved, snapshots = (
            self._job.folder.saved_frames or 0,
            (self._checkpointer.snapshot, self._earlier),
        )
        return next((each for each in snapshots if each and saved <= each["frames"] < frames), None)

    def save_latest(self, run: Run, cause: BaseException) -> State | None:
        """Save the latest whole update, unless it is on disk. Return it, if there is one."""
        job, was_sudden = self._job, isinstance(cause, Interrupted)
        state = (
            self._before(cause.frames)
            if isinstance(cause, StaleSteps)
            else self._latest(was_sudden)
        )
        goes_on = was_sudden or (isinstance(cause, TooManyElements) and cause.wanted)
        # A run that fails at once has nothing to keep, and may be given new settings.
        if state is None or not (state["frames"] or goes_on):
            return None
        self._checkpointer.roll_back(state)
        path = run.log_dir / CHECKPOINT
        if state["frames"] != job.folder.saved_frames:
            with suppress(Exception):  # an override may be what has failed
                job.router.call("save_checkpoint", run=run, path=path)
                return state
            if state["frames"] != job.folder.saved_frames:
                self._checkpointer.save(path)
        return state


def _weights(run: Run) -> list[Array]:
    tensors = (each.detach() for agent in run.agents.values() for each in agent.parameters())
    return [numpy_if_cpu(each) if each.dtype == torch.float32 else each for each in tensors]


def _traces(run: Run, weights: list[Array], attributes: State) -> list[object]:
    """Return what is quick to read, and shows most of what a callback changes in place."""
    contents = [each.tobytes() for each in weights if isinstance(each, np.ndarray)]
    total = float(sum(each.sum() for each in weights if not isinstance(each, np.ndarray)))
    rates = [float(group["lr"]) for group in run.optimizer.param_groups]
    sizes = [len(each) for each in attributes.values() if isinstance(each, list | dict | set)]
    return [contents, total, rates, sizes]
