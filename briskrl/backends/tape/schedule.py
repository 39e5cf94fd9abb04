"""Decide which operations are played, how often, in what order and by which threads.

None of it changes a bit of the result: a sum is never divided between threads.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from briskrl.backends.tape.native.codegen import LANES
from briskrl.backends.tape.program import Changes
from briskrl.backends.tape.writer import Buffer, Operation

# Estimated nanoseconds, from which it pays to give a thread a branch, or a part of an operation.
_LEAST_BRANCH = 8_000
_LEAST_PART = 15_000
_MOST_IMBALANCE = 0.7  # the share of the work that the largest branch may have


def without_dead(operations: list[Operation]) -> list[Operation]:
    """Drop those that no outside array depends on, such as the critic's while acting."""
    live: set[Buffer] = set()
    kept = []
    for each in reversed(operations):
        if each.is_kept or any(b in live or b.memory is not None for b in each.writes):
            live.update(view.buffer for view in each.operands)
            kept.append(each)
    return kept[::-1]


def by_frequency(operations: list[Operation], hoists: bool) -> list[list[Operation]]:
    """Return the operations for each of `Changes`. Unless it `hoists`, weights change each step."""
    read: set[Buffer] = set()
    for each in operations:
        for buffer in each.writes:
            may_fail = each.bind or each.kernel.startswith(("take", "put"))
            if buffer in read or buffer.memory is not None or may_fail:
                buffer.changes = Changes.EACH_STEP
        read.update(view.buffer for view in each.operands[len(each.writes) :])
    for each in operations:
        changes = max(view.buffer.changes for view in each.operands)
        for buffer in each.writes:
            buffer.changes = changes if hoists or changes == Changes.NEVER else Changes.EACH_STEP
    stages: list[list[Operation]] = [[] for _ in Changes]
    for each in operations:
        stages[each.writes[0].changes if each.writes else Changes.EACH_STEP].append(each)
    return stages


def _find_needs(operations: list[Operation]) -> None:
    writers: dict[Buffer, Operation] = {}
    readers: dict[Buffer, list[Operation]] = defaultdict(list)
    for each in operations:
        each.needs = {writers[view.buffer] for view in each.operands if view.buffer in writers}
        for buffer in each.writes:
            each.needs.update(readers.pop(buffer, ()))
            writers[buffer] = each
        for view in each.operands[len(each.writes) :]:
            readers[view.buffer].append(each)
        each.needs.discard(each)


def _independent_networks(operations: list[Operation]) -> list[list[Operation]]:
    """Return the connected sets of what lies between products, such as an actor and a critic."""
    after: set[Operation] = set()
    for each in operations:
        if each.kernel == "product" or not after.isdisjoint(each.needs):
            after.add(each)
    before: set[Operation] = set()
    for each in reversed(operations):
        if each.kernel == "product" or each in before:
            before.update([each, *each.needs])
    networks: dict[Operation, list[Operation]] = {}
    for each in operations:
        if each in before and each in after:
            joined = {id(networks[n]): networks[n] for n in each.needs if n in networks}
            largest, *others = sorted(joined.values(), key=len, reverse=True) or [[]]
            for member in [each, *(member for other in others for member in other)]:
                largest.append(member)
                networks[member] = largest
    return list({id(network): network for network in networks.values()}.values())


def _seed_branches(operations: list[Operation], threads: int) -> dict[Operation, int]:
    """Follow the branches that outside arrays have; or else deal out independent networks."""
    seeds = {
        each: view.buffer.branch
        for each in operations
        for view in each.operands
        if view.buffer.memory is not None and view.buffer.branch is not None
    }
    if seeds:
        return seeds
    loads = [0.0] * threads
    networks = [
        (sum(op.nanoseconds for op in each), each) for each in _independent_networks(operations)
    ]
    for cost, network in sorted(networks, key=lambda pair: -pair[0]):
        branch = loads.index(min(loads)) if cost >= _LEAST_BRANCH else 0
        loads[branch] += cost
        seeds.update(dict.fromkeys(network, branch))
    return seeds if max(loads) <= _MOST_IMBALANCE * sum(loads) else {}


