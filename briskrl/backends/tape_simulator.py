"""Play as much of a rollout as can be played on the tape."""

from collections.abc import Callable
from typing import Any

import numpy as np

from briskrl.backends.checks import History
from briskrl.backends.stock_tape import TapedActor
from briskrl.backends.tape.obstacles import Obstacle
from briskrl.backends.tape.program import alternating
from briskrl.backends.tape.simulator.contents import Contents, name_of
from briskrl.backends.tape.simulator.tapes import INFOS, Stepping, Tapes, WayTape
from briskrl.backends.tape.taped import Taped
from briskrl.errors import notify_once

# Takes the first of some steps and their end, their facts, and an array with each step's infos.
Note = Callable[[int, int, Any, np.ndarray], None]
_MOST_LAYOUTS = 4  # that are kept
_STEPS_PER_CREDIT = 20  # recording a simulator costs that many times what a `History` expects


class SimulatorPlayer:
    """Whether a step is on the tape depends only on the simulator, so a resume decides the same."""

    def __init__(self, step: Stepping, actor: TapedActor, history: History) -> None:
        self._step, self._actor, self._history = step, actor, history
        actor.checks.longest_period = history.checks.period
        self._known: list[Tapes] = []
        self.has_begun, self._steps = False, 0

    def play(self, first: int, note: Note, is_enough: Callable[[int], bool] | None) -> int:
        """Act and step from this step on. Return the first that it has not played."""
        history = self._history
        try:
            tapes = None if history.distrust else self._prepare()
        except Obstacle as obstacle:
            history.distrust, tapes = str(obstacle), None
            notify_once(f"the environment runs in PyTorch, since {obstacle}.")
        if tapes is None or history.distrust:
            return first
        if tapes.queue:
            tapes.queue.fill()
        step = self._play(tapes, first, note, is_enough)
        if step > first:  # else its integers may have been too large for floats
            tapes.give_back()
        if tapes.queue:
            tapes.queue.settle()
        credits, self._steps = divmod(self._steps + step - first, _STEPS_PER_CREDIT)
        self._history.count(credits)
        return step

    def _prepare(self) -> Tapes | None:
        acting, own, shared = self._actor.tape, self._history.checks, self._actor.checks
        operations = acting.recording.operations
        if acting.obstacle:
            raise Obstacle("does", "acting")
        if operations.generator_state or operations.backups:
            raise Obstacle("draws random numbers, or changes a tensor", "the policy")
        own.frames, own.last_frame, own.rounds = shared.frames, shared.last_frame, shared.rounds
        if shared.is_on:  # else none of the user's code has run, but the simulator's in PyTorch
            own.expect_changes()
        tapes = self._tapes_for(Contents(self._step.source))
        if tapes.is_read_by(acting.recording):
            raise Obstacle("reads its tensors", "the policy")
        return tapes if tapes.ways else None

    def _tapes_for(self, now: Contents) -> Tapes:
        cause = None
        for tapes in self._known:
            if tapes.contents.layout == now.layout:
                tapes.take(now)
                for way in tapes.ways:
                    way.prepare()
                obstacles = [way.obstacle for way in tapes.ways if way.obstacle]
                if not obstacles or self._history.distrust:
                    return tapes
                self._known.remove(tapes)
                cause = obstacles[0]
                break
        if self.has_begun:
            path = now.first_difference(self._known[0].contents) if self._known else None
            self._history.charge(cause or f"{name_of(path or ())} keeps changing its size or type")
        try:
            tapes = Tapes(self._step, now, self._history)
        except Exception as error:  # such as a container of the user's that cannot be copied
            raise Obstacle(f"raised {error!r}", "recording it") from None
        if not tapes.ways and not any(way.ways for way in self._known):
            raise Obstacle.again(tapes.obstacles[0])
        self._known = [tapes, *self._known][:_MOST_LAYOUTS]
        for way in tapes.ways:
            way.prepare()
        if not self.has_begun:
            self.has_begun = True
            notify_once(_describe(tapes))
        return tapes

    def _play(
        self, tapes: Tapes, first: int, note: Note, is_enough: Callable[[int], bool] | None
    ) -> int:
        actor, end, way = self._actor, self._step.steps, tapes.ways[0]
        step = start = first
        while step < end and not (is_enough and is_enough(step)):
            if actor.only_plays and not is_enough:  # then one call plays until a tape declines
                step = _alternate(actor.tape, way, step, end)
            if step == end or actor.act(step) is None:
                break
            other = _playing(tapes, way, step) if way.play(step) else way
            if other is None:
                break
            if other is not way:
                note(start, step, way.facts, way.results[INFOS])
                way, start = other, step
            step += 1
        note(start, step, way.facts, way.results[INFOS])
        return step


def _alternate(acting: Taped, way: WayTape, step: int, end: int) -> int:
    first, second = acting.table, way.table
    return step if first is None or second is None else alternating(first, second, step, end)


def _playing(tapes: Tapes, declined: WayTape, step: int) -> WayTape | None:
    """Return the way that has played a step which another has declined, if any has."""
    ways = [each for each in tapes.ways if each is not declined]
    if tapes.queue and tapes.queue.is_empty:
        tapes.queue.fill()
        ways = tapes.ways
    return next((each for each in ways if not each.play(step)), None)


def _describe(tapes: Tapes) -> str:
    line = f"the environment is on the tape: {', or '.join(x.describe() for x in tapes.ways)}."
    if obstacles := [each for each in tapes.obstacles if "raised AssertionError" not in each]:
        line += f" Some steps run in PyTorch, since in them {obstacles[0]}."
    return line
