"""A PyTorch function on fixed shapes, as a tape that is recorded again if it goes out of date."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from briskrl.backends.tape.assemble import assemble
from briskrl.backends.tape.fallback import Fallback
from briskrl.backends.tape.guards import Moves
from briskrl.backends.tape.helpers import Helpers
from briskrl.backends.tape.lowering import Lowering, memory_of
from briskrl.backends.tape.obstacles import Obstacle
from briskrl.backends.tape.program import Play, Player, Program
from briskrl.backends.tape.reach import Entry
from briskrl.backends.tape.recording import Recording, Step, record
from briskrl.backends.tape.views import Buffer, Changes
from briskrl.errors import notify

Arrays = Mapping[str, np.ndarray]
SHARE_FOR_AUDITS = 0.005  # of the time for which the thread computes
# Of a result's size. It is wide, since rounding may put a unit on either side of a ReLU's kink.
_TOLERANCE = 0.05
# A sample on the very edge of a clip, or a sum that cancels, can make one comparison fail.
_MOST_MISMATCHES = 3
UNSEEN_CHANGE = (
    "it has changed in a way that could not be seen. The last few updates may have missed that"
    " change"
)


def _decline(step: int) -> int:
    return 1


@dataclass
class History:
    """What the tapes of one function, for its various shapes, have learnt about it.

    Attributes:
        changing: Python numbers that have been seen to change.
        distrust: why no tape of it is played any more.
    """

    name: str
    changing: dict[tuple[int, object], Entry] = field(default_factory=dict)
    distrust: str | None = None
    told: set[str] = field(default_factory=set)

    def tell(self, reason: str) -> None:
        if reason not in self.told:
            self.told.add(reason)
            notify(f"{self.name} now runs in PyTorch, since {reason}.")


class Taped:
    """Plays a step from one row of the input arrays into the same row of the result arrays.

    Args:
        roots: the objects through which the step reaches any state, other than globals.
        results: from a result's name and shape to its array.
        limits: by a result's name, the size beyond which, or on NaN, the tape gives up.
        hoists: whether the weights stay fixed from each `prepare` to the next.

    Attributes:
        play: takes the row. If it returns 1, the caller must do the step in PyTorch.
        obstacle: why there is no tape.
    """

    def __init__(
        self,
        step: Step,
        roots: object,
        inputs: Arrays,
        results: Callable[[str, tuple[int, ...]], np.ndarray],
        history: History,
        *,
        limits: Mapping[str, float] | None = None,
        helpers: Helpers | None = None,
        hoists: bool = False,
    ) -> None:
        self._step, self._roots, self._inputs, self._array_for = step, roots, inputs, results
        self._history, self._limits = history, limits or {}
        self._helpers, self._hoists = helpers, hoists
        self.play: Play = _decline
        self.player: Player | None = None
        self.obstacle: str | None = None
        self.threads = 1
        self._record()

    @property
    def is_verified(self) -> bool:
        return self._mismatches is None

    @property
    def size(self) -> int:
        return self.player.program.arena_size if self.player else 0

    def prepare(self) -> None:
        """Follow any change in Python state. Call it whenever there may have been one."""
        if not self.still_holds():
            self.record_again()
        if self._hoists and self.player:
            self.player.refresh(0)

    def still_holds(self) -> bool:
        """Follow the changes that need no new recording. Return whether there are no others."""
        recording = self.recording
        if self._history.distrust:
            self._give_up(self._history.distrust)
            return True
        if not recording.guards.hold():
            if (moves := recording.guards.follow_moves()) is None:
                return False
            self._relink(moves)
        if self.player and not recording.numbers.follow():
            return False
        if self.player and time.thread_time() > self._next_audit:
            self._audit()
        return True

    def record_again(self) -> None:
        changed = self.recording.guards.changed_numbers()
        self._history.changing |= {each.place: each for each in changed}
        had_tape = self.obstacle is None
        self._record()
        if self.obstacle and had_tape:
            self._history.tell(self.obstacle)

    def _relink(self, moves: Moves) -> None:
        """Read from other memory, where a tensor has been replaced by one of the same layout."""
        outside = self.recording.operations.outside
        outside.update({n: moves.get(each.data_ptr(), each) for n, each in outside.items()})
        if self.player:
            regions = list(self.player.program.regions)
            for number, region in enumerate(regions):
                if (storage := moves.get(region.memory.ctypes.data)) is not None:
                    regions[number] = region._replace(memory=memory_of(storage))
            self._link(self.player.program._replace(regions=regions))

    def _row(self, row: int) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(array[row, ...]) for name, array in self._inputs.items()}

    def _record(self) -> None:
        started, changing = time.thread_time(), list(self._history.changing.values())
        self._changing = changing
        self.recording = record(self._step, self._roots, self._row(0), changing)
        if self.recording.obstacle and changing:  # the step may not accept a number's stand-in
            self._changing = []
            self.recording = record(self._step, self._roots, self._row(0), [])
        self._audit_seconds = time.thread_time() - started
        self._next_audit = started + self._audit_seconds / SHARE_FOR_AUDITS
        self.play, self.player, self.obstacle = _decline, None, self.recording.obstacle
        if self.obstacle is None:
            try:
                self._build(self.recording)
            except Obstacle as obstacle:
                self.obstacle = str(obstacle)
            except Exception as error:  # a fault of ours, which need not end the run
                self.obstacle = f"making its tape raised {error!r}"

    def _build(self, recording: Recording) -> None:
        lowering = Lowering(recording, self._inputs)
        writer, outputs = lowering.writer, recording.outputs
        self.results = {name: self._array_for(name, ref.shape) for name, ref in outputs.items()}
        self.buffers: dict[str, Buffer] = {}
        for name in (name for name, array in self.results.items() if array.size):
            port = writer.array(self.results[name], Changes.EACH_STEP, name)
            value = lowering.read(outputs[name])
            if name in self._limits:
                writer.require(value, -self._limits[name], self._limits[name])
            if self._hoists or port.shape[0] > 1:
                writer.put(port.select(0, 0), lowering.steps_of(port), value)
            else:
                self.buffers[name] = writer.deliver(port.select(0, 0), value)
        self._kept = [(entry, np.zeros(ref.shape, np.float32)) for entry, ref in recording.kept]
        for (_, array), (_, ref) in zip(self._kept, recording.kept, strict=True):
            writer.assign(writer.array(array, Changes.EACH_STEP), lowering.read(ref))
        lowering.finish()
        self.fallbacks: list[Fallback] = lowering.fallbacks
        needs_torch = self.fallbacks or lowering.may_overflow
        self.is_plain_data = not needs_torch and not recording.operations.backups
        self._mismatches: int | None = 0  # None once it has agreed with PyTorch
        self._link(assemble(writer, self._helpers.threads if self._helpers else 1, self._hoists))

    def _link(self, program: Program) -> None:
        self.player, self.threads = Player(program, self._helpers), program.threads
        self._play = self._play_and_keep if self._kept else self.player.play
        self.play = self._play if self._mismatches is None else self._verify

    def _play_and_keep(self, row: int) -> int:
        if not self.player or self.player.play(row):
            return 1
        for entry, array in self._kept:
            entry.set(torch.from_numpy(array.copy()))
        return 0

    def _verify(self, row: int) -> int:
        """Play, and compare with PyTorch on the same inputs."""
        operations = self.recording.operations
        operations.back_up_again()
        expected = self._step({name: each.clone() for name, each in self._row(row).items()})
        operations.undo()
        has_failed = self._play(row)
        found = {name: array[row] for name, array in self.results.items()}
        if not has_failed and _agree(found, expected):
            self._mismatches, self.play = None, self._play
            return 0
        operations.undo()
        if has_failed:
            return 1
        assert self._mismatches is not None
        self._mismatches += 1
        if self._mismatches == _MOST_MISMATCHES:
            self._distrust("its tape did not give PyTorch's results")
        return 1

    def _audit(self) -> None:
        """Record again, in case the step depends on something that the guards cannot see."""
        again = record(self._step, self._roots, self._row(0), self._changing)
        self._next_audit = time.thread_time() + self._audit_seconds / SHARE_FOR_AUDITS
        if not self.recording.matches(again):
            self._distrust(UNSEEN_CHANGE)

    def _distrust(self, reason: str) -> None:
        self._history.distrust = reason
        self._history.tell(reason)
        self._give_up(reason)

    def _give_up(self, reason: str) -> None:
        self.play, self.player, self.obstacle = _decline, None, reason

    def describe(self) -> str:
        """Say how much of the step is on the tape, and what is not."""
        total = len(self.recording.operations.calls)
        if not self.fallbacks:
            return f"all {total} operations"
        counts = dict.fromkeys(
            f"{name} at {line}" if line else name for name, line in self.fallbacks
        )
        share = f"{total - len(self.fallbacks)} of {total} operations"
        return f"{share}, and PyTorch does {', '.join(counts)}"


def _agree(found: Arrays, expected: Mapping[str, torch.Tensor]) -> bool:
    if found.keys() != expected.keys():
        return False
    pairs = [
        (np.asarray(found[name], float), expected[name].detach().double().numpy()) for name in found
    ]
    if not all(np.array_equal(np.isfinite(ours), np.isfinite(theirs)) for ours, theirs in pairs):
        return False
    finite = [(ours[np.isfinite(ours)], theirs[np.isfinite(ours)]) for ours, theirs in pairs]
    errors = [np.linalg.norm(ours - theirs) for ours, theirs in finite]
    sizes = np.array([np.linalg.norm(theirs) for _, theirs in finite])
    return bool(np.all(errors <= _TOLERANCE * sizes + 1e-5 * (1 + sizes.max())))
