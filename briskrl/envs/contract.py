"""The one step contract, to which every source of environments is adapted.

A step that ends an episode also resets. `buffers.observations` then holds the next episode's first
observation, and `buffers.final` the true last one. No array is shared with an environment.
"""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from briskrl.episodes import Info, Score
from briskrl.errors import UserError
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import PREVIOUS_ACTION
from briskrl.spaces.parts import Fields
from briskrl.spaces.sets import TooManyElements
from briskrl.spaces.tree import Space
from briskrl.state import State

if TYPE_CHECKING:
    import torch

UNSEEDED = -1  # in `Buffers.seeds`: reset, and let the environment's generator run on
IDLE = -2  # in `Buffers.seeds`: play no further episode

Indices = int | Iterable[int] | None
Allocator = Callable[[tuple[int, ...], DTypeLike], np.ndarray]


class Ending(NamedTuple):
    """An episode has ended; by truncation, unless `terminated`."""

    env: int
    terminated: bool
    info: Info  # each key's last value in the episode
    void: bool = False  # it was no real episode: its steps must not be learnt from or reported
    score: Score | None = None  # if it is not simply the sum of the rewards
    game_goes_on: bool = False  # as after a lost life: it is learnt from, and not reported


class Identity(NamedTuple):
    """Which environment has really been built."""

    name: str = "an environment"
    wrappers: tuple[str, ...] = ()  # innermost first, without those that `gymnasium.make` adds
    keys_used: frozenset[str] = frozenset()  # of the config, by a `make_env` of the user's
    normalizers: tuple[str, ...] = ()  # the wrappers that keep running statistics
    is_stock: bool = False  # every layer is from a library whose episodes follow from their seeds
    offers_state: bool = False  # by `state_dict`
    is_game: bool = False  # of several agents: see `GameAsEnv`
    time_limit: int | None = None  # if a wrapper has one
    bootstraps_every_ending: bool = False  # by its library's convention
    is_judged_by_success: bool = False  # likewise


class OwnState(TypedDict):
    """What an environment keeps from one episode to the next. A list has an entry per layer."""

    now: list[State] | None
    at_reset: list[State] | None  # before its last reset
    set: dict[str, object]  # by `set_attr`
    by_task: NotRequired[dict[str, list[State]]]  # `now` of each task's environment, by its key


@dataclass(frozen=True)
class Buffers:
    """The arrays through which environments are stepped, one row each."""

    observations: Fields
    final: Fields
    rewards: np.ndarray
    extras: Fields  # by each key of `step_infos`, the number in the last step's info
    actions: np.ndarray
    seeds: np.ndarray  # the seed of each one's next episode, picked in advance
    tasks: np.ndarray  # and the number of its task

    @classmethod
    def allocate(cls, layout: Layout, count: int, zeros: Allocator = np.zeros) -> "Buffers":
        fields = layout.observations.fields.items()
        return cls(
            observations={name: zeros((count, *shape), dtype) for name, (shape, dtype) in fields},
            final={name: zeros((count, *shape), dtype) for name, (shape, dtype) in fields},
            rewards=zeros((count,), np.float64),
            extras={key: zeros((count,), np.float32) for key in layout.encoding.step_infos},
            actions=zeros((count, layout.actions.width), np.float32),
            seeds=zeros((count,), np.int64),
            tasks=zeros((count,), np.int64),
        )

    def rows(self, indices: range) -> "Buffers":
        rows = slice(indices.start, indices.stop)
        return Buffers(
            {name: array[rows] for name, array in self.observations.items()},
            {name: array[rows] for name, array in self.final.items()},
            self.rewards[rows],
            {key: array[rows] for key, array in self.extras.items()},
            self.actions[rows],
            self.seeds[rows],
            self.tasks[rows],
        )

    def set_next(self, row: int, seed: int | None, task: int) -> None:
        """Say how an environment is to start its next episode."""
        self.seeds[row] = UNSEEDED if seed is None else seed
        self.tasks[row] = task

    def note_actions(self, rows: int | list[int] | slice, actions: np.ndarray) -> None:
        """Before a step, store these rows' actions as `previous_action`, a field of the layout."""
        for fields in (self.observations, self.final):
            fields[PREVIOUS_ACTION][rows, :-1] = actions
            fields[PREVIOUS_ACTION][rows, -1] = 1

    def forget_actions(self, rows: int | list[int] | slice) -> None:
        """At a reset: there is no previous action."""
        if PREVIOUS_ACTION in self.observations:
            self.observations[PREVIOUS_ACTION][rows] = 0

    def write_final(
        self, write: Callable[[int, object], None], row: int, observation: object, terminated: bool
    ) -> None:
        """Store a final observation. If a terminal one is invalid, the one before replaces it."""
        try:
            write(row, observation)
        except UserError as error:
            if not terminated or isinstance(error, TooManyElements):
                raise
            self.keep_as_final(row)

    def write_final_mask(self, row: int, read: Callable[[], np.ndarray]) -> None:
        """Store the final action mask. If there is no valid one, every choice counts as legal."""
        try:
            self.final["mask"][row] = read()
        except Exception:
            self.final["mask"][row] = True

    def keep_as_final(self, row: int) -> None:
        """Make an environment's present observation its final one."""
        for name, field in self.observations.items():
            self.final[name][row] = field[row]

    def copy_final(self, row: int) -> Fields:
        """Return an environment's last final observation, to keep."""
        return {name: field[row].copy() for name, field in self.final.items()}


