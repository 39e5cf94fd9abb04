"""Address the values in nested settings, to compare them and to sort them into layers."""

from collections.abc import Collection, Mapping
from typing import Any

from briskrl.settings.stored_form import plain

KeyPath = tuple[str, ...]  # ("schedule", "learning_rate")


def by_path(settings: Mapping[Any, object], prefix: KeyPath = ()) -> dict[KeyPath, object]:
    """Return the innermost values. A list, or an empty mapping, is one value."""
    found: dict[KeyPath, object] = {}
    for key, value in settings.items():
        path = (*prefix, str(key))
        if isinstance(value, dict) and value:
            found |= by_path(value, path)
        else:
            found[path] = value
    return found


def equal_paths(first: Mapping[KeyPath, object], second: Mapping[KeyPath, object]) -> set[KeyPath]:
    """Return the paths at which both have the same value, of the same type."""
    return {
        path
        for path in first.keys() & second.keys()
        if type(first[path]) is type(second[path]) and plain(first[path]) == plain(second[path])
    }


def without(settings: Mapping[str, Any], paths: Collection[KeyPath]) -> dict[str, Any]:
    """Leave out these values, and the mappings that they leave empty."""
    kept = {}
    for key, value in settings.items():
        inner = {path[1:] for path in paths if path[0] == str(key)}
        if () in inner:
            continue
        if not inner or not isinstance(value, dict):
            kept[key] = value
        elif rest := without(value, inner):
            kept[key] = rest
    return kept
