"""The tapes of a simulator's step: one for each way through its `if`s."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from briskrl.backends.checks import History
from briskrl.backends.tape.calls import unobserved
from briskrl.backends.tape.obstacles import Obstacle
from briskrl.backends.tape.reach import is_same
from briskrl.backends.tape.recording import IsMade, Recording, Step, Tensors, record
from briskrl.backends.tape.simulator.branches import Outcomes, Way
from briskrl.backends.tape.simulator.contents import Contents, Path, copied, name_of, put
from briskrl.backends.tape.simulator.draws import Draw, Drawn, Queue
from briskrl.backends.tape.taped import Taped

INFOS, _DECLINES = "infos", "whether it declines"
_MOST_WAYS = 8
_KEPT_AS_FLOATS = (torch.float32, torch.bool, torch.uint8, torch.int32, torch.int64)


class Stepping(Protocol):
    """A step of the simulator `source`, and how a rollout of `steps` stores it."""

    source: object
    steps: int

    def inputs(self) -> dict[str, np.ndarray]:
        """Return what `of` reads, with a row for each step."""

    def stored(self, name: str) -> Tensor:
        """Return a tensor that `of` fills, with a row for each step."""

    def of(
        self, source: object, inputs: Tensors, target: Callable[[str], Tensor]
    ) -> tuple[Any, list[Tensor], list[Tensor]]:
        """Step a copy of `source`, into the tensors that `target` gives for the stored names.

        Return any facts that need no tensor's value, the info's tensors, and flags for faults.
        """


class _Run(NamedTuple):
    """What one step of a copy did."""

    before: Contents
    after: Contents
    draws: list[Draw]
    facts: Any


class _Stepper:
    """Steps a copy of `model` down one way.

    Attributes:
        run: what the last recording did.
    """

    def __init__(self, step: Stepping, model: object, outcomes: Outcomes) -> None:
        self._step, self._model, self.way = step, model, Way(outcomes)
        self._outcomes = outcomes
        self.run: _Run | None = None

    def step_copy(self, inputs: Tensors, state: dict[Path, Tensor], row: Tensor | None) -> Tensors:
        with unobserved():
            self.twin = copied(self._model, state)
            self._before = Contents(self.twin)
        self.way, drawn, results = Way(self._outcomes), Drawn(row), dict[str, Tensor]()

        def target(name: str) -> Tensor:
            with unobserved():
                stored = self._step.stored(name)
                shape, dtype = stored.shape[1:], stored.dtype
            return results.setdefault(name, torch.zeros(shape, dtype=dtype))

        with self.way, drawn:
            facts, infos, faults = self._step.of(self.twin, inputs, target)
        with unobserved():
            self.after = Contents(self.twin)
            _refuse_changes_in_python(self._before, self.after)
        self._latest = _Run(self._before, self.after, drawn.draws, facts)
        results[INFOS] = torch.cat([torch.zeros(0), *(each.float() for each in infos)])
        if declines := [*self.way.deviations, *faults]:
            results[_DECLINES] = torch.stack(declines).any()
        return results

    def as_step(self, forward: Callable[[Tensors], Tensors]) -> Step:
        def note(results: Tensors, is_made: IsMade | None) -> Tensors:
            if is_made:  # in a check, the tensors are stand-ins
                self.run = self._latest
            return results

        return Step(forward, self._model, note)


def _refuse_changes_in_python(before: Contents, after: Contents) -> None:
    for path in (*after.nodes, *before.nodes):
        if path in before.places and path in after.places:
            continue
        is_leaf = path in before.leaves or path in after.leaves
        if (path in before.nodes) != (path in after.nodes) or (
            is_leaf and not is_same(after.nodes[path], before.nodes[path])
        ):
            raise Obstacle(f"changes Python state, {name_of(path)}", "its step")


class _Trial(NamedTuple):
    """What a first recording has shown of a way."""

    outcomes: Outcomes
    draws: list[Draw]
    replaced: set[Path]
    changed: set[int]  # storages


class WayTape(Taped):
    """It changes the state only if it plays a step to its end."""

    def __init__(self, tapes: "Tapes", trial: _Trial, history: History) -> None:
        self._tapes, self._trial = tapes, trial
        self._stepper = _Stepper(tapes.step, tapes.model, trial.outcomes)
        step, inputs = self._stepper.as_step(self._forward), tapes.step.inputs()
        super().__init__(step, inputs, history, limits={_DECLINES: 0}, hoists=True)

    @property
    def facts(self) -> Any:
        assert self._stepper.run is not None
        return self._stepper.run.facts

    def _forward(self, inputs: Tensors) -> Tensors:
        tapes, stepper, queue = self._tapes, self._stepper, self._tapes.queue
        storages = {n: part.to(dtype, copy=True) for n, (part, dtype) in tapes.parts.items()}
        row = None
        if queue and self._trial.draws:
            row = queue.rows.index_select(0, queue.used.long())[0]
            queue.used.add_(1)
        results = stepper.step_copy(inputs, tapes.contents.tensors_in(storages), row)
        ends = [stepper.after.leaves[tapes.first_paths[n]] for n in tapes.parts]
        for (part, _), tensor in zip(tapes.parts.values(), ends, strict=True):
            part.copy_(tensor.as_strided(part.shape, (1,), 0))
        return results

    def _verify(self, row: int) -> int:
        """Most steps may go another way, and PyTorch need not be asked about those."""
        self.recording.operations.back_up_again()
        has_declined = self._play(row)
        self.recording.operations.undo()
        return has_declined or super()._verify(row)

    def record_again(self, cause: str) -> None:
        """Only numbers are followed. Any other change may give the step new ways, or new state."""
        if self.recording.guards.changed_numbers() or self.recording.numbers.first_change():
            super().record_again(cause)
        else:
            self._give_up(cause)

    def _build(self, recording: Recording) -> None:
        tapes, run = self._tapes, self._stepper.run
        assert run is not None
        changed = _changed_storages(run, recording)
        if run.draws != self._trial.draws or not changed <= tapes.parts.keys():
            raise Obstacle("now does something else than at first", "its step")
        tapes.refuse_other_ways_to_state(recording)
        names = recording.outputs.keys() - {INFOS, _DECLINES}
        self._targets = {name: tapes.step.stored(name).numpy() for name in names}
        super()._build(recording)


def _replaced(run: _Run) -> set[Path]:
    return {path for path, node in run.before.nodes.items() if run.after.nodes[path] is not node}


def _changed_storages(run: _Run, recording: Recording) -> set[int]:
    """Return the numbers of those that a step replaces, or writes to from outside the tape."""
    if path := run.before.first_difference(run.after):
        raise Obstacle(f"gives {name_of(path)} another shape, type or place in memory", "its step")
    operations, before = recording.operations, run.before
    written = {
        n
        for n, each in enumerate(before.storages)
        if operations.number_of(each) in operations.backups
    }
    return written | {before.places[path].storage for path in _replaced(run) & before.places.keys()}


class Tapes:
    """For a simulator whose tensors lie as they do in `contents`.

    Attributes:
        model: a copy of the simulator, which shares its constants. Its state means nothing.
        parts: by its number, each storage that a step changes: as floats, and its own type.
        obstacles: why the ways that have no tape have none.
    """

    def __init__(self, step: Stepping, contents: Contents, history: History) -> None:
        self.step, self.contents, self._now = step, contents, contents
        self.obstacles: list[str] = []
        self.model = copied(step.source, {})
        trials = self._try_ways()
        draws = next((each.draws for each in trials if each.draws), [])
        if any(each.draws not in ([], draws) for each in trials):
            self.obstacles.append("it draws other random numbers than in its other steps")
            trials = [each for each in trials if each.draws in ([], draws)]
        self.queue = Queue(draws, step.steps) if draws else None
        self._replaced = set().union(*(each.replaced for each in trials))
        self._lay_out(sorted(set().union(*(each.changed for each in trials))))
        self.ways: list[WayTape] = []
        self.take(contents)
        for trial in trials:
            way = WayTape(self, trial, history)
            if way.obstacle:
                self.obstacles.append(way.obstacle)
            else:
                self.ways.append(way)

    def _try_ways(self) -> list[_Trial]:
        """Record each on a whole copy, to learn which tensors are state."""
        clones = {number: each.clone() for number, each in enumerate(self.contents.storages)}
        model = copied(self.step.source, self.contents.tensors_in(clones))
        inputs = {name: torch.from_numpy(each[0]) for name, each in self.step.inputs().items()}
        trials, waiting = [], [Outcomes()]
        for outcomes in itertools.islice(waiting, _MOST_WAYS):
            stepper = _Stepper(self.step, model, outcomes)
            forward = lambda given, own=stepper: own.step_copy(given, {}, None)  # noqa: E731
            recording = record(stepper.as_step(forward), inputs, [], checks=False)
            waiting += stepper.way.others()
            try:
                if recording.obstacle or not (run := stepper.run):
                    raise Obstacle.again(str(recording.obstacle))
                changed = _changed_storages(run, recording)
                own = set(map(recording.operations.number_of, run.before.storages))
                if recording.kept or recording.operations.backups.keys() - own:
                    raise Obstacle("changes a tensor that is not its own", "its step")
                trials.append(_Trial(outcomes, run.draws, _replaced(run), changed))
            except Obstacle as obstacle:
                self.obstacles.append(str(obstacle))
        if len(waiting) > _MOST_WAYS:
            self.obstacles.append(f"its step has over {_MOST_WAYS} ways through its ifs")
        return trials

    def _lay_out(self, numbers: list[int]) -> None:
        places, self.parts = self.contents.places, dict[int, tuple[Tensor, torch.dtype]]()
        self.first_paths = {places[path].storage: path for path in reversed(places)}
        for number in numbers:
            storage = self.contents.storages[number]
            if storage.dtype not in _KEPT_AS_FLOATS:
                raise Obstacle(
                    f"keeps {name_of(self.first_paths[number])} as {storage.dtype}", "it"
                )
            self.parts[number] = torch.zeros(storage.shape), storage.dtype
        self._constants = [
            path
            for path in self.contents.leaves
            if path not in places or places[path].storage not in self.parts
        ]
        self._renewed = self._replaced - self.contents.leaves.keys()
        self._moving = {places[path].storage for path in self._replaced & places.keys()}

    def refuse_other_ways_to_state(self, recording: Recording) -> None:
        """During a rollout the simulator's own tensors are out of date."""
        if self.is_read_by(recording):
            raise Obstacle("reaches its tensors through a closure or a global", "its step")
        for path, leaf in self._now.leaves.items():
            if isinstance(leaf, np.ndarray) and any(
                np.may_share_memory(leaf, self._now.storages[n].numpy()) for n in self.parts
            ):
                raise Obstacle(f"shares a tensor's memory with an array, {name_of(path)}", "it")

    def is_read_by(self, recording: Recording) -> bool:
        storages = self._now.storages
        return any(recording.operations.number_of(storages[n]) is not None for n in self.parts)

    def take(self, now: Contents) -> None:
        """Take the simulator's state, and any constants that have been replaced."""
        known, self._now = self._now.leaves, now
        put(
            self.model, {x: now.leaves[x] for x in self._constants if now.leaves[x] is not known[x]}
        )
        for number, (part, _) in self.parts.items():
            part.copy_(now.storages[number])

    def give_back(self) -> None:
        """Give the simulator its state: in place, unless its own step would make a new tensor."""
        now, new = self._now, {}
        for number, (part, dtype) in self.parts.items():
            if number in self._moving:
                new[number] = part.to(dtype, copy=True)
            else:
                now.storages[number].copy_(part)
                torch.autograd.graph.increment_version(now.leaves[self.first_paths[number]])
        put(self.step.source, now.tensors_in(new), self._renewed)
