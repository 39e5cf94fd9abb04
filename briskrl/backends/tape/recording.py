"""Run a step once, note all that it does and reads, and then undo it."""

import dis
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from briskrl.backends.tape.calls import Calls
from briskrl.backends.tape.guards import Guards
from briskrl.backends.tape.libraries import Libraries
from briskrl.backends.tape.numbers import Numbers
from briskrl.backends.tape.observer import Observer
from briskrl.backends.tape.obstacles import Obstacle, line_of, noting_obstacles
from briskrl.backends.tape.operations import Operations, Ref
from briskrl.backends.tape.plain_forms import attention_in_parts
from briskrl.backends.tape.reach import ABSENT, Entry, Reach
from briskrl.devices import CPU

Tensors = Mapping[str, Tensor]
IsMade = Callable[[Tensor], bool]  # whether the step has made a tensor


class Step(NamedTuple):
    """A function from tensors to tensors, to be recorded.

    Attributes:
        roots: the objects through which it reaches any state, other than globals.
        backward: from the results of `forward` to the step's own. It is given an `IsMade` only
            while it is recorded.
    """

    forward: Callable[[Tensors], Tensors]
    roots: object
    backward: Callable[[Tensors, IsMade | None], Tensors] | None = None

    def __call__(self, inputs: Tensors) -> Tensors:
        results = self.forward(inputs)
        return self.backward(results, None) if self.backward else results


@dataclass
class Recording:
    """One run of a step: its operations, and the Python state that they depend on.

    Attributes:
        checked: what a check runs. It includes the backward pass if that has any Python in it.
        kept: tensors that the step leaves in attributes, such as features for an auxiliary loss.
        codes: of the functions that ran and are no library's.
        obstacle: why the step cannot be a tape. The guards then tell when to try again.
    """

    operations: Operations
    numbers: Numbers
    calls: Calls
    checked: Callable[[Tensors], Tensors]
    guards: Guards = field(init=False)
    libraries: Libraries | None = field(init=False, default=None)  # if none of the code is users'
    inputs: dict[str, Ref] = field(default_factory=dict)
    outputs: dict[str, Ref] = field(default_factory=dict)
    kept: list[tuple[Entry, Ref]] = field(default_factory=list)
    codes: list[CodeType] = field(default_factory=list)
    has_users_code: bool = False
    obstacle: str | None = None

    def has_same_numbers(self) -> bool:
        """A quick part of what the guards do. If it is false, run them all."""
        return self.guards.settings_hold() and (not self.numbers.entries or self.numbers.follow())

    def needs_no_check(self) -> bool:
        """For a step whose guards hold."""
        if self.libraries is None:
            return False
        return self.calls.has_same_settings() and self.libraries.are_unchanged()

    def repeat(self, inputs: Tensors) -> str | None:
        """Run the step's code, and undo what it does to tensors. Return how it has changed."""
        kept = [(entry, entry.now()) for entry, _ in self.kept]
        if self.calls.computes:
            self.operations.back_up_again()
        try:
            with noting_obstacles():
                return self.calls.difference(self.checked, inputs)
        finally:
            if self.calls.computes:
                self.operations.undo()
            for entry, value in kept:
                entry.set(value)

    def difference(self, inputs: Tensors) -> str | None:
        """Check a step whose guards hold, and leave no trace. Return how it has changed."""
        found = self.repeat(inputs)
        if not self.guards.hold() and (entry := self.guards.first_change()):
            self.guards.undo_changes()
            return self.blame(entry, "STORE_", "changes Python state,")
        return found

    def blame(self, entry: Entry, opname: str, deed: str) -> str:
        """Name the line that does this to something of the entry's name; the user's own, if any."""
        for code in reversed(self.codes):
            for each in dis.get_instructions(code):
                if each.opname.startswith(opname) and each.argval == entry.key and each.positions:
                    return f"{line_of(code, each.positions.lineno)} {deed} {entry.key}"
        return f"it {deed} {entry.key!r}"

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