def into_branches(operations: list[Operation], threads: int) -> list[Operation]:
    """Set their needs and branches. What all need goes first, and what joins them last."""
    _find_needs(operations)
    seeds = _seed_branches(operations, threads) if threads > 1 else {}
    if not any(seeds.values()):
        return operations
    feeds: dict[Operation, set[int]] = defaultdict(set)
    for each in reversed(operations):
        for need in each.needs:
            feeds[need] |= {seeds[each]} if each in seeds else feeds[each]
    ranks: dict[Operation, int] = {}  # 0 before the branches, 1 within one, and 2 after them
    for each in operations:
        sources = {need.branch for need in each.needs if ranks[need]}
        if each in seeds:
            each.branch, rank = seeds[each], 1
        elif feeds[each]:
            each.branch, rank = min(feeds[each]), 1 if len(feeds[each]) == 1 else 0
        else:
            each.branch, rank = min(sources, default=0), 2 if len(sources) > 1 else 1
        ranks[each] = max([rank, *(ranks[need] for need in each.needs)])
    return sorted(operations, key=ranks.__getitem__)


def _parts(operation: Operation, threads: int) -> list[Operation]:
    """Divide a large operation along an axis of its result."""
    count = min(threads, int(operation.nanoseconds / _LEAST_PART))
    if count < 2:
        return [operation]
    for axis, grain in enumerate((1, 8 if operation.kernel == "product" else LANES, 4 * LANES)):
        size = operation.sizes[axis]
        if operation.operands[0].strides[axis] and size >= count * grain and (axis or size >= 4):
            length = -(-size // (count * grain)) * grain
            spans = [(start, min(length, size - start)) for start in range(0, size, length)]
            split = [[view.narrow(axis, *span) for view in operation.operands] for span in spans]
            return [replace(operation, operands=views, sizes=views[0].shape) for views in split]
    return [operation]


@dataclass(eq=False)
class Task:
    thread: int
    needs: list["Task"]
    operations: list[Operation] = field(default_factory=list)
    number: int = 0


def into_tasks(operations: list[Operation], threads: int) -> list[Task]:
    """Give each branch its share of the threads, and cut their work where they must meet."""
    branches = 1 + max(each.branch for each in operations)
    share = threads // branches
    parts = {each: _parts(each, share) for each in operations}
    if branches == 1 and all(len(each) == 1 for each in parts.values()):
        return [Task(0, [], operations)]

    def threads_of(operation: Operation) -> range:
        return range(operation.branch * share, operation.branch * share + len(parts[operation]))

    awaited = {
        need
        for each in operations
        for need in each.needs
        if need in parts and len({*threads_of(need), *threads_of(each)}) > 1
    }
    tasks: list[Task] = []
    homes: dict[Operation, list[Task]] = defaultdict(list)
    latest: dict[int, Task] = {}
    closed: set[Task] = set()
    known: dict[tuple[int, int], int] = {}  # the last task of one thread that another has awaited
    for each in operations:
        for thread, part in zip(threads_of(each), parts[each], strict=True):
            needs = []
            others = {task for need in each.needs for task in homes[need] if task.thread != thread}
            for task in sorted(others, key=lambda task: -task.number):
                if task.number > known.get((thread, task.thread), -1):
                    known[thread, task.thread] = task.number
                    needs.append(task)
            if needs or thread not in latest or latest[thread] in closed:
                previous = [latest[thread]] if thread in latest else []
                latest[thread] = Task(thread, previous + needs, number=len(tasks))
                tasks.append(latest[thread])
            latest[thread].operations.append(part)
            homes[each].append(latest[thread])
            if each in awaited:
                closed.add(latest[thread])
    return tasks
