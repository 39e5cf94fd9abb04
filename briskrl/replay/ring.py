"""Experience as one ring of (positions, envs) slots, with each observation stored once.

A slot holds an observation. If an action was taken from it, it is a *step*, and what that action
led to is in the same environment's next slot. So an episode of three steps lies like this:

    observation   first  second  third  last   | the next episode's first
    is_step       yes    yes     yes    no     | yes

Whatever reads forwards stops at a slot that is no step, and so never leaves its episode. Of a stack
of frames a slot holds the newest, and an episode's first stack has further slots before it.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from briskrl.errors import UserError
from briskrl.rollouts import Array, RolloutStorage, numpy_if_cpu
from briskrl.spaces.extras import Extras
from briskrl.spaces.layout import Layout

_FLAGS = ("is_step", "is_terminal", "starts")
EXTRA = "extras/"  # before an extra's name, as a column's
_INCOMPLETE = (
    "the replay buffer holds steps without it: a dataset's, or those from before it was given."
    " Give it from the start of a run, with dataset.replay=false"
)


@dataclass(frozen=True)
class RingShape:
    """The size of a ring, and what its slots hold.

    Attributes:
        length: the slots of each environment.
        frame_stack: images whose first axis has this size are stacks of the latest frames.
        span: how many slots after a drawn one must have been written.
        stride: if above 1, every so many slots begin a sequence, and those are what is drawn.
    """

    layout: Layout
    num_envs: int
    length: int
    state_size: int = 0
    frame_stack: int = 1
    span: int = 1
    stride: int | None = None

    @property
    def capacity(self) -> int:
        return self.length * self.num_envs

    @property
    def stacked(self) -> tuple[str, ...]:
        """The fields whose frames are stored once."""
        return tuple(
            part.field
            for part in self.layout.observations.images
            if (shape := part.space.shape) and len(shape) > 2 and shape[0] == self.frame_stack > 1
        )

    @property
    def history(self) -> int:
        """How many slots before a drawn one are read."""
        return self.frame_stack - 1 if self.stacked else 0

    @property
    def least_length(self) -> int:
        return 2 * (self.span + (self.stride or 0) + 2 * self.history + 2)

    @property
    def columns(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and the type of all that one slot holds."""
        floats, stacked = np.dtype("float32"), self.stacked
        return {
            **{
                name: (shape[1:] if name in stacked else shape, dtype)
                for name, (shape, dtype) in self.layout.observations.fields.items()
            },
            "actions": ((self.layout.actions.width,), floats),
            "rewards": ((), floats),
            "states": ((self.state_size,), floats),
            **dict.fromkeys(_FLAGS, ((), np.dtype("bool"))),
        }

    @property
    def nbytes(self) -> int:
        sizes = (int(np.prod(shape)) * dtype.itemsize for shape, dtype in self.columns.values())
        return self.capacity * sum(sizes)


class Slots(NamedTuple):
    """The ring's tensors, and how a batch reads them. A row is position * num_envs + env."""

    tensors: dict[str, Tensor]
    fields: tuple[str, ...]
    stacked: tuple[str, ...]
    frame_stack: int
    num_envs: int
    capacity: int
    extras: Extras  # those that every step in the ring has

    def after(self, rows: Tensor, steps: Tensor) -> Tensor:
        rows = rows + steps * self.num_envs
        return torch.where(rows < self.capacity, rows, rows - self.capacity)

    def read(self, name: str, rows: Tensor) -> Tensor:
        return self.tensors[name][rows]

    def read_observations(self, rows: Tensor) -> dict[str, Tensor]:
        ages = torch.arange(self.frame_stack - 1, -1, -1, device=rows.device)
        frames = rows[:, None] - ages * self.num_envs  # a negative row counts from the end
        return {
            name: self.read(name, frames if name in self.stacked else rows) for name in self.fields
        }


