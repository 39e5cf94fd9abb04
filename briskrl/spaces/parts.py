"""The leaves of an observation space, and the columns that those made of numbers fill."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from briskrl.errors import UserError
from briskrl.spaces.tree import Path, Space, choices, dotted, pick
from briskrl.spaces.values import as_array, check_bytes, check_whole

Fields = dict[str, np.ndarray]
FieldForms = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]  # each one's shape and type

# A one-hot row of a million choices would need a first layer of 256 MB, and Adam three more. A
# larger Discrete is written as digits, each of them one-hot, so every value keeps its own code.
LARGEST_ONE_HOT = 4096
DIGIT_BASE = 1024


def name_of(path: Path) -> str:
    return f"observation[{dotted(path)}]" if path else "observation"


def is_numeric(space: Space) -> bool:
    return isinstance(space, spaces.Box | spaces.MultiBinary) or choices(space) is not None


@dataclass(frozen=True)
class Part:
    """One leaf of the space, and the columns that it fills in its field."""

    path: Path
    space: Space
    field: str
    columns: slice
    critic_only: bool
    within: Path = ()  # of a set, if `path` leads into one of its elements

    @cached_property
    def name(self) -> str:
        return name_of((*self.within, *self.path))

    def read(self, observation: Any, batch: tuple[int, ...]) -> np.ndarray:
        name = self.name
        try:
            value = pick(observation, self.path)
            if type(value) is not np.ndarray or value.dtype.kind == "O":
                value = np.asarray(value) if type(value) in (int, str) else as_array(value)
        except (KeyError, IndexError, TypeError, ValueError):
            raise UserError(f"{name} is missing or ragged; its space is {self.space}.") from None
        shape = (*batch, *(self.space.shape or ()))
        if self.field == "text":
            if not all(isinstance(each, str) for each in value.flat):
                raise UserError(f"{name} is not a string. To leave text out, set text_length=0.")
        elif value.dtype.kind not in "biuf":
            raise UserError(f"{name} is not made of numbers; its space is {self.space}.")
        if value.shape != shape and value.squeeze().shape != tuple(n for n in shape if n != 1):
            raise UserError(f"{name} has shape {value.shape}, but its space says {shape}.")
        if self.field == "index":
            check_whole(value, name)
        elif value.dtype != self.space.dtype == np.uint8 and self.field != "vector":
            check_bytes(value, name)
        return np.asarray(value.reshape(shape))


class Digits:
    """Maps the entries of one discrete part to positions in the one-hot row."""

    def __init__(self, space: Space, first_position: int) -> None:
        found = choices(space)
        assert found is not None
        self.counts, self.lowest = found
        table = []  # per digit: its entry, its place value, its number of values
        for entry, count in enumerate(self.counts.tolist()):
            place, base = 1, max(count, 2) if count <= LARGEST_ONE_HOT else DIGIT_BASE
            while place == 1 or place < count:
                table.append((entry, place, min(base, -(-count // place))))
                place *= base
        self.entries, self.places, self.sizes = np.array(table).T
        self.positions = first_position + np.cumsum(self.sizes) - self.sizes

    def __call__(self, values: np.ndarray, part: Part) -> np.ndarray:
        numbers = values - self.lowest
        if not ((numbers >= 0) & (numbers < self.counts)).all():
            raise UserError(f"{part.name} is {values.squeeze()}, outside {part.space}.")
        return self.positions + numbers[..., self.entries] // self.places % self.sizes

    def values(self, positions: np.ndarray) -> np.ndarray:
        """Invert the call, for a batch."""
        owns = self.entries[:, None] == np.arange(len(self.counts))
        return np.asarray(self.lowest + (positions - self.positions) * self.places @ owns)


class Columns:
    """Leaves side by side: Boxes in the field `vector`, and discrete ones in `index`."""

    def __init__(self, within: Path = ()) -> None:
        self._within = within
        self.parts: list[Part] = []
        self.vector_size = self.index_size = self.one_hot_size = 0
        self.digits: dict[Path, Digits] = {}

    def add_numbers(self, path: Path, leaf: Space, critic_only: bool) -> None:
        if choices(leaf):
            digits = self.digits[path] = Digits(leaf, self.one_hot_size)
            field, columns = "index", slice(self.index_size, self.index_size + len(digits.sizes))
            self.index_size = columns.stop
            self.one_hot_size += int(digits.sizes.sum())
        else:
            size = int(np.prod(leaf.shape or ()))
            field, columns = "vector", slice(self.vector_size, self.vector_size + size)
            self.vector_size = columns.stop
        self.parts.append(Part(path, leaf, field, columns, critic_only, self._within))

    def write_numbers(
        self, target: np.ndarray, part: Part, value: np.ndarray, batch: tuple[int, ...]
    ) -> None:
        """Copy what `part.read` has given into rows of the part's field."""
        flat = value.reshape(*batch, -1)
        is_vector = part.field == "vector"
        target[..., part.columns] = flat if is_vector else self.digits[part.path](flat, part)

    def one_hot_columns(self, part: Part) -> slice:
        digits = self.digits[part.path]
        return slice(int(digits.positions[0]), int(digits.positions[-1] + digits.sizes[-1]))

    def draw_index(
        self, part: Part, generator: np.random.Generator, batch: tuple[int, ...]
    ) -> np.ndarray:
        """Draw valid contents for a discrete part's columns."""
        digits = self.digits[part.path]
        drawn = generator.integers(digits.sizes, size=(*batch, len(digits.sizes)))
        return np.asarray(digits.positions + drawn)

    def describe_parts(self) -> list[str]:
        described = []
        for part in self.parts:
            digits = self.digits.get(part.path)
            shape = list(part.space.shape or ()) if digits is None else digits.counts.tolist()
            described.append(f"{dotted(part.path)} {part.field}{shape}".strip())
        return described
