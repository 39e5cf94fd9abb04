"""When recorded steps are held to PyTorch, and what a run has learnt about them.

Guards watch the Python state that a step is known to read. A check runs the step's own code again,
and so finds whatever they miss. Both follow frames and steps, and never a clock.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType
from typing import TYPE_CHECKING

from briskrl.errors import UserError, notify
from briskrl.state import State

if TYPE_CHECKING:
    from briskrl.backends.tape.reach import Entry

PERIOD = 1000  # frames
# Recording a step costs about as much as this many plays of it save.
_RECORDING = 40
_ALLOWANCE = 4 * _RECORDING
# The endings of methods that are recorded, and of those that are not called between gradient steps.
_RECORDED = ("loss", "batch", "gather_next")
_OUTSIDE_UPDATES = ("__", "start", "build_steps", "target_names", "state_dict", "metrics")
_NOT_BETWEEN_STEPS = (*_RECORDED, *_OUTSIDE_UPDATES, "hyperparameter", "hyperparameters")


class StaleSteps(UserError):
    """A change was found only after steps that did not follow it.

    Attributes:
        frames: when the last check passed.
    """

    def __init__(self, name: str, cause: str, frames: int) -> None:
        super().__init__(
            f"The fused backend could not follow a change in {name}: {cause}. Steps since frame"
            f" {frames:,} may have missed it. Continue with backend=torch."
        )
        self.frames = frames


class Checks:
    """What all of a run's engines share.

    Args:
        is_on: whether the run has any code of the user's. Without, only guards run.
        code: its digests. What a checkpoint has learnt holds only for the same code.
        period: the most frames between two checks, where rollouts are shorter.

    Attributes:
        version: it grows whenever Python state may have changed.
        is_interleaved: whether the user's code runs between gradient steps.
        has_own_envs: whether it runs between acting steps, in an environment or an opponent.
        has_recorded_users_code: if not, an environment is not expected to reach any step.
        after_collecting: what looks for the environments' changes once a rollout is complete.
    """

    def __init__(self, is_on: bool = False, code: object = None, period: int = PERIOD) -> None:
        self.is_on, self._code, self.period = is_on, code, period
        self.longest_period = period  # of these and of a simulator's own
        self.frames, self.last_frame, self.rounds, self.version = 0, math.inf, 0, 0
        self.is_interleaved = self.has_own_envs = self.has_recorded_users_code = False
        self.after_collecting: list[Callable[[], None]] = []
        self._histories: dict[str, History] = {}
        self._names: Counter[str] = Counter()
        self._saved: State = {}

    def expect_changes(self) -> None:
        self.version += 1

    def begin_round(self, frames: int, last_frame: int | None, parts: Iterable[object]) -> None:
        """Take the learners, and their parts whose methods are called between gradient steps."""
        self.frames, self.last_frame = frames, last_frame or math.inf
        self.rounds, self.version = self.rounds + 1, self.version + 1
        if self.is_on or self.rounds == 1:  # a built-in class may have been patched
            self.is_interleaved = any(map(_has_own_methods, parts))
            self.is_on |= self.is_interleaved

    def end_rollout(self) -> None:
        if self.is_on and self.has_own_envs:
            for call in self.after_collecting or [self.expect_changes]:
                call()

    def now(self) -> int:
        """Return the version, for a step that is about to be played."""
        if self.is_interleaved:
            self.version += 1
        return self.version

    def envs_may_interfere(self, history: "History") -> bool:
        """Whether to look for changes that environments make to a function."""
        may_be_read = self.has_recorded_users_code or history.is_new
        return self.is_on and self.has_own_envs and may_be_read

    def history(self, name: str) -> "History":
        key, self._names[name] = f"{name} {self._names[name]}", self._names[name] + 1
        history = self._histories[key] = History(name, self)
        if key in self._saved:
            history.load_state_dict(self._saved[key])
        return history

    def state_dict(self) -> State:
        now = {key: each.state_dict() for key, each in self._histories.items()}
        return {"code": self._code, "histories": self._saved | now}

    def load_state_dict(self, state: State) -> None:
        self._saved = state["histories"] if state["code"] == self._code else {}
        for key in self._saved.keys() & self._histories.keys():
            self._histories[key].load_state_dict(self._saved[key])


@dataclass
class History:
    """What the recordings of one function, for its various shapes, have learnt about it.

    Attributes:
        changing: Python numbers that have been seen to change.
        distrust: why it runs in PyTorch from now on.
        is_elusive: whether it has changed in a way that only a check finds.
        is_restless: whether it has changed where none of the user's code was known to run.
        credit: what its plays have saved, less what recording it again has cost.
    """

    name: str
    checks: Checks = field(default_factory=Checks)
    changing: dict[tuple[int, object], "Entry"] = field(default_factory=dict)
    distrust: str | None = None
    is_elusive: bool = False
    is_restless: bool = False
    credit: int = _ALLOWANCE
    plays: int = 0
    _first_frame: float = math.inf
    _last_charge: tuple[int, str] | None = None  # its round and its cause
    _owed: str | None = None
    _told: set[str] = field(default_factory=set)

    def begin(self) -> None:
        """Note that the function is in use."""
        self._first_frame = min(self._first_frame, self.checks.frames)
        if cause := self._owed:  # a resume hides the change that was made across it
            self._owed = None
            self.charge(cause)

    @property
    def is_new(self) -> bool:
        """Most programs that change a step do so from the start, so it gets the most care then."""
        return self.checks.frames < self._first_frame + PERIOD

    def count(self, plays: int) -> None:
        self.plays += plays
        self.credit += plays

    def charge(self, cause: str) -> None:
        """Pay for recording it again. If that costs more than it wins, give it up."""
        self.credit = min(self.credit, _ALLOWANCE) - _RECORDING
        self._last_charge = self.checks.rounds, cause
        if self.credit < 0 and not self.distrust:
            self.give_up(f"{cause}, and recording it again each time would be slower")

    def give_up(self, reason: str) -> None:
        self.distrust = reason
        self.tell(reason)

    def tell(self, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            notify(f"{self.name} now runs in PyTorch, since {reason}.")

    def state_dict(self) -> State:
        charged_in, cause = self._last_charge or (None, None)
        return {
            "distrust": self.distrust,
            "is_elusive": self.is_elusive,
            "is_restless": self.is_restless,
            "credit": min(self.credit, _ALLOWANCE),
            "owed": cause if charged_in == self.checks.rounds else self._owed,
        }

    def load_state_dict(self, state: State) -> None:
        self.distrust, self.credit, self._owed = state["distrust"], state["credit"], state["owed"]
        self.is_elusive, self.is_restless = state["is_elusive"], state["is_restless"]


def _has_own_methods(part: object) -> bool:
    """Whether a method of this built-in part, which may run between steps, is the user's."""
    return any(
        not getattr(getattr(part, name), "__globals__", {})
        .get("__name__", "")
        .startswith("briskrl.")
        for name in _built_in_methods(type(part))  # type: ignore[arg-type]
    )


@cache
def _built_in_methods(kind: type) -> set[str]:
    return {
        name
        for base in kind.__mro__
        if base.__module__.startswith("briskrl.")
        for name, member in vars(base).items()
        if isinstance(member, FunctionType) and not name.endswith(_NOT_BETWEEN_STEPS)
    }
