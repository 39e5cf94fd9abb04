"""Run a step once, note all that it does and reads, and then undo it."""

import dis
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType

import torch
from torch import Tensor

from briskrl.backends.tape.guards import Guards
from briskrl.backends.tape.numbers import Numbers
from briskrl.backends.tape.observer import Observer
from briskrl.backends.tape.obstacles import Obstacle, line_of
from briskrl.backends.tape.operations import Operations, PlainForms, Ref, attention_in_parts
from briskrl.backends.tape.reach import ABSENT, Entry, Reach
from briskrl.devices import CPU

Tensors = Mapping[str, Tensor]
Step = Callable[[Tensors], Tensors]


@dataclass
class Recording:
    """One run of a step: its operations, and the Python state that they depend on.

    Attributes:
        kept: tensors that the step leaves in attributes, such as features for an auxiliary loss.
        obstacle: why the step cannot be a tape. The guards then tell when to try again.
    """

    operations: Operations
    numbers: Numbers
    guards: Guards = field(init=False)
    inputs: dict[str, Ref] = field(default_factory=dict)
    outputs: dict[str, Ref] = field(default_factory=dict)
    kept: list[tuple[Entry, Ref]] = field(default_factory=list)
    obstacle: str | None = None

    def has_same_numbers(self) -> bool:
        """A quick part of what `Taped.prepare` checks. If it is false, call that."""
        return self.guards.settings_hold() and (not self.numbers.entries or self.numbers.follow())

    def matches(self, other: "Recording") -> bool:
        """Whether the two would give the same tape."""

        def essence(recording: Recording) -> tuple[object, ...]:
            operations = recording.operations
            own = {each.data_ptr() for each in recording.numbers.tensors}
            addresses = {n: each.data_ptr() for n, each in operations.outside.items()}
            outside = {n: address for n, address in addresses.items() if address not in own}
            return operations.calls, operations.constants, outside, recording.outputs

        ours, theirs = essence(self), essence(other)
        return not other.obstacle and (ours == theirs or repr(ours) == repr(theirs))  # for NaN


def _run_watched(
    step: Step, inputs: Tensors, operations: Operations, observer: Observer
) -> Tensors:
    with attention_in_parts(), PlainForms(), operations, observer.watching():
        return step(inputs)


def _record_once(
    step: Step, roots: object, inputs: Tensors, changing: Sequence[Entry]
) -> Recording:
    """Undo all that the step does, but for the tensors that it keeps."""
    device = next((each.device for each in inputs.values()), CPU)
    reach, operations = Reach(), Operations(device)
    recording, observer = Recording(operations, Numbers(changing, device)), Observer(reach)
    inputs = {name: tensor.clone() for name, tensor in inputs.items()}
    recording.inputs = {name: operations.refer(each, is_new=True) for name, each in inputs.items()}
    with recording.numbers.traced():
        try:
            reach.visit(roots)
            results = _run_watched(step, inputs, operations, observer)
            recording.outputs = {name: operations.refer(each) for name, each in results.items()}
        except Obstacle as obstacle:
            recording.obstacle = str(obstacle)
        except Exception as error:  # if the fault is the step's own, PyTorch will meet it too
            recording.obstacle = f"it raised {error!r} while being recorded"
        finally:
            operations.undo()
            if reach.restore_containers():
                recording.obstacle = "it changes a Python list, set or array"
            changes = reach.changes()
            for entry in changes:
                now = entry.now()
                if _is_made_by(operations, now) and isinstance(entry.owner, dict):
                    recording.kept.append((entry, operations.refer(now)))  # type: ignore[arg-type]
                else:
                    entry.set(entry.value)
                    recording.obstacle = _blame(entry, observer.users_code())
    ignored = [each.place for each in (*changes, *recording.numbers.entries)]
    recording.guards = Guards(reach, ignored, [each.value for each, _ in recording.kept])
    return recording


def _is_made_by(operations: Operations, value: object) -> bool:
    if type(value) is not Tensor or value.dtype != torch.float32 or value.layout != torch.strided:
        return False
    number = operations.number_of(value)
    return number is not None and number not in operations.outside


def _blame(entry: Entry, codes: list[CodeType]) -> str:
    """Name the first line that assigns something of this name."""
    for code in codes:
        for each in dis.get_instructions(code):
            if each.opname.startswith("STORE_") and each.argval == entry.key and each.positions:
                line = line_of(code, each.positions.lineno)
                return f"{line} changes Python state, {entry.key}"
    return f"it changes Python state, {entry.key!r}"


def record(step: Step, roots: object, inputs: Tensors, changing: Sequence[Entry]) -> Recording:
    """Run the step on these inputs, and undo its effects.

    Args:
        roots: the objects through which the step reaches any state, other than globals.
        changing: numbers that have been seen to change.
    """
    first = last = _record_once(step, roots, inputs, changing)
    if first.kept and not first.obstacle:  # a second run shows whether it reads what the first kept
        last = _record_once(step, roots, inputs, changing)
        if not first.matches(last) or len(first.kept) != len(last.kept):
            last.obstacle = f"it carries {first.kept[0][0].key!r} from one call to the next"
    for entry, _ in first.kept:
        if last.obstacle or entry.value is not ABSENT:  # a new name stays: the guards count names
            entry.set(entry.value)
    if last.obstacle:
        last.guards.recount()
    return last
