"""Runs the curriculum and the failure buffer, and tells the dealer what they decide."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from briskrl.curricula.replay import LevelBuffer
from briskrl.curricula.tasks import Task, TaskTable, key_of, weighted
from briskrl.distributed import ProcessGroup
from briskrl.errors import UserError, notify
from briskrl.reporting.aggregators import Means
from briskrl.sampling.episodes import Episode
from briskrl.sampling.lockstep import LockstepSampler
from briskrl.settings.inherit import imports_code
from briskrl.settings.yaml_files import plain

_TASKS_LOGGED = 64  # a generator may yield a new task after every rollout


@dataclass
class TrainInfos:
    """What a curriculum is sent after a rollout."""

    episodes: list[Episode]


class CurriculumManager:
    """Exists before the environments do, since the first task decides how they are built.

    Args:
        generator: what `initialize_curriculum` returned; None for no curriculum.
        state: the `curriculum_state` that it was given.
        listed: the tasks of a built-in curriculum, which are all checked at the start.
        saved: this part's state in the checkpoint from which the run continues.
    """

    table: TaskTable
    buffer: LevelBuffer | None = None

    def __init__(
        self,
        generator: Any,
        state: dict[str, Any],
        listed: Sequence[Any],
        saved: dict[str, Any] | None,
    ) -> None:
        if generator is not None and not inspect.isgenerator(generator):
            raise UserError(
                f"initialize_curriculum must be a generator, but returned {generator!r}."
            )
        self._generator: Any = generator
        self._state, self._listed = state, listed
        self.is_active = generator is not None
        start = next(generator, None) if generator else None
        self._start = weighted(start)
        self._known = list(listed) or [task for task, _ in self._start]
        # Tickets and buffers name tasks by number, so a run that continues keeps their order.
        self._order = [self._trusted(task) for task in saved["tasks"]] if saved else self._known
        self.first = self._order[0]
        self._mixture: list[tuple[int, float]] = []

    def _trusted(self, task: Any) -> Any:
        """Return a checkpoint's task. One that would import code must be the curriculum's own."""
        if not imports_code("task", task):
            return task
        for each in self._known:
            if key_of(each) == key_of(task):
                return each
        notify(
            f"the saved task {task} would import code, and the curriculum has not named it again"
            " yet. Its episodes use the starting task, so the run does not continue exactly."
        )
        return self._known[0]

    @property
    def final(self) -> Any:
        """The task of the default evaluation: the last listed, or the likeliest at present."""
        if self._listed:
            return self._listed[-1]
        pairs = [(self.table.given[n], share) for n, share in self._mixture] or self._start
        return max(reversed(pairs), key=lambda pair: pair[1])[0]

    def attach(self, sampler: LockstepSampler, define: Callable[[int, Task], None]) -> None:
        self._sampler, self.table = sampler, TaskTable(self.first, define)
        for task in self._order[1:]:
            self.table.append(task)
        self._set(self._start)

    def _set(self, pairs: list[tuple[Any, float]]) -> None:
        self._mixture = [(self.table.number(task), share) for task, share in pairs]
        self._sampler.dealer.set_mixture(self._mixture)

    def label(self, episodes: list[Episode]) -> None:
        for episode in episodes if len(self.table.given) > 1 or self.is_active else ():
            episode.task = self.table.given[episode.task_number]

    def score(self) -> None:
        if self.buffer and self.buffer.needs_scores:
            self._sampler.score_episodes()

    def advance(
        self, episodes: list[Episode], means: Means, group: ProcessGroup
    ) -> dict[str, float]:
        """Take a rollout's episodes. Return the metrics that describe the present."""
        needs_success = self._listed or (self.buffer and not self.buffer.needs_scores)
        if needs_success and episodes and all(episode.success is None for episode in episodes):
            raise UserError(
                "A curriculum or failure buffer must know which episodes succeed, but the info has"
                " neither 'success' nor 'is_success'. Add one, or set success_return to the return"
                " from which an episode counts as solved."
            )
        for episode in episodes if needs_success else ():
            episode.success = bool(episode.success)
        metrics = self._advance_curriculum(episodes, means, group) if self.is_active else {}
        if self.buffer:
            self.buffer.update(episodes)
            metrics["failure_buffer/size"] = len(self.buffer.entries())
            metrics["failure_buffer/replay_probability"] = self.buffer.probability
        return metrics

    def _advance_curriculum(
        self, episodes: list[Episode], means: Means, group: ProcessGroup
    ) -> dict[str, float]:
        for each in episodes:
            if each.success is not None and not each.replayed and each.task_number < _TASKS_LOGGED:
                means.add(f"curriculum/success/{each.task_number}", each.success)
        try:
            yielded = self._generator and self._generator.send(
                (self._sampler.envs, TrainInfos(episodes))
            )
        except StopIteration:
            self._generator = yielded = None
        if (yielded := group.gather(yielded)[0]) is not None:  # rank 0 decides
            before = self._mixture
            self._set(weighted(yielded))
            if self._mixture != before:
                self._sampler.retask()
        candidates = self._state.get("level"), Task.read(self.final).setting
        level = next((each for each in candidates if isinstance(each, Real)), None)
        return {
            "curriculum/level": self.table.number(self.final) if level is None else float(level)
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": self._state,
            "tasks": [
                plain(task) if imports_code("task", plain(task)) else task
                for task in self.table.given
            ],
            "mixture": self._mixture,
            "is_over": self._generator is None,
            "buffer": self.buffer.state_dict() if self.buffer else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what the constructor has not: it had the tasks and the curriculum's own state."""
        self._mixture = state["mixture"]
        self._sampler.dealer.set_mixture(self._mixture)
        self._generator = None if state["is_over"] else self._generator
        if self.buffer and state["buffer"]:
            self.buffer.load_state_dict(state["buffer"])
