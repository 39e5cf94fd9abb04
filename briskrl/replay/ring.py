"""Experience as one ring of (positions, envs) slots, with each observation stored once.

A slot holds an observation. If an action was taken from it, it is a *step*, and what that action
led to is in the same environment's next slot. So an episode of three steps lies like this:

    observation   first  second  third  last   | the next episode's first
    is_step       yes    yes     yes    no     | yes

Whatever reads forwards stops at a slot that is no step, and so never leaves its episode. Of a stack
of frames a slot holds the newest, and an episode's first stack has further slots before it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from briskrl.rollouts import Array, numpy_if_cpu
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
        arrays: every column, the extras' too. On the CPU they are NumPy's views of the tensors.
        heads: each environment's newest position. It holds an observation, and is no step yet.
        is_drawable: by row, whether all that a sample from there reads is in the ring.
        filled: the rows from here on have never been written.
        extras_from: by an extra's name, each environment's position from which it is held.
    """

    def __init__(self, shape: RingShape, device: torch.device) -> None:
        self.shape, self.device = shape, device
        self._history, fields = shape.history, tuple(shape.layout.observations.fields)
        tensors = {name: self._zeros(*form) for name, form in shape.columns.items()}
        sizes = shape.frame_stack, shape.num_envs, shape.capacity
        self.slots = Slots(tensors, fields, shape.stacked, *sizes, Extras())
        self.arrays: dict[str, Array] = {k: numpy_if_cpu(each) for k, each in tensors.items()}
        self.heads = np.zeros(shape.num_envs, np.int64)
        self.is_cut = np.ones(shape.num_envs, bool)  # the next step does not follow from the head
        self.is_drawable = np.zeros(shape.capacity, bool)
        self.filled = 0
        self.extras_from: dict[str, np.ndarray] = {}
        self._extras: dict[str, Tensor] = {}
        keys = shape.layout.encoding.step_infos
        self.hold_extras({key: np.zeros(0, np.float32) for key in keys})

    def _zeros(self, size: tuple[int, ...], dtype: np.dtype) -> Tensor:
        """NumPy's zeros take no memory until they are written."""
        return torch.from_numpy(np.zeros((self.shape.capacity, *size), dtype)).to(self.device)

    def hold_extras(self, examples: Mapping[str, np.ndarray]) -> None:
        """Have a column for each of these, which are rows of one, and for no other extra."""
        for name in list(self._extras):
            held, wanted = self.get(EXTRA + name, np.arange(0)), examples.get(name)
            if wanted is None or (held.shape[1:], held.dtype) != (wanted.shape[1:], wanted.dtype):
                del self._extras[name], self.extras_from[name], self.arrays[EXTRA + name]
                self.slots.extras.pop(name, None)
                self.slots.extras.withheld.pop(name, None)
        for name, example in examples.items():
            if name not in self._extras:
                self._extras[name] = self._zeros(example.shape[1:], example.dtype)
                self.arrays[EXTRA + name] = numpy_if_cpu(self._extras[name])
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
        return on_host(self.arrays[name][rows])

    def put(self, name: str, rows: np.ndarray, values: Array) -> None:
        if self.device.type != "cpu":
            values = torch.as_tensor(values, device=self.device)
        self.arrays[name][rows] = values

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


def on_host(array: Array) -> np.ndarray:
    return array.cpu().numpy() if isinstance(array, Tensor) else array