class EnvFailure(UserError):
    """An environment raised, exited, hung or returned something impossible."""

    def __init__(self, envs: Sequence[int], cause: str) -> None:
        super().__init__(list(envs), cause)
        self.envs, self.cause = list(envs), cause
        self.where = ""  # the seed and the frame, filled in by whoever knows them

    def __str__(self) -> str:
        if len(self.envs) == 1:
            return f"Environment {self.envs[0]}{self.where}: {self.cause}"
        return f"Environments {self.envs[0]} to {self.envs[-1]}{self.where}: {self.cause}"

    def in_one_line(self) -> str:
        """Leave out the frames of a traceback."""
        first, *rest = str(self).splitlines()
        errors = [line for line in rest if line[:1].strip() and not line.startswith("Traceback")]
        return f"{first.rstrip('.')} ({errors[-1]})." if errors else first

    @classmethod
    def caused_by(cls, error: BaseException, envs: Sequence[int], doing: str) -> "EnvFailure":
        """Describe an exception with the traceback of the user's own code."""
        if isinstance(error, TooManyElements):  # which is not the environment's failure
            raise error
        if isinstance(error, UserError):
            return cls(envs, error.cause if isinstance(error, EnvFailure) else str(error))
        report = traceback.TracebackException.from_exception(error)
        ours = str(Path(__file__).parent.parent)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
        verb = "called exit()" if isinstance(error, SystemExit) else "raised an exception"
        return cls(envs, f"it {verb} {doing}.\n{''.join(report.format()).rstrip()}")


class BuildFailure(EnvFailure):
    """An environment could not be built."""


class WorkerLost(EnvFailure):
    """A worker has died, or hung and been killed."""


class HostLost(WorkerLost):
    """A worker of a cluster has gone, or is silent."""


class HostRefused(HostLost):
    """A worker of a cluster has other code or versions."""


