"""Lay Sequences and Graphs out as sets, padded with zeros. A graph is two: nodes, and edges.

| field of the set `jobs` | holds | shape |
|---|---|---|
| `jobs/vector`, `jobs/index` | what those two fields would of each element | (capacity, ...) |
| `jobs/mask` | which rows are elements. Those come first | (capacity,) |
| `net.edges/links` | the two nodes of each edge | (capacity, 2) |
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from briskrl.errors import UserError
from briskrl.spaces.parts import Columns, FieldForms, Fields, is_numeric, name_of
from briskrl.spaces.tree import Path, Space, assemble, dotted, leaves, pick
from briskrl.spaces.values import as_array, check_whole

MaxEntities = int | str | Mapping[str, int]  # the setting
Elements = dict[str, tuple[Any, int]]  # by a set's name: its stacked elements, and their number
MOST_ELEMENTS = 2**20
FEWEST_ELEMENTS = 8  # that there is room for, unless the user gives a number
_MALFORMED = (AttributeError, KeyError, IndexError, TypeError, ValueError)


class Room(NamedTuple):
    """How many elements each set is padded to, by its name; and in whose environments."""

    capacities: Mapping[str, int] = {}
    evaluating: bool = False
    limited: Collection[str] = ()  # those whose size the user has limited


class TooManyElements(UserError):
    """An observation's set is larger than there is room for. No restart of a worker can help.

    Attributes:
        wanted: the room to go on with. None if the run must stop, as when the user set the limit.
        log_dir: the folder that the run had claimed.
    """

    def __init__(self, message: str, wanted: Room | None = None) -> None:
        super().__init__(message)
        self.wanted = wanted
        self.log_dir: PurePath | None = None


def is_set(space: Space) -> bool:
    return isinstance(space, spaces.Sequence | spaces.Graph)


class SetLayout(Columns):
    """The fields of one set. Its `parts` are those of an element.

    Attributes:
        name: its dotted path, as settings and messages give it.
        vector, index, mask, links: the names of its fields, of which it may lack all but `mask`.
    """

    def __init__(self, path: Path, element: Space | None, room: Room, is_edges: bool) -> None:
        super().__init__(within=path)
        self.path, self.element, self.is_edges = path, element, is_edges
        self.name = dotted(path) or "observation"
        self.capacity = room.capacities.get(self.name, FEWEST_ELEMENTS)
        self._room = room
        for inner, leaf in leaves(element) if element is not None else ():
            if not is_numeric(leaf):
                raise UserError(
                    f"An element of the {name_of(path)} has a {type(leaf).__name__}. It can be made"
                    " of Box, Discrete, MultiDiscrete and MultiBinary, in any Tuple or Dict."
                )
            self.add_numbers(inner, leaf, critic_only=False)
        self.vector, self.index, self.mask, self.links = (
            f"{self.name}/{kind}" for kind in ("vector", "index", "mask", "links")
        )
        self.fields: FieldForms = {
            name: ((self.capacity, width), np.dtype(dtype))
            for name, width, dtype in (
                (self.vector, self.vector_size, "float32"),
                (self.index, self.index_size, "int32"),
                (self.links, 2 * is_edges, "int32"),
            )
            if width
        }
        self.fields[self.mask] = (self.capacity,), np.dtype(bool)

    @property
    def width(self) -> int:
        """How many inputs of a network an element comes to."""
        return self.vector_size + self.one_hot_size

    def signature(self) -> str:
        """The capacity is no part of it, since no weight depends on that."""
        return f"{self.name} any number of ({', '.join(self.describe_parts())})"

    def write(self, fields: Fields, row: int, stacked: Any, count: int) -> None:
        """Take the elements as one value, with an array of `count` rows for each part."""
        if count > self.capacity:
            raise self._too_many(count)
        for name in self.fields:
            fields[name][row, count:] = 0
        fields[self.mask][row, :count] = True
        if not count:
            return
        for part in self.parts:
            target = fields[f"{self.name}/{part.field}"][row, :count]
            self.write_numbers(target, part, part.read(stacked, (count,)), (count,))

    def _too_many(self, count: int) -> UserError:
        where = " in evaluation" if self._room.evaluating else ""
        problem = f"The {name_of(self.path)} has {count:,} elements{where}"
        if count > MOST_ELEMENTS:
            return UserError(f"{problem}, which is over the limit of {MOST_ELEMENTS:,}.")
        wanted = min(2 * count, MOST_ELEMENTS)
        remedy = (
            f"'max_entities={{{self.name}:{wanted}}}'"
            if self.is_edges
            else f"max_entities={wanted}"
        )
        problem += f", and there is room for {self.capacity:,}. None is cut off: add {remedy}."
        if self.name in self._room.limited:
            return TooManyElements(problem)
        return TooManyElements(problem, Room({self.name: wanted}, self._room.evaluating))

    def count(self, stacked: Any) -> int:
        is_empty = isinstance(stacked, tuple | list) and not stacked
        if is_empty or (stacked is None and self.is_edges):
            return 0
        return len(pick(stacked, self.parts[0].path))


class Sets(NamedTuple):
    """A Sequence, which has only `elements`; or a Graph, whose nodes those are."""

    path: Path
    space: Space
    critic_only: bool
    elements: SetLayout
    edges: SetLayout | None

    @property
    def sets(self) -> list[SetLayout]:
        return [self.elements, self.edges] if self.edges else [self.elements]

    def read(self, observation: Any) -> Elements:
        try:
            value = pick(observation, self.path)
            if self.edges is None:
                stacked = self._stacked(value)
                return {self.elements.name: (stacked, self.elements.count(stacked))}
            nodes, edges, links = value.nodes, value.edges, value.edge_links
            return {
                self.elements.name: (nodes, self.elements.count(nodes)),
                self.edges.name: (edges, 0 if links is None else len(links)),
            }
        except _MALFORMED:
            wanted = "a GraphInstance" if self.edges else "a sequence of like elements"
            raise UserError(
                f"{name_of(self.path)} is missing, or is not {wanted}; its space is {self.space}."
            ) from None

    def _stacked(self, value: Any) -> Any:
        space = self.elements.element
        if not isinstance(space, spaces.Dict | spaces.Tuple) or isinstance(value, Mapping):
            return value
        if getattr(self.space, "stack", False) and isinstance(space, spaces.Tuple):
            return value
        columns = ([pick(each, part.path) for each in value] for part in self.elements.parts)
        return assemble(space, columns)

    def write(self, fields: Fields, row: int, observation: Any, found: Elements) -> None:
        """`found` is what `read` has given for this observation."""
        elements, count = found[self.elements.name]
        if self.edges is None:
            self.elements.write(fields, row, elements, count)
            return
        links = self._links(pick(observation, self.path), nodes=count)
        self.elements.write(fields, row, elements, count)
        self.edges.write(fields, row, *found[self.edges.name])
        fields[self.edges.links][row, : len(links)] = links

    def draw(self, fields: Fields, generator: np.random.Generator) -> None:
        """Make a batch's sets full and valid. Their `vector` is left as it is."""
        for layout in self.sets:
            fields[layout.mask][:] = True
            for part in (part for part in layout.parts if part.field == "index"):
                drawn = layout.draw_index(part, generator, fields[layout.mask].shape)
                fields[layout.index][..., part.columns] = drawn
        if self.edges:
            links = fields[self.edges.links]
            links[:] = generator.integers(self.elements.capacity, size=links.shape)

    def _links(self, graph: Any, nodes: int) -> np.ndarray:
        assert self.edges is not None
        name = name_of((*self.path, "edge_links"))
        links = as_array(() if graph.edge_links is None else graph.edge_links)
        if not links.size:
            links = np.zeros((0, 2), int)
        if links.ndim != 2 or links.shape[1] != 2 or links.dtype.kind not in "iuf":
            raise UserError(f"{name} has shape {links.shape}. It needs (edges, 2) whole numbers.")
        check_whole(links, name)
        if links.size and not 0 <= links.min() <= links.max() < nodes:
            raise UserError(
                f"{name} runs from {links.min()} to {links.max()}, but there are {nodes} nodes,"
                " counted from 0."
            )
        if not self.edges.parts:
            if np.size(() if graph.edges is None else graph.edges):
                raise UserError(f"{name_of(self.edges.path)} has values, but edge_space is None.")
        elif (count := self.edges.count(graph.edges)) != len(links):
            raise UserError(f"{name} has {len(links)} rows, for {count} edges.")
        return links


