"""Refuse settings that a few lines make enormous, before anything expands them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

import yaml

from briskrl.errors import UserError

DEEPEST = 32
MOST_VALUES = 200_000  # of a file, with its aliases and references written out


def check_nesting(text: str, where: str) -> None:
    """Check a value of the command line."""
    steps = (1 if mark in "[{(" else -1 for mark in re.findall(r"[][{}()]", text))
    if max(accumulate(steps), default=0) > DEEPEST:
        raise _too_deep(where)


def _too_deep(where: str) -> UserError:
    return UserError(f"{where} is nested deeper than the limit of {DEEPEST}, or holds itself.")


def _too_large(where: str, what: str) -> UserError:
    return UserError(
        f"With {what} written out, {where} is over the limit of {MOST_VALUES:,} values."
    )


@dataclass
class _Node:
    anchor: str | None
    size: int = 1
    depth: int = 0


def check_yaml(text: str, where: str) -> None:
    """Check a file by its parser events, expanding no alias. Bad syntax raises `YAMLError`."""
    anchored: dict[str, _Node] = {}
    open_nodes = [_Node(None)]
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            node = _Node(event.anchor, depth=1)
        elif isinstance(event, yaml.CollectionEndEvent):
            node = open_nodes.pop()
        elif isinstance(event, yaml.ScalarEvent):
            node = _Node(event.anchor)
        elif isinstance(event, yaml.AliasEvent):
            if any(each.anchor == event.anchor for each in open_nodes):
                raise _too_deep(where)
            node = anchored.get(str(event.anchor), _Node(None))
        else:
            continue
        if len(open_nodes) - 1 + node.depth > DEEPEST:
            raise _too_deep(where)
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append(node)
            continue
        if node.anchor:
            anchored[node.anchor] = node
        parent = open_nodes[-1]
        parent.size, parent.depth = parent.size + node.size, max(parent.depth, node.depth + 1)
        if parent.size > MOST_VALUES:
            raise _too_large(where, "its aliases")


def check_values(value: object, where: str) -> None:
    """Check settings that were given in Python, where one list may stand in many places."""
    waiting, count = [(value, 0)], 0
    while waiting:
        item, depth = waiting.pop()
        count += 1
        if depth > DEEPEST:
            raise _too_deep(where)
        if count > 10 * MOST_VALUES:
            raise UserError(f"{where} is over the limit of {10 * MOST_VALUES:,} values.")
        waiting += [(child, depth + 1) for _, child in _children(item)]


def _children(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        yield from ((str(key), item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((str(position), item) for position, item in enumerate(value))


def check_references(settings: Mapping[str, object]) -> None:
    """Count the values that resolving each `${...}` would visit. OmegaConf reports a cycle."""
    nodes: dict[tuple[str, ...], object] = {}
    sizes: dict[tuple[str, ...], int] = {}

    def index(path: tuple[str, ...], value: object) -> None:
        nodes[path] = value
        for key, child in _children(value):
            index((*path, key), child)

    def size(path: tuple[str, ...], depth: int) -> int:
        if path not in sizes:
            if depth > 2 * DEEPEST:
                raise _too_deep(f"The reference to {'.'.join(path)}")
            sizes[path], value = 1, nodes.get(path)
            parts = [(*path, key) for key, _ in _children(value)]
            parts += _targets(value, path) if isinstance(value, str) else []
            sizes[path] += sum(size(part, depth + 1) for part in parts)
            if sizes[path] > MOST_VALUES:
                raise _too_large(".".join(path) or "the config", "its references")
        return sizes[path]

    index((), settings)
    size((), 0)


def _targets(text: str, path: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return the paths that the text refers to. Leading dots go up from its own."""
    return [
        (*(path[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", name))
        for dots, name in re.findall(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}", text)
    ]