@contextmanager
def blaming(envs: int | range, doing: str, kind: type[EnvFailure] = EnvFailure) -> Iterator[None]:
    """Turn whatever the block raises into a failure of the environments with these indices."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise kind.caused_by(error, [envs] if isinstance(envs, int) else envs, doing) from error


class Envs(ABC):
    """Environments that step together.

    Attributes:
        seeds_each: whether one environment can be reset alone, with a seed of its own.
        seeding_is_costly: whether a seeded reset takes much longer than another.
        are_all_in_workers: whether workers of ours step every one of them.
        can_alternate: whether the two halves of them have workers of their own.
        description: how they run, for the start-up line.
        identity: which environment they are.
        device: that of a simulator whose tensors `DeviceSampler` can take as they are.
        origin: for such a one, a digest of what built it. Another's saved tensors would undo edits.
        is_alone: whether a process can safely hold only one, as with Isaac Lab.
    """

    num_envs: int
    layout: Layout
    buffers: Buffers
    seeds_each = False
    seeding_is_costly = False
    are_all_in_workers = False
    can_alternate = False
    description: str
    identity = Identity()
    device: "torch.device | None" = None
    origin = ""
    is_alone = False
    _has_begun = False  # changes before the first reset recur on a resume, so none is lost
    _unsaved: tuple[str, ...] = ()

    @property
    def observation_space(self) -> Space:
        return self.layout.observation_space

    @property
    def action_space(self) -> Space:
        return self.layout.action_space

    @property
    def moves_per_step(self) -> float:
        """How many samples a step gives. Agents that take turns give fewer than `num_envs`."""
        return self.num_envs

    @property
    def step_counters(self) -> "torch.Tensor | None":
        """A simulator's counts of each episode's steps, if it ends episodes by those."""
        return None

    @abstractmethod
    def reset(self, indices: Indices = None) -> None:
        """Start episodes from `buffers.seeds`."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> list[Ending]:
        """Take one row of actions each, fill the buffers, and return the endings in index order."""

    @abstractmethod
    def get_attr(self, name: str, indices: Indices = None) -> list[Any]:
        """Return each environment's attribute, from the outermost wrapper that has it."""

    @abstractmethod
    def set_attr(self, name: str, value: object, indices: Indices = None) -> None:
        """Set each environment's attribute, on the wrapper or environment that has it."""

    def env_method(
        self, name: str, *args: Any, indices: Indices = None, **kwargs: Any
    ) -> list[Any]:
        """Call each environment's method."""
        results = self._env_method(self.selected(indices), name, args, kwargs)
        if not self.identity.offers_state and _may_change(name, args, kwargs, results):
            self._note_change(f"whatever env_method({name!r}) has changed")
        return results

    @abstractmethod
    def _env_method(
        self, indices: list[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Any]: ...

    @abstractmethod
    def close(self) -> None: ...

    def replay(self, actions: Sequence[np.ndarray | None]) -> list[bool]:
        """Reset, and repeat each environment's actions. Tell which episodes are still going."""
        return [False] * self.num_envs

    def define_task(self, number: int, variant: Callable[..., object]) -> None:
        """Learn of a `Variant` that `buffers.tasks` may name. 0 is the one they were built with."""
        raise UserError(f"Tasks need single environments, and {self.description} resets by itself.")

    def own_states(self) -> list[OwnState | None]:
        """Return what each environment offers by `state_dict`, or None."""
        return [None] * self.num_envs

    def restore_own_states(self, states: list[OwnState | None]) -> None:  # noqa: B027 (optional)
        """Hand back the result of `own_states`, before a reset or a replay."""

    def score_so_far(self, index: int) -> Score | None:
        """Return the score of a game in progress, if it is not simply the sum of the rewards."""
        return None

    def rewind(self) -> None:  # noqa: B027 (optional)
        """Before an evaluation pass: start over, if a seed cannot bring back the same episodes."""

    def warnings_elsewhere(self) -> list[str]:
        """Return what other processes have warned of."""
        return []

    def unsaved(self) -> list[str]:
        """Describe the changes to the environments that `own_states` does not capture."""
        return list(self._unsaved)

    def _note_change(self, what: str) -> None:
        if self._has_begun and what not in self._unsaved:
            self._unsaved += (what,)

    def selected(self, indices: Indices) -> list[int]:
        everyone = range(self.num_envs)
        if indices is None:
            return list(everyone)
        chosen = indices if isinstance(indices, Iterable) else [indices]
        return [everyone[index] for index in chosen]


def _may_change(name: str, args: Sized, kwargs: Sized, results: list[object]) -> bool:
    """Guess whether an `env_method` call changed the environment, or only read from it."""
    if name in ("compute_reward", "compute_terminated"):  # a goal environment's
        return False
    return bool(len(args) or len(kwargs)) or all(result is None for result in results)