class Ring:
    """The circular storage. Positions only ever grow, and are stored modulo the length.

    Attributes:
        heads: each environment's newest position. It holds an observation, and is no step yet.
        is_drawable: by row, whether all that a sample from there reads is in the ring.
        filled: the rows from here on have never been written.
        extras_from: by an extra's name, each environment's position from which it is held.
    """

    def __init__(self, shape: RingShape, device: torch.device) -> None:
        self.shape, self.device = shape, device
        self._stacked, self._history = shape.stacked, shape.history
        self._fields = tuple(shape.layout.observations.fields)
        tensors = {name: self._zeros(*form) for name, form in shape.columns.items()}
        sizes = shape.frame_stack, shape.num_envs, shape.capacity
        self.slots = Slots(tensors, self._fields, self._stacked, *sizes, Extras())
        self._arrays: dict[str, Array] = {k: numpy_if_cpu(each) for k, each in tensors.items()}
        self.heads = np.zeros(shape.num_envs, np.int64)
        self.is_cut = np.ones(shape.num_envs, bool)  # the next step does not follow from the head
        self.is_drawable = np.zeros(shape.capacity, bool)
        self.filled = 0
        self._source: _Source | None = None
        self._is_single = shape.num_envs == 1 and not (shape.stride or self._stacked)
        self.extras_from: dict[str, np.ndarray] = {}
        self._extras: dict[str, Tensor] = {}
        keys = shape.layout.encoding.step_infos
        self.hold_extras({key: np.zeros(0, np.float32) for key in keys})

    def _zeros(self, size: tuple[int, ...], dtype: np.dtype) -> Tensor:
        """NumPy's zeros take no memory until they are written."""
        return torch.from_numpy(np.zeros((self.shape.capacity, *size), dtype)).to(self.device)

    @property
    def columns(self) -> list[str]:
        return list(self._arrays)

    def hold_extras(self, examples: Mapping[str, np.ndarray]) -> None:
        """Have a column for each of these, which are rows of one, and for no other extra."""
        for name in list(self._extras):
            held, wanted = self.get(EXTRA + name, np.arange(0)), examples.get(name)
            if wanted is None or (held.shape[1:], held.dtype) != (wanted.shape[1:], wanted.dtype):
                del self._extras[name], self.extras_from[name], self._arrays[EXTRA + name]
                self.slots.extras.pop(name, None)
                self.slots.extras.withheld.pop(name, None)
        for name, example in examples.items():
            if name not in self._extras:
                self._extras[name] = self._zeros(example.shape[1:], example.dtype)
                self._arrays[EXTRA + name] = numpy_if_cpu(self._extras[name])
                self.extras_from[name] = self.heads.copy()
        self.offer_extras()

    def offer_extras(self) -> None:
        """Let batches have each extra once the steps that lack it have left the ring."""
        for name, tensor in self._extras.items():
            if (self.extras_from[name] <= self.oldest).all():
                self.slots.extras[name] = tensor
            else:
                self.slots.extras.pop(name, None)
                self.slots.extras.withheld[name] = _INCOMPLETE

    # Reading and writing on the host

    @property
    def oldest(self) -> np.ndarray:
        """Each environment's first position that is still held."""
        return np.maximum(self.heads - self.shape.length + 1, 0)

    def rows(self, positions: np.ndarray, envs: np.ndarray) -> np.ndarray:
        return positions % self.shape.length * self.shape.num_envs + envs

    def positions(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions and the environments of these rows."""
        places, envs = np.divmod(rows, self.shape.num_envs)
        heads = self.heads[envs]
        return heads - (heads - places) % self.shape.length, envs

    def between(self, firsts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions from each environment's first up to its end, and whose they are."""
        counts = np.maximum(ends - firsts, 0)
        envs = np.repeat(np.arange(len(counts)), counts)
        return np.arange(len(envs)) + (firsts + counts - counts.cumsum())[envs], envs

    def get(self, name: str, rows: np.ndarray) -> np.ndarray:
        return _on_host(self._arrays[name][rows])

    def put(self, name: str, rows: np.ndarray, values: Array) -> None:
        if self.device.type != "cpu":
            values = torch.as_tensor(values, device=self.device)
        self._arrays[name][rows] = values

    def mark_drawable(self, firsts: np.ndarray, held_from: np.ndarray | None = None) -> None:
        """Bring `is_drawable` up to date, for the slots that have been written from `firsts` on."""
        shape, oldest = self.shape, self.oldest if held_from is None else held_from
        self.is_drawable[self.rows(*self.between(firsts, self.heads + self._history + 1))] = False
        first = np.maximum(firsts - shape.span + 1, oldest + self._history)
        positions, envs = self.between(first, self.heads - shape.span + 1)
        rows = self.rows(positions, envs)
        if shape.stride:
            self.is_drawable[rows] = positions % shape.stride == 0
        else:
            self.is_drawable[rows] = self.get("is_step", rows)
        self.filled = min(int(self.heads.max()) + 1, shape.length) * shape.num_envs

    # Adding

    def add(self, rollouts: RolloutStorage) -> None:
        source, extras = self._source, rollouts.extras
        has_changed = source and (extras or source.extras) and not source.has(extras)
        if source is None or source.rollouts is not rollouts or has_changed:
            source = self._source = _Source(rollouts, self.device)
            self.hold_extras({name: _on_host(each[0]) for name, each in extras.items()})
        elif extras and len(self.slots.extras) < len(extras):
            self.offer_extras()
        if not source.is_shared:
            source.read()
        if self._is_single and source.is_shared and self._append(source):
            return
        firsts = self.heads.copy()
        after = source.next_observations()
        # One `_write` must not wrap around onto its own slots, nor have an environment twice.
        most = max(1, self.shape.length // (2 + self._history) - 1)
        for columns in _groups_of_distinct(rollouts.env_ids):
            for first in range(0, rollouts.steps, most):
                steps = slice(first, min(first + most, rollouts.steps))
                self._write(source, after, steps, columns)
        self.mark_drawable(np.maximum(firsts, self.oldest - 1))

    def _append(self, source: "_Source") -> bool:
        """Do with slices what `_write` would, for one environment. Return False if it cannot.

        This runs on every frame, and `_write` takes twenty times as long.
        """
        rollouts, arrays, head = source.rollouts, self._arrays, self.heads.item()
        # The flags are read as bytes, which are quicker to search and index than small arrays.
        starts, row, count = source.starts.tobytes(), head % self.shape.length, rollouts.steps
        is_irregular = rollouts.is_lagged or 1 in rollouts.void.tobytes()
        if is_irregular or row + 2 * count >= self.shape.length:
            return False
        terminated = source.terminated.tobytes()
        if 1 in terminated and any(map(operator.gt, terminated, starts[1:])):
            return False  # a callback has marked a termination within an episode

        first_row, step, is_step = row, 0, arrays["is_step"]
        while step < count:  # for each episode
            if starts[step] or self.is_cut.item():
                row += 1
                for name, field in source.observations.items():
                    arrays[name][row] = field[step, 0]
                arrays["is_terminal"][row], arrays["starts"][row] = False, True
            end = starts.find(1, step + 1) if 1 in starts[step + 1 :] else count
            last = row + end - step
            for name, values in source.of_steps:
                arrays[name][row:last] = values[step:end]
            for name, values in source.of_next_slots:
                arrays[name][row + 1 : last + 1] = values[step:end]
            self.is_drawable[row:last] = is_step[row:last] = True
            self.is_drawable[last] = is_step[last] = False
            self.is_cut[0] = terminated[end - 1]
            if starts[end]:
                for name, final in rollouts.last_observations(end - 1, 0).items():
                    arrays[name][last] = final
            step, row = end, last
        self.heads[0] = head + row - first_row
        self.filled = max(self.filled, row + 1)
        return True

    def _write(
        self, source: "_Source", after: Mapping[str, Array], steps: slice, columns: np.ndarray
    ) -> None:
        rollouts, history = source.rollouts, self._history
        envs, void = rollouts.env_ids[columns], rollouts.void[steps, columns]
        terminated = _on_host(source.terminated[steps, columns])
        # A step opens an episode, or a stretch of one, unless it starts from the last one's result.
        cuts = np.vstack([self.is_cut[envs], void | terminated])
        opens = _on_host(source.starts[steps, columns]) | cuts[:-1]
        if rollouts.is_lagged and not steps.start:  # an unroll may have been dropped
            opens[0] |= self._differs_from_head(source, envs, columns)
        # A step takes a slot for its result. One that opens an episode also takes a slot for its
        # own observation, and for each earlier frame of that.
        slots_taken = np.where(opens, 2 + history, 1)
        slots_taken[void] = 0
        ends = self.heads[envs] + slots_taken.cumsum(axis=0)
        self.heads[envs], self.is_cut[envs] = ends[-1], cuts[-1]

        step, column = np.nonzero(~void)
        positions, owners, opens = ends[step, column] - 1, envs[column], opens[step, column]
        rows, next_rows = self.rows(positions, owners), self.rows(positions + 1, owners)
        where = step + steps.start, columns[column]
        self._put_observations(next_rows, {name: after[name][where] for name in self._fields})
        self.put("is_terminal", next_rows, terminated[step, column])
        if opens.any():
            firsts = where[0][opens], where[1][opens]
            self._open(source, firsts, positions[opens], owners[opens])
        self.put("is_step", rows, True)
        for name, values in source.by_step.items():
            self.put(name, rows, values[where])
        for name in self._stacked:
            if (source.observations[name][where][:, 1:] != after[name][where][:, :-1]).any():
                raise UserError(
                    f"The replay buffer stores each of frame_stack={self.shape.frame_stack} frames"
                    " once, but an observation does not repeat the frames of the one before. Put"
                    " whatever changes them in `wrappers`, or have build_replay_buffer return"
                    " super().build_replay_buffer(frame_stack=1)."
                )

    def _open(
        self,
        source: "_Source",
        where: tuple[np.ndarray, np.ndarray],
        positions: np.ndarray,
        envs: np.ndarray,
    ) -> None:
        firsts = {name: source.observations[name][where] for name in self._fields}
        for age in range(self._history + 1):
            rows = self.rows(positions - age, envs)
            self._put_observations(rows, firsts, age)
            self.put("is_terminal", rows, False)
        self.put("starts", self.rows(positions, envs), True)

    def _put_observations(
        self, rows: np.ndarray, fields: Mapping[str, Array], age: int = 0
    ) -> None:
        for name, field in fields.items():
            self.put(name, rows, field[:, -1 - age] if name in self._stacked else field)
        self.put("is_step", rows, False)
        self.put("starts", rows, False)

    def _differs_from_head(
        self, source: "_Source", envs: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        rows = torch.as_tensor(self.rows(self.heads[envs], envs), device=self.device)
        differs = np.zeros(len(envs), bool)
        for name, held in self.slots.read_observations(rows).items():
            unequal = numpy_if_cpu(held) != source.observations[name][0, columns]
            differs |= _on_host(unequal).reshape(len(envs), -1).any(axis=1)
        return differs


class _Source:
    """A rollout's arrays on the ring's device: its own memory, if that is there too."""

    def __init__(self, rollouts: RolloutStorage, device: torch.device) -> None:
        self.rollouts, self._device = rollouts, device
        self.is_shared = rollouts.device.type == device.type == "cpu"
        self.extras = dict(rollouts.extras)
        self.read()

    def has(self, extras: Extras) -> bool:
        """Whether it reads these very tensors."""
        return [(k, id(x)) for k, x in extras.items()] == [
            (k, id(x)) for k, x in self.extras.items()
        ]

    def _moved(self, tensor: Tensor) -> Array:
        return numpy_if_cpu(tensor.to(self._device))

    def read(self) -> None:
        rollouts = self.rollouts
        self.observations = {k: self._moved(each) for k, each in rollouts.observations.items()}
        self.starts = self._moved(rollouts.starts)
        self.terminated = self._moved(rollouts.terminated)
        self.by_step = {
            "actions": self._moved(rollouts.actions),
            "rewards": self._moved(rollouts.rewards),
            **{EXTRA + name: self._moved(each) for name, each in self.extras.items()},
        }
        if rollouts.states.numel():
            self.by_step["states"] = self._moved(rollouts.states[:-1])
        # The first column alone, for `Ring._append`.
        self.of_steps = [(name, values[:, 0]) for name, values in self.by_step.items()]
        self.of_next_slots = [(name, field[1:, 0]) for name, field in self.observations.items()]
        self.of_next_slots += [("is_terminal", self.terminated[:, 0])]
        self.of_next_slots += [("starts", np.zeros(rollouts.steps, bool))]

    def next_observations(self) -> dict[str, Array]:
        """Return what each action led to: for an episode's last, its true final observation."""
        after = {name: field[1:] for name, field in self.observations.items()}
        ended = np.nonzero(_on_host(self.starts[1:]))
        if len(ended[0]):
            for name, lasts in self.rollouts.last_observations(*ended).items():
                field = after[name]
                after[name] = field.clone() if isinstance(field, Tensor) else field.copy()
                after[name][ended] = self._moved(lasts) if isinstance(lasts, Tensor) else lasts
        return after


def _on_host(array: Array) -> np.ndarray:
    return array.cpu().numpy() if isinstance(array, Tensor) else array


def _groups_of_distinct(env_ids: np.ndarray) -> list[np.ndarray]:
    """Split a rollout's columns, in order, so that no group has two of one environment."""
    groups: list[list[int]] = []
    counts: dict[int, int] = {}
    for column, env in enumerate(env_ids.tolist()):
        turn = counts[env] = counts.get(env, -1) + 1
        if turn == len(groups):
            groups.append([])
        groups[turn].append(column)
    return list(map(np.array, groups))