def lay_out_sets(path: Path, space: Space, critic_only: bool, room: Room) -> Sets:
    if isinstance(space, spaces.Sequence):
        elements = SetLayout(path, space.feature_space, room, is_edges=False)
        return Sets(path, space, critic_only, elements, None)
    assert isinstance(space, spaces.Graph)
    nodes = SetLayout((*path, "nodes"), space.node_space, room, is_edges=False)
    edges = SetLayout((*path, "edges"), space.edge_space, room, is_edges=True)
    return Sets(path, space, critic_only, nodes, edges)


def read_sets(structures: Iterable[Sets], observation: Any) -> Elements:
    return {name: found for each in structures for name, found in each.read(observation).items()}


def given_limits(max_entities: MaxEntities, sets: Sequence[SetLayout]) -> dict[str, int]:
    """Return what the setting says of these sets, by name. One number is not for edges."""
    if isinstance(max_entities, str):
        return {}
    if isinstance(max_entities, int):
        return {each.name: max_entities for each in sets if not each.is_edges}
    names, limits = [each.name for each in sets], {str(k): x for k, x in max_entities.items()}
    for name, limit in limits.items():
        if name not in names:
            raise UserError(f"max_entities names {name!r}. The sets are: {', '.join(names)}.")
        if not 0 < limit <= MOST_ELEMENTS:
            raise UserError(f"max_entities for {name} must be from 1 to {MOST_ELEMENTS:,}.")
    return limits


def padded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return rows of a field that were stored with less room, as rows of this shape."""
    if array.shape[1:] == shape:
        return array
    return np.pad(
        array, [(0, 0), *((0, a - b) for a, b in zip(shape, array.shape[1:], strict=True))]
    )


def is_one_value(space: Space, value: Any) -> bool:
    """Tell a value of the space from a list of them, by the nesting of its first part."""
    try:
        if isinstance(space, spaces.Graph):
            return hasattr(value, "nodes")
        if isinstance(space, spaces.Dict):
            return isinstance(value, Mapping)
        if isinstance(space, spaces.Tuple):
            return is_one_value(space[0], value[0])
        if not isinstance(space, spaces.Sequence):
            return as_array(value).shape == space.shape
        if isinstance(value, Mapping) or not len(value):
            return True
        path, leaf = next(leaves(space.feature_space))
        is_stacked = space.stack and isinstance(space.feature_space, spaces.Tuple)
        return is_one_value(leaf, pick(value, path)[0] if is_stacked else pick(value[0], path))
    except _MALFORMED:
        return False
