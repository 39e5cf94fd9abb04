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
A Sequence or a Graph has fields of its own: see sets.py.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from briskrl.errors import UserError, did_you_mean
from briskrl.spaces.actions import ActionLayout
from briskrl.spaces.parts import (
    LARGEST_ONE_HOT,
    Columns,
    FieldForms,
    Fields,
    Part,
    is_numeric,
    name_of,
)
from briskrl.spaces.sets import Elements, Room, SetLayout, Sets, is_set, lay_out_sets
from briskrl.spaces.text import tokenize
from briskrl.spaces.tree import Path, Space, dotted, is_text, leaves, undeclared_keys

Images = Literal["none", "uint8", "all"]

MASK_KEY = "action_mask"
PREVIOUS_ACTION, INFO = "previous_action", "info"
UNSUPPORTED = "unsupported"  # as `ignore_keys`: whatever cannot be encoded


class ObservationLayout(Columns):
    """Where each part of an observation is stored.

    Args:
        images: which Boxes stay images: none, the uint8 ones that look like one, or all such.
        critic_only_keys: dotted keys that the actor must not see.
        mask_size: the width of the `mask` field; 0 for none.
        text_length: the tokens of each text; 0 to leave text out.
        previous_action: the actions' layout, if the previous one is observed.
        ignore_keys: dotted keys to leave out.

    Attributes:
        parts: the leaves of a fixed size.
        structures: the others, which are Sequences and Graphs.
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
        room: Room = Room(),
    ) -> None:
        super().__init__()
        self.space, self._room = space, room
        self.mask_size, self.text_length = mask_size, text_length
        self.previous_action = previous_action
        self.structures: list[Sets] = []
        self.fields: FieldForms = {}

        found = [leaf for leaf in leaves(space) if not (mask_size and leaf[0] == (MASK_KEY,))]
        hidden = match_keys(critic_only_keys, [path for path, _ in found], "critic_only_keys")
        self.ignored = _ignored(found, ignore_keys, reads_text=bool(text_length))
        found = [(path, leaf) for path, leaf in found if path not in self.ignored]
        for path, leaf in found:
            if path not in hidden:
                self._add(path, leaf, images, critic_only=False)
        if not (self.parts or self.structures):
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
        for each in self.sets:
            self.fields |= each.fields

    def _add(self, path: Path, leaf: Space, images: Images, critic_only: bool) -> None:
        if is_set(leaf):
            self.structures.append(lay_out_sets(path, leaf, critic_only, self._room))
        elif _is_image(leaf, images):
            field, kind = (
                f"image{len(self.fields)}",
                "uint8" if leaf.dtype == np.uint8 else "float32",
            )
            self.fields[field] = (leaf.shape or (), np.dtype(kind))
            self.parts.append(Part(path, leaf, field, slice(None), critic_only))
        elif is_numeric(leaf):
            self.add_numbers(path, leaf, critic_only)
        else:
            first = len(self.texts) * self.text_length
            columns = slice(first, first + self.text_length)
            self.parts.append(Part(path, leaf, "text", columns, critic_only))

    @property
    def every_part(self) -> list[Part | Sets]:
        return [*self.parts, *self.structures]

    @property
    def sets(self) -> list[SetLayout]:
        """Each Sequence's elements, and each Graph's nodes and edges."""
        return [each for structure in self.structures for each in structure.sets]

    @property
    def images(self) -> list[Part]:
        return [part for part in self.parts if part.field.startswith("image")]

    @property
    def texts(self) -> list[Part]:
        return [part for part in self.parts if part.field == "text"]

    def signature(self) -> list[str]:
        """Describe the encoding. One network can read two layouts with the same signature."""
        described = [*self.describe_parts(), *(each.signature() for each in self.sets)]
        if self.texts:
            described.append(f"{self.text_length} tokens")
        return [*described, "the previous action"] if self.previous_action else described

    @property
    def vectors(self) -> dict[str, str | None]:
        """The fields that are normalised, each with that of its mask if it is padded."""
        padded = {each.vector: each.mask for each in self.sets if each.vector_size}
        return {"vector": None, **padded} if self.vector_size else {**padded}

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
        self,
        fields: Fields,
        row: int | slice,
        observation: Any,
        actor_only: bool = False,
        sets: Elements | None = None,
    ) -> None:
        """Copy one observation into a row of the fields, or a batch into a slice. Not the mask.

        Args:
            sets: the observation's, if they have been read already.
        """
        for part in self.parts:
            if not (actor_only and part.critic_only):
                self.write_part(fields, row, part, observation)
        for structure in self.structures:
            if not (actor_only and structure.critic_only):
                assert not isinstance(row, slice), "sets are written one observation at a time"
                structure.write(fields, row, observation, sets or structure.read(observation))

    def write_part(self, fields: Fields, row: int | slice, part: Part, observation: Any) -> None:
        target = fields[part.field][row]
        batch = target.shape[:1] if isinstance(row, slice) else ()
        value = part.read(observation, batch)
        if part.field in ("vector", "index"):
            self.write_numbers(target, part, value, batch)
        elif part.field == "text":
            tokens = [tokenize(str(text), self.text_length) for text in value.flat]
            target[..., part.columns] = tokens if batch else tokens[0]
        else:
            target[...] = value

    def writer(self, fields: Fields) -> Callable[[int, Any], None]:
        """Return the quickest function of (row, observation) that equals `write`."""
        shape = self.space.shape
        if isinstance(self.space, spaces.Discrete) and self.space.n <= LARGEST_ONE_HOT:
            return self._discrete_writer(fields, int(self.space.start), int(self.space.n))
        if self.structures or (part := self.parts[0]).path or part.field in ("index", "text"):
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
        if path in named or is_numeric(leaf) or (is_text(leaf) and reads_text):
            continue
        if is_set(leaf) and not (is_lenient and path):
            continue
        if path and not (is_lenient or is_text(leaf)):
            raise UserError(
                f"{name_of(path)} is a {type(leaf).__name__}, which cannot be encoded. Give it as a"
                " Box of a fixed size; or if the policy can do without it, set"
                f" ignore_keys=[{dotted(path)}]."
            )
        named.add(path)
    return [path for path, _ in found if path in named]


def refuse_undeclared(space: Space, observation: object) -> None:
    if keys := undeclared_keys(space, observation):
        raise UserError(
            f"its observation has {', '.join(keys)}, which its space lacks, so the policy would not"
            " see it. Add it to the space, and to ignore_keys if it is not wanted."
        )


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
            if outer := next((x for x in map(dotted, paths) if str(key).startswith(f"{x}.")), None):
                raise UserError(f"{setting} names {key!r}, but takes {outer} only as a whole.")
            hint = did_you_mean(str(key), map(dotted, paths))
            raise UserError(f"{setting} names {key!r}, which the observation lacks.{hint}")
        matched |= under
    return matched
