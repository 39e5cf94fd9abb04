"""A PyTorch function on fixed shapes, as a tape."""

from collections.abc import Mapping

import numpy as np
import torch

from briskrl.backends.checks import History
from briskrl.backends.tape.assemble import assemble
from briskrl.backends.tape.fallback import Fallback
from briskrl.backends.tape.guards import Moves
from briskrl.backends.tape.helpers import Helpers
from briskrl.backends.tape.lowering import Lowering, memory_of
from briskrl.backends.tape.obstacles import Obstacle
from briskrl.backends.tape.program import Changes, Play, Player, Program
from briskrl.backends.tape.recorded import Recorded
from briskrl.backends.tape.recording import Recording, Step, Tensors
from briskrl.backends.tape.writer import Buffer

Arrays = Mapping[str, np.ndarray]
# Of a result's size. It is wide, since rounding may put a unit on either side of a ReLU's kink.
_TOLERANCE = 0.05
# A sample on the very edge of a clip, or a sum that cancels, can make one comparison fail.
_MOST_MISMATCHES = 3


def _decline(step: int) -> int:
    return 1


class Taped(Recorded):
    """Plays a step from one row of the input arrays into the same row of the result arrays.

    Args:
        results: the arrays to fill, by name. Any other result gets a new one.
        limits: by a result's name, the size beyond which, or on NaN, the tape gives up.
        hoists: whether the weights stay fixed from each `prepare` to the next.

    Attributes:
        play: takes the row. If it returns 1, the caller must do the step in PyTorch.
    """

    def __init__(
        self,
        step: Step,
        inputs: Arrays,
        history: History,
        *,
        results: Arrays | None = None,
        limits: Mapping[str, float] | None = None,
        helpers: Helpers | None = None,
        hoists: bool = False,
    ) -> None:
        self.inputs, self._targets, self._limits = inputs, results or {}, limits or {}
        self._helpers, self._hoists = helpers, hoists
        self.play: Play = _decline
        self.player: Player | None = None
        self.threads = 1
        super().__init__(step, history)

    @property
    def is_verified(self) -> bool:
        return self._mismatches is None

    @property
    def table(self) -> np.ndarray | None:
        """The player's, if `play` now does no more than to play that."""
        return self.player.table if self.player and self.play is self.player.play else None

    @property
    def size(self) -> int:
        return self.player.program.arena_size if self.player else 0

    def prepare(self) -> None:
        super().prepare()
        if self._hoists and self.player:
            self.player.refresh(0)

    def load(self, arrays: Arrays) -> None:
        """Fill the first row."""
        for name, array in arrays.items():
            self.inputs[name][0] = array

    def weights(self) -> list[bytes]:
        """Return the contents of the tensors that it reads and does not write."""
        regions = self.player.program.regions if self.player else []
        return [each.memory.tobytes() for each in regions if each.changes == Changes.WITH_WEIGHTS]

    def _relink(self, moves: Moves) -> bool:
        outside = self.recording.operations.outside
        outside.update({n: moves.get(each.data_ptr(), each) for n, each in outside.items()})
        if self.player:
            moved = {old: memory_of(new) for old, new in moves.items() if old != new.data_ptr()}
            self._link(self.player.program.moved(moved))
        return True

    def _row(self, row: int) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(array[row, ...]) for name, array in self.inputs.items()}

    def _example(self) -> Tensors:
        return self._row(0)

    def _drop(self) -> None:
        self.play, self.player = _decline, None

    def _build(self, recording: Recording) -> None:
        lowering = Lowering(recording, self.inputs)
        writer, outputs = lowering.writer, recording.outputs
        rows = min(map(len, self.inputs.values()))
        self.results = {
            k: self._targets[k] if k in self._targets else np.zeros((rows, *ref.shape), np.float32)
            for k, ref in outputs.items()
        }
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
        needs_torch = self.fallbacks or lowering.may_overflow or recording.calls.has_assertions
        self.is_plain_data = not needs_torch and not recording.operations.backups
        self._mismatches: int | None = 0  # None once it has agreed with PyTorch
        self._link(assemble(writer, self._helpers.threads if self._helpers else 1, self._hoists))

    def _link(self, program: Program) -> None:
        self.player, self.threads = Player(program, self._helpers), program.threads
        has_effects = self._kept or self.recording.operations.generator_state
        self._play = self._play_with_effects if has_effects else self.player.play
        self.play = self._play if self._mismatches is None else self._verify

    def _play_with_effects(self, row: int) -> int:
        generator = torch.get_rng_state()
        if not self.player or self.player.play(row):
            torch.set_rng_state(generator)  # PyTorch will draw the same numbers
            return 1
        for entry, array in self._kept:
            entry.set(torch.from_numpy(array.copy()))
        return 0

    def _verify(self, row: int) -> int:
        """Play, and compare with PyTorch on the same inputs."""
        operations = self.recording.operations
        operations.back_up_again()
        try:
            expected = self._step({name: each.clone() for name, each in self._row(row).items()})
        except Exception:  # the caller will meet it too, if the fault is not in rows of padding
            return 1
        finally:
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
            self.history.give_up(reason := "its tape did not give PyTorch's results")
            self._give_up(reason)
        return 1

    def where_it_runs(self) -> str:
        if self.obstacle:
            return f"in PyTorch, since {self.obstacle}"
        return f"on the tape: {self.describe()}"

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


class RowWise(Taped):
    """A tape for batches that are split or padded, which PyTorch's would not be.

    So it must have no effects, and a row's results must depend on no other row.
    """

    _probed = 0  # at which check

    def _build(self, recording: Recording) -> None:
        if recording.operations.generator_state:
            raise Obstacle("draws random numbers", "it")
        if recording.operations.backups or recording.kept:
            raise Obstacle("changes a tensor, or keeps one", "it")
        super()._build(recording)

    @property
    def is_probe_due(self) -> bool:
        return self._probed != self.times_checked and self.player is not None

    def probe(self) -> None:
        """Give up if the rows that are now in the inputs affect each other."""
        self._probed = self.times_checked
        batches = [array[0] for array in self.inputs.values()]
        given = [each.copy() for each in batches]
        ends = self._results_at(0), self._results_at(-1)
        for row in (0, -1):
            for batch, rows in zip(batches, given, strict=True):
                batch[:] = rows[row]
            if self._results_at(row) != ends[row]:
                self.history.give_up(reason := "the rows of a batch affect each other")
                self._give_up(reason)
                break
        for batch, rows in zip(batches, given, strict=True):
            batch[:] = rows

    def _results_at(self, row: int) -> list[bytes]:
        assert self.player is not None
        self.player.play(0)
        return [array[0, row].tobytes() for array in self.results.values() if array.size]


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