def _run_watched(step: Step, inputs: Tensors, recording: Recording, observer: Observer) -> Tensors:
    calls, operations = recording.calls, recording.operations
    with attention_in_parts(), calls, operations, observer.watching():
        results = checked = step.forward(inputs)
        if step.backward:
            count, users_calls, operations.is_in_call = len(calls), observer.users_calls, True
            computes = calls.computes
            results = step.backward(results, calls.has_made)
            if observer.users_calls == users_calls:
                calls.shorten(count, computes)
            else:  # a hook, or the `backward` of a Function
                recording.checked = step.__call__
                checked, calls.computes = results, True
    calls.finish(checked)
    return results


def _record_once(step: Step, inputs: Tensors, changing: Sequence[Entry]) -> Recording:
    """Undo all that the step does, but for the tensors that it keeps."""
    device = next((each.device for each in inputs.values()), CPU)
    reach, operations, numbers = Reach(), Operations(device), Numbers(changing, device)
    inputs = {name: tensor.clone() for name, tensor in inputs.items()}
    recording = Recording(operations, numbers, Calls(operations, numbers, inputs), step.forward)
    recording.inputs = {name: operations.refer(each, is_new=True) for name, each in inputs.items()}
    observer = Observer(reach)
    with numbers.traced(), _keeping_generators(), noting_obstacles() as met:
        try:
            reach.visit(step.roots)
            results = _run_watched(step, inputs, recording, observer)
            recording.outputs = {name: operations.refer(each) for name, each in results.items()}
            recording.obstacle = met[0] if met else _input_written(recording)
        except Obstacle as obstacle:
            recording.obstacle = str(obstacle)
        except Exception as error:  # if the fault is the step's own, PyTorch will meet it too
            recording.obstacle = f"it raised {error!r} while being recorded"
        finally:
            recording.codes, recording.has_users_code = observer.users_code(), reach.has_users_code
            changes = _undo(recording, reach)
    ignored = [each.place for each in (*changes, *numbers.entries)]
    recording.guards = Guards(reach, ignored, [each.value for each, _ in recording.kept])
    if not recording.has_users_code:
        recording.libraries = reach.libraries()
        if not step.backward:
            recording.guards.ignore_gradients()
    return recording


def _undo(recording: Recording, reach: Reach) -> list[Entry]:
    operations = recording.operations
    recording.calls.forget()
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
            recording.obstacle = recording.blame(entry, "STORE_", "changes Python state,")
    return changes


@contextmanager
def _keeping_generators() -> Iterator[None]:
    """Code that catches an obstacle goes on unobserved, and may draw from these."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _input_written(recording: Recording) -> str | None:
    inputs, operations = {each.storage for each in recording.inputs.values()}, recording.operations
    for call, line in zip(operations.calls, operations.lines, strict=True):
        if any(each.storage in inputs for each in call.written):
            return f"{line or 'it'} changes its input in place"
    return None


def _is_made_by(operations: Operations, value: object) -> bool:
    if type(value) is not Tensor or value.dtype != torch.float32 or value.layout != torch.strided:
        return False
    number = operations.number_of(value)
    return number is not None and number not in operations.outside


def record(step: Step, inputs: Tensors, changing: Sequence[Entry], checks: bool) -> Recording:
    """Run the step on these inputs, and undo its effects.

    Args:
        changing: numbers that have been seen to change.
        checks: whether to make sure that the step passes a check.
    """
    first = last = _record_once(step, inputs, changing)
    if first.kept and not first.obstacle:  # a second run shows whether it reads what the first kept
        last = _record_once(step, inputs, changing)
        if not first.matches(last) or len(first.kept) != len(last.kept):
            last.obstacle = f"it carries {first.kept[0][0].key!r} from one call to the next"
    for entry, _ in first.kept:
        if last.obstacle or entry.value is not ABSENT:  # a new name stays: the guards count names
            entry.set(entry.value)
    if last.obstacle:
        last.guards.recount()
    elif checks and (found := last.difference(inputs)):
        if not last.calls.computes:  # something has seen through a stand-in
            last.calls.computes = True
            found = last.difference(inputs)
        last.obstacle = found and f"it does not do the same at each call: {found}"
    return last
