"""Walk nested spaces, and describe them as plain data for a checkpoint."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from briskrl.errors import UserError

DEEPEST = 32
Path = tuple[str | int, ...]
Space = spaces.Space[Any]


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    """Yield each space that is neither a Dict nor a Tuple, with the keys that lead to it."""
    if len(path) > DEEPEST:
        raise UserError(f"A space is nested deeper than the limit of {DEEPEST}.")
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from leaves(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for position, child in enumerate(space.spaces):
            yield from leaves(child, (*path, position))
    else:
        yield path, space


def pick(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def assemble(space: Space, values: Iterator[Any]) -> Any:
    """Nest one value per leaf as the space is nested."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(child, values) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(child, values) for child in space.spaces)
    return next(values)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def undeclared_keys(space: Space, value: object) -> list[str]:
    """Return the dotted keys that a value has, and a Dict in its space lacks."""
    if isinstance(space, spaces.Sequence) and isinstance(value, Mapping | Sequence):
        elements = [value] if isinstance(value, Mapping) else value
        return [key for each in elements[:1] for key in undeclared_keys(space.feature_space, each)]
    if isinstance(space, spaces.Graph):
        parts = {"nodes": space.node_space, "edges": space.edge_space}
        return [
            f"{name}.{key}"
            for name, part in parts.items()
            if part is not None
            for key in undeclared_keys(part, getattr(value, name, None))
        ]
    if isinstance(space, spaces.Tuple) and isinstance(value, Sequence):
        children = enumerate(zip(space.spaces, value, strict=False))
        return [f"{place}.{key}" for place, pair in children for key in undeclared_keys(*pair)]
    if not (isinstance(space, spaces.Dict) and isinstance(value, Mapping)):
        return []
    found = [str(key) for key in value if key not in space.spaces]
    for key, child in space.spaces.items():
        found += [f"{key}.{each}" for each in undeclared_keys(child, value.get(key))]
    return found


def choices(space: Space) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the flat counts and lowest values of a Discrete or MultiDiscrete space."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.n], np.int64), np.array([space.start], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.astype(np.int64).ravel(), space.start.astype(np.int64).ravel()
    return None


def is_text(space: Space) -> bool:
    """Whether it holds strings, as Gymnasium's Text and MiniGrid's MissionSpace do."""
    return space.dtype is not None and space.dtype.kind == "U"


def describe(space: Space) -> dict[str, Any]:
    """Describe a space with strings, numbers and arrays alone."""
    if isinstance(space, spaces.Dict):
        children = {key: describe(child) for key, child in space.spaces.items()}
        return {"type": "Dict", "spaces": children}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe(child) for child in space.spaces]}
    if isinstance(space, spaces.Sequence):
        return {"type": "Sequence", "space": describe(space.feature_space), "stack": space.stack}
    if isinstance(space, spaces.Graph):
        edges = None if space.edge_space is None else describe(space.edge_space)
        return {"type": "Graph", "nodes": describe(space.node_space), "edges": edges}
    dtype = str(space.dtype)
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": space.low, "high": space.high, "dtype": dtype}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start, "dtype": dtype}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    return {"type": "Other", "dtype": "str"} if is_text(space) else {"type": "Other"}


def rebuild(description: dict[str, Any]) -> Space:
    """Invert `describe`. Text, and what cannot be encoded, come back as a bare Space."""
    arguments = dict(description)
    kind = arguments.pop("type")
    if kind == "Dict":  # pairs keep their order, where a dict would be sorted
        return spaces.Dict([(key, rebuild(child)) for key, child in arguments["spaces"].items()])
    if kind == "Tuple":
        return spaces.Tuple([rebuild(child) for child in arguments["spaces"]])
    if kind == "Sequence":
        return spaces.Sequence(rebuild(arguments["space"]), stack=arguments["stack"])
    if kind == "Graph":
        nodes, edges = arguments["nodes"], arguments["edges"]
        return spaces.Graph(rebuild(nodes), edges and rebuild(edges))
    if kind == "Discrete" and "dtype" not in inspect.signature(spaces.Discrete).parameters:
        del arguments["dtype"]  # before Gymnasium 1.2.1 it is always int64
    types: dict[str, type[Space]] = {
        "Box": spaces.Box,
        "Discrete": spaces.Discrete,
        "MultiDiscrete": spaces.MultiDiscrete,
        "MultiBinary": spaces.MultiBinary,
    }
    return types.get(kind, spaces.Space)(**arguments)


def comparison_key(space: Space, is_action: bool) -> list[object]:
    """Return the properties that two environments' spaces must share. Text spaces may differ."""
    found: list[object] = []
    for path, leaf in leaves(space):
        inner = (getattr(leaf, x, None) for x in ("feature_space", "node_space", "edge_space"))
        found += [(path, comparison_key(each, is_action)) for each in inner if each is not None]
        bounds = [getattr(leaf, name, None) for name in ("low", "high") if is_action]
        arrays: list[Any] = [*(choices(leaf) or ()), *bounds]
        if leaf.shape is not None:
            is_bytes = leaf.dtype == np.uint8 and not is_action
            found.append((path, leaf.shape, is_bytes, [np.ravel(a).tolist() for a in arrays]))
    return found
