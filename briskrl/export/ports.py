"""The named inputs and outputs of an exported policy."""

from typing import NamedTuple

import numpy as np

from briskrl.errors import UserError
from briskrl.spaces.layout import Layout
from briskrl.spaces.parts import Part
from briskrl.spaces.sets import SetLayout, Sets
from briskrl.spaces.tree import Path, Space, dotted, leaves

ACTION_MASK, STATE, EPISODE_START = "action_mask", "state", "episode_start"
NEXT_STATE, VALID = "next_state", "valid"


class Port(NamedTuple):
    """An input or an output.

    Attributes:
        shape: without the batch.
        space: of its values; for a set's part, of one element's.
        counts: the set whose elements its first axis runs over.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    space: Space | None = None
    counts: SetLayout | None = None


def _name(prefix: str, path: Path) -> str:
    return dotted((prefix, *path))


def name_of_part(part: Part) -> str:
    return _name("observation", (*part.within, *part.path))


def name_of_mask(elements: SetLayout) -> str:
    return _name("mask", elements.path)


def name_of_links(graph: Sets) -> str:
    return _name("observation", (*graph.path, "edge_links"))


def inputs_of(layout: Layout, state_size: int) -> list[Port]:
    observations, ports = layout.observations, []
    for part in (part for part in observations.parts if not part.critic_only):
        shape = (observations.text_length,) if part.field == "text" else part.space.shape or ()
        is_whole = part.field in ("index", "text")
        dtype = "int64" if is_whole else observations.fields[part.field][1].name
        ports.append(Port(name_of_part(part), shape, dtype, part.space))
    for structure in (each for each in observations.structures if not each.critic_only):
        for each in structure.sets:
            for part in each.parts:
                shape = (each.capacity, *(part.space.shape or ()))
                dtype = "int64" if part.field == "index" else "float32"
                ports.append(Port(name_of_part(part), shape, dtype, part.space, each))
            if each.is_edges:
                ports.append(
                    Port(name_of_links(structure), (each.capacity, 2), "int64", None, each)
                )
            ports.append(Port(name_of_mask(each), (each.capacity,), "bool", None, each))
    if layout.masked:
        chosen = layout.choosing.elements if layout.choosing else None
        ports.append(Port(ACTION_MASK, (layout.actions.logits,), "bool", None, chosen))
    if state_size:
        ports += [Port(STATE, (state_size,), "float32"), Port(EPISODE_START, (), "bool")]
    names = [each.name for each in ports]
    for name in (name for name in names if names.count(name) > 1):
        raise UserError(f"Two parts of the observation would be exported as {name}. Rename one.")
    return ports


def outputs_of(layout: Layout, state_size: int) -> list[Port]:
    ports = []
    for path, leaf in leaves(layout.actions.space):
        dtype = "float32" if np.dtype(leaf.dtype).kind == "f" else "int64"
        ports.append(Port(_name("action", path), leaf.shape or (), dtype, leaf))
    if state_size:
        ports.append(Port(NEXT_STATE, (state_size,), "float32"))
    return [*ports, Port(VALID, (), "bool")]
