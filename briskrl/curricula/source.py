"""A curriculum's generator, and the tasks that it has named."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Real

from briskrl.curricula.builtin import Curriculum, TrainInfos
from briskrl.curricula.tasks import Task, TaskTable, Weighted, key_of, weighted
from briskrl.envs.contract import Envs
from briskrl.errors import UserError, notify
from briskrl.settings.stored_form import holds_placeholder
from briskrl.state import State


class TaskSource:
    """Exists before the environments do, since the first task decides how they are built.

    Args:
        generator: what `initialize_curriculum` returned; None for no curriculum.
        state: the `curriculum_state` that it was given.
        listed: the tasks of a built-in curriculum, which are all checked at the start.
        saved_tasks: those of the checkpoint from which the run continues, by number.

    Attributes:
        mixture: the tasks that are being played, with their weights.
    """

    def __init__(
        self,
        generator: Curriculum | None,
        state: State,
        listed: Sequence[object],
        saved_tasks: Sequence[object] | None,
    ) -> None:
        if generator is not None and not inspect.isgenerator(generator):
            raise UserError(
                f"initialize_curriculum must be a generator, but returned {generator!r}."
            )
        self.generator, self.state, self.listed = generator, state, listed
        self.is_active, self._has_moved = generator is not None, False
        self.mixture: Weighted = weighted(next(generator, None) if generator else None)
        known = list(listed) or [task for task, _ in self.mixture]
        # Episodes and buffers name tasks by number, so a run that continues keeps their order.
        self._order = known
        if saved_tasks:
            by_key = {key_of(task): task for task in reversed(known)}
            self._order = [_revived(task, by_key, known[0]) for task in saved_tasks]
        self.first = self._order[0]

    @property
    def final(self) -> object:
        """The task of the default evaluation: the last listed, or the likeliest at present."""
        if self.listed:
            return self.listed[-1]
        return max(reversed(self.mixture), key=lambda pair: pair[1])[0]

    @property
    def level(self) -> float | None:
        for candidate in (self.state.get("level"), Task.read(self.final).setting):
            if isinstance(candidate, Real):
                return float(candidate)
        return None

    def unsaved(self) -> list[str]:
        if self.is_active and self._has_moved and not self.state:
            return ["the curriculum's position, since it keeps nothing in curriculum_state"]
        return []

    def task_table(self, define: Callable[[int, Task], None]) -> TaskTable:
        table = TaskTable(self.first, define)
        for task in self._order[1:]:
            table.append(task)
        table.remember(self.listed)
        return table

    def send(self, envs: Envs, infos: TrainInfos) -> object:
        """Return what the generator yields next. None stands for no change."""
        if self.generator is None:
            return None
        try:
            yielded = self.generator.send((envs, infos))
            self._has_moved |= yielded is not None
            return yielded
        except StopIteration:
            self.generator = None
            return None


def _revived(task: object, known: Mapping[str, object], first: object) -> object:
    """Return a checkpoint's task. One with a Python object in it must be named again."""
    if key_of(task) in known:
        return known[key_of(task)]
    if not holds_placeholder(task):
        return task
    notify(
        f"the saved task {task} held a Python object, and the curriculum has not named it again"
        " yet. Its episodes use the starting task, so the run does not continue exactly."
    )
    return first
