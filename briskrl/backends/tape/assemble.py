"""Give every buffer its place, and encode the operations as a `Program`."""

import itertools
from collections import defaultdict

import numpy as np

from briskrl.backends.tape.native import player
from briskrl.backends.tape.native.instruction import OPTIONS
from briskrl.backends.tape.program import Call, Changes, Place, Program, Region, Stretch
from briskrl.backends.tape.schedule import (
    Task,
    by_frequency,
    into_branches,
    into_tasks,
    without_dead,
)
from briskrl.backends.tape.writer import Buffer, Operation, Writer

_LINE = 64  # bytes in a cache line


class _Memory:
    """Region 0 is the arena. A slot in it serves again once its buffer is no longer read."""

    def __init__(self) -> None:
        self.arena_size = 0
        self.regions: list[Region] = []
        self.places: dict[Buffer, Place] = {}

    def place(self, buffer: Buffer) -> Place:
        if buffer not in self.places:
            if buffer.memory is None:
                self.places[buffer] = Place(0, self.arena_size)
                # The spare line keeps equal buffers from falling on the same sets of the cache.
                self.arena_size += _slot_size(buffer) + _LINE
            else:
                self.regions.append(Region(buffer.memory, buffer.changes, buffer.port))
                self.places[buffer] = Place(len(self.regions), 0)
        return self.places[buffer]

    def share_slots(self, operations: list[Operation]) -> None:
        """Place what these operations write. One that takes over a slot needs its last users."""
        users: dict[Buffer, list[Operation]] = defaultdict(list)
        for each in operations:
            for buffer in dict.fromkeys(view.buffer for view in each.operands):
                if buffer.memory is None and buffer.version and buffer not in self.places:
                    users[buffer].append(each)
        free: dict[tuple[int, int], list[Buffer]] = defaultdict(list)
        for each in operations:
            dying = [
                buffer
                for buffer in dict.fromkeys(view.buffer for view in each.operands)
                if buffer in users
                and users[buffer][-1] is each
                and all(user.branch == each.branch for user in users[buffer])
            ]
            for buffer in each.writes:
                if buffer in users and buffer not in self.places:
                    spare = free[each.branch, _slot_size(buffer)]
                    overwritten = [old for old in dying if _can_overwrite(each, old)][:1]
                    if overwritten:
                        dying.remove(*overwritten)
                    if spare := overwritten or spare:
                        each.needs.update(user for user in users[spare[-1]] if user is not each)
                        self.places[buffer] = self.places[spare.pop()]
                    self.place(buffer)
            for buffer in dying:
                free[each.branch, _slot_size(buffer)].append(buffer)


def _slot_size(buffer: Buffer) -> int:
    return -(-buffer.size * buffer.itemsize // _LINE) * _LINE


def _can_overwrite(operation: Operation, old: Buffer) -> bool:
    result = operation.operands[0]
    if not operation.is_elementwise or old is result.buffer or old.size != result.buffer.size:
        return False
    return all(view[1:] == result[1:] for view in operation.operands if view.buffer is old)


def _encode(tasks: list[Task], memory: _Memory, step: Place) -> Stretch:
    """Lay out a table, as native/player.py reads it. Region -1 is the table itself."""
    words = [0] * (player.HEADER + player.TASK * len(tasks))
    words[player.TASKS], words[player.STEP_ADDRESS] = len(tasks), step.offset
    regions, kernels = {player.STEP_ADDRESS: 0}, {}

    def point(position: int) -> None:
        words[position], regions[position] = 8 * len(words), -1

    for task in tasks:
        record = player.HEADER + player.TASK * task.number
        words[record + player.THREAD] = task.thread
        point(record + player.FIRST_NEED)
        for need in task.needs:
            regions[len(words)] = -1
            words.append(8 * (player.HEADER + player.TASK * need.number))
        point(record + player.END_OF_NEEDS)
        point(record + player.FIRST)
        for each in task.operations:
            first = len(words)
            kernels[first] = f"kernel_{each.kernel}"
            words += [0, 0, *each.sizes, *each.options, *[0] * (OPTIONS - len(each.options))]
            for buffer, offset, _, (a, b, c) in each.operands:
                place, width = memory.place(buffer), buffer.itemsize
                regions[len(words)] = place.region
                words += [place.offset + width * offset, width * a, width * b, width * c]
            words[first + 1] = 8 * (len(words) - first)
        point(record + player.END)
    threads = 1 + max(task.thread for task in tasks)
    return Stretch(np.array(words), np.array(list(regions.items())), kernels, threads)


def _runs(operations: list[Operation], threads: int) -> list[list[Operation]]:
    """Cut around each call to PyTorch, and before outside state is written.

    One thread needs no cut there, since it stops at the first instruction that fails.
    """

    def kind(operation: Operation) -> object:
        return operation if operation.bind else operation.is_final and threads > 1

    return [list(run) for _, run in itertools.groupby(operations, kind)]


def assemble(writer: Writer, threads: int = 1, hoists: bool = False) -> Program:
    """With `hoists`, what depends on the weights alone is computed only by `Player.refresh`."""
    memory, stages = _Memory(), []
    step = memory.place(writer.step.buffer)
    live = without_dead(writer.operations)
    for changes, operations in zip(Changes, by_frequency(live, hoists), strict=True):
        allowed = threads if changes == Changes.EACH_STEP else 1
        runs = [into_branches(run, allowed) for run in _runs(operations, allowed)]
        if changes == Changes.EACH_STEP:
            memory.share_slots([each for run in runs for each in run])
        stage: list[Stretch | Call] = []
        for run in runs:
            if bind := run[0].bind:
                buffers = [view.buffer for view in run[0].operands]
                stage.append(Call(bind, [(memory.place(b), b.size * b.itemsize) for b in buffers]))
            else:
                stage.append(_encode(into_tasks(run, allowed), memory, step))
        stages.append(stage)
    for each in live:
        for buffer in each.writes:
            buffer.branch = each.branch
    return Program(stages, memory.arena_size, memory.regions)
