"""A curriculum's tasks in a checkpoint. A task may name code, and may hold a secret."""

from collections.abc import Sequence
from pathlib import Path

from briskrl.curricula.tasks import key_of
from briskrl.settings.layers import interpolate
from briskrl.settings.stored_form import plain, stored
from briskrl.settings.trust import Risk, remember, require_trust, risks_in
from briskrl.state import State, is_storable


class TaskRecord:
    """Keeps the tasks in the form in which they are saved. A table only ever gains tasks."""

    def __init__(self) -> None:
        self._tasks: list[object] = []
        self._interpolated: list[int] = []  # the numbers of those in the stored form of settings

    def state_dict(self, tasks: Sequence[object], state: State, vouches: bool) -> State:
        """`vouches` says that all of it is the user's own, and may be trusted on a resume."""
        for number, task in list(enumerate(tasks))[len(self._tasks) :]:
            is_exact = is_storable(task) and repr(stored(task)) == repr(plain(task))
            self._tasks.append(task if is_exact else stored(task))
            if not is_exact:
                self._interpolated.append(number)
            if vouches:
                remember(risks_in("task", self._tasks[-1]))
        if vouches:
            remember(code_in(state))
        return {"state": state, "tasks": self._tasks, "interpolated": self._interpolated}


def code_in(state: State) -> list[Risk]:
    """A generator may yield what it finds in its state, as a task."""
    risks = risks_in("curriculum_state", state)
    return [each for each in risks if isinstance(each.value, dict) or each.path[-1] == "env"]


def saved_tasks(
    saved: State, given: Sequence[object], path: Path, is_trusted: bool
) -> list[object]:
    """Return a checkpoint's tasks. One that the user has `given` again needs no trust."""
    by_key = {key_of(task): task for task in given}
    by_key |= {key_of(stored(task)): task for task in given}
    others = [task for task in saved["tasks"] if key_of(task) not in by_key]
    if not is_trusted:
        risks = [risk for task in others for risk in risks_in("task", task)]
        require_trust([*risks, *code_in(saved["state"])], path)

    def read(number: int, task: object) -> object:
        if key_of(task) in by_key:
            return by_key[key_of(task)]
        return interpolate({"task": task})["task"] if number in saved["interpolated"] else task

    return [read(*each) for each in enumerate(saved["tasks"])]
