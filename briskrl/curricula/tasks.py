"""A task is a variant of the environment. This module reads the forms in which one is given."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from briskrl.errors import UserError, did_you_mean
from briskrl.settings.stored_form import plain

KEYS = ("env", "env_kwargs", "options", "setting")
Weighted = list[tuple[object, float]]  # tasks as the user gave them, with their weights


@dataclass(frozen=True)
class Task:
    """What differs from the configured environment."""

    env: str | Callable[..., object] | None = None
    env_kwargs: Mapping[str, object] = field(default_factory=dict)
    options: object = None  # for reset()
    setting: object = None  # for the environment's set_curriculum()

    @classmethod
    def read(cls, given: object) -> "Task":
        """Read a mapping of `KEYS` as a task's fields, and any other value as its `setting`."""
        if isinstance(given, Mapping) and set(given) <= set(KEYS):
            return cls(**{key: value for key, value in given.items() if value is not None})
        return cls(setting=given)


def key_of(value: object) -> str:
    """Return text that is equal for equal values."""
    return json.dumps(plain(value), sort_keys=True)


def check_task(given: object, where: str) -> None:
    """Refuse a task in a config whose keys are not a task's."""
    if not isinstance(given, Mapping):
        return
    for key in given:
        if key not in KEYS:
            hint = did_you_mean(str(key), KEYS) or f" Put the rest under one of {', '.join(KEYS)}."
            raise UserError(f"{where} has the key {key!r}, which a task does not.{hint}")


def weighted(yielded: Any) -> Weighted:
    """Read what a curriculum yields as pairs of a task and its weight."""
    is_pairs = isinstance(yielded, list) and all(
        isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], Real) for pair in yielded
    )
    pairs = [(task, float(weight)) for task, weight in yielded] if is_pairs else [(yielded, 1.0)]
    weights = [weight for _, weight in pairs]
    if not (0 < sum(weights) < math.inf and min(weights) >= 0):
        raise UserError(f"The curriculum's weights {weights} must be 0 or more, and not all 0.")
    return pairs


class TaskTable:
    """Numbers the tasks as they appear, so that an episode's spec can name one by an integer.

    Args:
        define: tells the environments of a new task and its number.
    """

    def __init__(self, first: object, define: Callable[[int, Task], None]) -> None:
        self.given = [first]  # as the user gave them
        self._numbers = {self._key(first): 0}
        self._define = define
        self._by_id: dict[int, int] = {}

    def remember(self, tasks: Sequence[object]) -> None:
        """Cache these tasks' numbers by `id`. The caller must keep them alive and unchanged."""
        self._by_id = {id(task): self.number(task) for task in tasks}

    @staticmethod
    def _key(given: object) -> str:
        return key_of(vars(Task.read(given)))

    def __contains__(self, given: object) -> bool:
        return self._key(given) in self._numbers

    def number(self, given: object) -> int:
        if id(given) in self._by_id:
            return self._by_id[id(given)]
        number = self._numbers.get(self._key(given))
        return self.append(given) if number is None else number

    def append(self, given: object) -> int:
        number = len(self.given)
        self._define(number, Task.read(given))
        self._numbers.setdefault(self._key(given), number)
        self.given.append(given)
        return number
