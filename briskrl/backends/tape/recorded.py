"""The rules by which a recorded step follows the program, for tapes and graphs alike."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from briskrl.backends.checks import History, StaleSteps
from briskrl.backends.tape.guards import Moves
from briskrl.backends.tape.obstacles import Obstacle
from briskrl.backends.tape.recording import Recording, Step, Tensors, record

_PLAYS_PER_CHECK = 500


class Recorded(ABC):
    """A step on fixed shapes, which is recorded again if it goes out of date.

    Attributes:
        obstacle: why the caller must do the step in PyTorch.
        times_checked: it grows with each recording and each check.
    """

    def __init__(self, step: Step, history: History) -> None:
        self._step, self.history, self._checks = step, history, history.checks
        self.obstacle: str | None = None
        self.times_checked = 0
        self._version = self._checked_at = self._plays_at_check = 0  # at the last check
        self._used_at = self._longest_pause = 0  # in frames
        self._record()

    @property
    def size(self) -> int:
        """The bytes of the host's memory that it holds."""
        return 0

    @abstractmethod
    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Copy these inputs to where it reads them."""

    @abstractmethod
    def _example(self) -> Tensors:
        """Return inputs on which to record or check."""

    @abstractmethod
    def _build(self, recording: Recording) -> None:
        """Make what plays it, or raise an `Obstacle`."""

    @abstractmethod
    def _drop(self) -> None:
        """Play nothing from here on."""

    def _relink(self, moves: Moves) -> bool:
        """Read from other memory, where tensors were replaced by others of the same layout."""
        return False

    def prepare(self) -> None:
        """Follow any change in Python state. Call it whenever there may have been one."""
        if cause := self.change():
            self.record_again(cause)

    def change(self) -> str | None:
        """Follow the changes that need no new recording. Return any other."""
        history, recording = self.history, self.recording
        history.begin()
        if history.distrust:
            self._give_up(history.distrust)
            return None
        if not recording.guards.hold():
            entry, moves = recording.guards.first_change(), recording.guards.follow_moves()
            if moves is None or not self._relink(moves):
                if entry is None:
                    return "an array, a container or a tensor that it reads keeps changing"
                return recording.blame(entry, "LOAD_", "reads something that keeps changing,")
        if self.obstacle:
            return None
        if not recording.numbers.follow():
            number = recording.numbers.first_change() or recording.numbers.entries[0]
            return recording.blame(number, "LOAD_", "needs the value of a changing number,")
        return self._check() if self._checks.is_on else None

    def difference(self) -> str | None:
        recording = self.recording
        if not recording.guards.hold():  # its `difference` would undo that change
            return recording.repeat(self._example())
        return self._difference()

    def _difference(self) -> str | None:
        """For a step whose guards hold."""
        recording = self.recording
        if recording.needs_no_check():
            return None
        if recording.libraries:
            recording.libraries.accept()
        return recording.difference(self._example())

    def _check(self) -> str | None:
        if self._version == self._checks.version:
            return None
        if not self._is_check_due():
            self._version, self._has_skipped = self._checks.version, True
            return None
        if cause := self._difference():
            if self._has_skipped:
                raise StaleSteps(self.history.name, cause, self._checked_at)
            self.history.is_elusive = True
            return cause
        self._note_check()
        return None

    def _is_check_due(self) -> bool:
        """Check after every chance of a change, unless those come so often that it costs."""
        history, frames = self.history, self._checks.frames
        self._longest_pause = max(self._longest_pause, frames - self._used_at)
        self._used_at = frames
        return (
            history.is_elusive
            or (history.is_new and self.recording.has_users_code)
            or frames >= self._checked_at + self._checks.period
            or history.plays >= self._plays_at_check + _PLAYS_PER_CHECK
            or frames + 2 * self._longest_pause >= self._checks.last_frame  # it may be the last
        )

    def _note_check(self) -> None:
        self._plays_at_check, self._used_at = self.history.plays, self._checks.frames
        self._version, self._checked_at = self._checks.version, self._checks.frames
        self._has_skipped = False
        self.times_checked += 1

    def has_changed(self) -> str | None:
        """Guards watch all that a step can reach. Say how it has changed in what it does read."""
        return None if self.recording.guards.hold() else self.recording.repeat(self._example())

    def refuse_unnoticed_change(self) -> None:
        """Call it after steps between which the guards did not run."""
        if (
            not self.obstacle
            and self.recording.has_same_numbers()
            and (cause := self.has_changed())
        ):
            raise StaleSteps(self.history.name, cause, self._checked_at)

    def record_again(self, cause: str) -> None:
        history, changed = self.history, self.recording.guards.changed_numbers()
        history.changing |= {each.place: each for each in changed}
        was_played = self.obstacle is None
        self._record()
        numbers = self.recording.numbers
        if self.obstacle and was_played:
            history.tell(self.obstacle)
        # Numbers that have become inputs will need no further recording.
        if not (changed and numbers.entries and not numbers.is_pinned):
            history.charge(self.obstacle or cause)
        if history.distrust:
            self._give_up(history.distrust)

    def _record(self) -> None:
        history, checks = self.history, self._checks
        changing = list(history.changing.values())
        recording = record(self._step, self._example(), changing, checks.is_on)
        if recording.obstacle and changing:  # the step may not accept a number's stand-in
            recording = record(self._step, self._example(), [], checks.is_on)
        self.recording = recording
        checks.has_recorded_users_code |= recording.has_users_code
        checks.is_on |= recording.has_users_code
        self._note_check()
        self._drop()
        self.obstacle = recording.obstacle or history.distrust
        if self.obstacle is None:
            try:
                self._build(recording)
            except Obstacle as obstacle:
                self._give_up(str(obstacle))
            except Exception as error:  # a fault of ours, which need not end the run
                self._give_up(f"making its tape raised {error!r}")

    def _give_up(self, reason: str) -> None:
        self._drop()
        self.obstacle = reason
