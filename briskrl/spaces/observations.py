"""Lay any observation space out as a few dense arrays, called fields.

| field | holds | type |
|---|---|---|
| `vector` | every Box and MultiBinary that is not an image, flattened and joined | float32 |
| `index` | where each Discrete or MultiDiscrete entry has its 1 in a one-hot row | int32 |
| `image0`, ... | each image, as the environment shaped it | uint8, or float32 |
| `text` | the tokens of every text, each padded to one length | int32 |
| `previous_action` | its row, and then a 1; all 0 at an episode's start | float32 |
| `info` | what hindsight needs of the info that came with it. No network reads it | float32 |
| `mask` | which choices of the categorical heads are legal | bool |

A field that would be empty is absent. Parts that only the critic sees come last in each field.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from briskrl.errors import UserError, did_you_mean
from briskrl.spaces.actions import ActionLayout
from briskrl.spaces.text import tokenize
from briskrl.spaces.tree import Path, Space, choices, dotted, is_text, leaves, pick
from briskrl.spaces.values import as_array, check_bytes, check_whole

Fields = dict[str, np.ndarray]
Images = Literal["none", "uint8", "all"]

MASK_KEY = "action_mask"
PREVIOUS_ACTION, INFO = "previous_action", "info"
UNSUPPORTED = "unsupported"  # as `ignore_keys`: whatever cannot be encoded
# A one-hot row of a million choices would need a first layer of 256 MB, and Adam three more. A
# larger Discrete is written as digits, each of them one-hot, so every value keeps its own code.
LARGEST_ONE_HOT = 4096
DIGIT_BASE = 1024


@dataclass(frozen=True)
class Part:
    """One leaf of the space, and the columns that it fills in its field."""

    path: Path
    space: Space
    field: str
    columns: slice
    critic_only: bool

    @cached_property
    def name(self) -> str:
        return f"observation[{dotted(self.path)}]" if self.path else "observation"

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


class _Digits:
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


class ObservationLayout:
    """Where each part of an observation is stored.

    Args:
        images: which Boxes stay images: none, the uint8 ones that look like one, or all such.
        critic_only_keys: dotted keys that the actor must not see.
        mask_size: the width of the `mask` field; 0 for none.
        text_length: the tokens of each text; 0 to leave text out.
        previous_action: the actions' layout, if the previous one is observed.
        ignore_keys: dotted keys to leave out.

    Attributes:
        ignored: the paths of the leaves that are left out.
    """

    def __init__(
        self,
        space: Space,
        images: Images = "uint8",
        critic_only_keys: Sequence[str] = (),
        mask_size: int = 0,
        text_length: int = 0,
        previous_action: ActionLayout | None = None,
        ignore_keys: Sequence[str] = UNSUPPORTED,
        info_size: int = 0,
    ) -> None:
        self.space = space
        self.mask_size, self.text_length = mask_size, text_length
        self.previous_action = previous_action
        self.parts: list[Part] = []
        self.fields: dict[str, tuple[tuple[int, ...], np.dtype[Any]]] = {}
        self.vector_size = self.index_size = self.one_hot_size = 0
        self.digits: dict[Path, _Digits] = {}

        found = [leaf for leaf in leaves(space) if not (mask_size and leaf[0] == (MASK_KEY,))]
        hidden = match_keys(critic_only_keys, [path for path, _ in found], "critic_only_keys")
        self.ignored = _ignored(found, ignore_keys, reads_text=bool(text_length))
        found = [(path, leaf) for path, leaf in found if path not in self.ignored]
        for path, leaf in found:
            if path not in hidden:
                self._add(path, leaf, images, critic_only=False)
        if not self.parts:
            raise UserError(f"The observation space {space} has nothing that the actor can read.")
        self.actor_sizes = (self.vector_size, self.index_size, self.one_hot_size)
        for path, leaf in found:
            if path in hidden:
                self._add(path, leaf, images, critic_only=True)
        self.critic_sizes = (self.vector_size, self.index_size, self.one_hot_size)

        for name, size, dtype in (
            ("vector", self.vector_size, "float32"),
            ("index", self.index_size, "int32"),
            ("text", len(self.texts) * text_length, "int32"),
            (PREVIOUS_ACTION, previous_action.width + 1 if previous_action else 0, "float32"),
            (INFO, info_size, "float32"),
            ("mask", mask_size, "bool"),
        ):
            if size:
                self.fields[name] = ((size,), np.dtype(dtype))

    def _add(self, path: Path, leaf: Space, images: Images, critic_only: bool) -> None:
        shape = leaf.shape or ()
        if _is_image(leaf, images):
            field, columns = f"image{len(self.fields)}", slice(None)
            self.fields[field] = (shape, np.dtype("uint8" if leaf.dtype == np.uint8 else "float32"))
        elif isinstance(leaf, spaces.Box | spaces.MultiBinary):
            field = "vector"
            columns = slice(self.vector_size, self.vector_size + int(np.prod(shape)))
            self.vector_size = columns.stop
        elif choices(leaf):
            digits = self.digits[path] = _Digits(leaf, self.one_hot_size)
            field, columns = "index", slice(self.index_size, self.index_size + len(digits.sizes))
            self.index_size = columns.stop
            self.one_hot_size += int(digits.sizes.sum())
        else:
            first = len(self.texts) * self.text_length
            field, columns = "text", slice(first, first + self.text_length)
        self.parts.append(Part(path, leaf, field, columns, critic_only))

    @property
    def images(self) -> list[Part]:
        return [part for part in self.parts if part.field.startswith("image")]

    @property
    def texts(self) -> list[Part]:
        return [part for part in self.parts if part.field == "text"]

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

    def signature(self) -> list[str]:
        """Describe the encoding. One network can read two layouts with the same signature."""
        described = []
        for part in self.parts:
            digits = self.digits.get(part.path)
            shape = list(part.space.shape or ()) if digits is None else digits.counts.tolist()
            described.append(f"{dotted(part.path)} {part.field}{shape}".strip())
        if self.texts:
            described.append(f"{self.text_length} tokens")
        return [*described, "the previous action"] if self.previous_action else described

    def allocate(self, *batch: int) -> Fields:
        return {name: np.zeros(batch + shape, kind) for name, (shape, kind) in self.fields.items()}

    def stack(self, observations: Sequence[Fields]) -> Fields:
        """Join the fields of single observations into a batch, which may be empty."""
        fields = self.allocate(len(observations))
        if observations:
            for name, field in fields.items():
                field[:] = [each[name] for each in observations]
        return fields

    def write(
        self, fields: Fields, row: int | slice, observation: Any, actor_only: bool = False
    ) -> None:
        """Copy one observation into a row of the fields, or a batch into a slice. Not the mask."""
        for part in self.parts:
            if not (actor_only and part.critic_only):
                self.write_part(fields, row, part, observation)

    def write_part(self, fields: Fields, row: int | slice, part: Part, observation: Any) -> None:
        target = fields[part.field][row]
        batch = target.shape[:1] if isinstance(row, slice) else ()
        value = part.read(observation, batch)
        if part.field == "vector":
            target[..., part.columns] = value.reshape(*batch, -1)
        elif part.field == "index":
            target[..., part.columns] = self.digits[part.path](value.reshape(*batch, -1), part)
        elif part.field == "text":
            tokens = [tokenize(str(text), self.text_length) for text in value.flat]
            target[..., part.columns] = tokens if batch else tokens[0]
        else:
            target[...] = value

    def writer(self, fields: Fields) -> Callable[[int, Any], None]:
        """Return the quickest function of (row, observation) that equals `write`."""
        part, shape = self.parts[0], self.space.shape
        if isinstance(self.space, spaces.Discrete) and self.space.n <= LARGEST_ONE_HOT:
            return self._discrete_writer(fields, int(self.space.start), int(self.space.n))
        if part.path or part.field in ("index", "text"):
            return lambda row, observation: self.write(fields, row, observation)
        rows = [array.reshape(shape or ()) for array in fields[part.field]]

        # The types that can be copied without a look at their values.
        codes = "B?" if fields[part.field].dtype == np.uint8 else "fd?bBhHiIlLqQe"
        safe = frozenset(map(np.dtype, codes))

        def write_array(row: int, observation: Any) -> None:
            is_array = type(observation) is np.ndarray
            if is_array and observation.shape == shape and observation.dtype in safe:
                rows[row][...] = observation
            else:
                self.write(fields, row, observation)

        return write_array

    def _discrete_writer(
        self, fields: Fields, start: int, count: int
    ) -> Callable[[int, Any], None]:
        positions = fields["index"][:, 0]

        def write_number(row: int, observation: Any) -> None:
            if type(observation) in (int, np.int64) and 0 <= observation - start < count:
                positions[row] = observation - start
            else:
                self.write(fields, row, observation)

        return write_number


def _ignored(found: list[tuple[Path, Space]], keys: Sequence[str], reads_text: bool) -> list[Path]:
    """Return the leaves to leave out. Refuse one that cannot be encoded, and is not named."""
    is_lenient = keys == UNSUPPORTED
    named = match_keys(() if is_lenient else keys, [path for path, _ in found], "ignore_keys")
    for path, leaf in found:
        is_numeric = isinstance(leaf, spaces.Box | spaces.MultiBinary) or choices(leaf)
        if path in named or is_numeric or (is_text(leaf) and reads_text):
            continue
        if path and not (is_lenient or is_text(leaf)):
            raise UserError(
                f"observation[{dotted(path)}] is a {type(leaf).__name__}, which cannot be encoded."
                " Give it as a Box of a fixed size; or if the policy can do without it, set"
                f" ignore_keys=[{dotted(path)}]."
            )
        named.add(path)
    return [path for path, _ in found if path in named]


def _is_image(space: Space, images: Images) -> bool:
    if images == "none" or not isinstance(space, spaces.Box) or not 2 <= len(space.shape) <= 4:
        return False
    if images == "all":
        return True
    # A short stack of byte vectors, such as four frames of Atari RAM, is no picture.
    return space.dtype == np.uint8 and (len(space.shape) > 2 or min(space.shape) >= 16)


def match_keys(keys: Sequence[str], paths: list[Path], setting: str) -> set[Path]:
    """Return the paths under these dotted keys, which are the value of that setting."""
    matched: set[Path] = set()
    for key in keys:
        under = {path for path in paths if f"{dotted(path)}.".startswith(f"{key}.")}
        if not under:
            hint = did_you_mean(str(key), map(dotted, paths))
            raise UserError(f"{setting} names {key!r}, which the observation lacks.{hint}")
        matched |= under
    return matched
