"""Merge layers of settings, and resolve `${...}` in the result."""

import re
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from briskrl.errors import UserError
from briskrl.settings.limits import check_references
from briskrl.settings.options import Option, name_of
from briskrl.settings.resolvers import Masked
from briskrl.settings.stored_form import plain


def merge(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Lay one mapping over another. Mappings merge by key, and other values are replaced."""
    merged = dict(lower)
    for key, value in upper.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        if both and value is not merged[key] and "_target_" not in value:
            merged[key] = merge(merged[key], value)
        else:
            merged[key] = value
    return merged


def nest(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turn each key such as `env_kwargs.size` into nested mappings."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        first, *inner = key.split(".")
        for name in reversed(inner):
            value = {name: value}
        nested = merge(nested, {first: value})
    return nested


def flatten(settings: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    """Turn `schedule.learning_rate` into `schedule_learning_rate`. Other mappings stay whole."""
    sections = {each.section for each in options.values()}
    # A section whose lines are all comments reads as null.
    filled = {k: v for k, v in settings.items() if k not in sections or v is not None}
    flat = {}
    for key, value in nest(filled).items():
        if key not in sections:
            flat[key] = value
        elif isinstance(value, Mapping):
            flat |= {f"{key}_{inner}": item for inner, item in value.items()}
        else:
            inner = ", ".join(each.name for each in options.values() if each.section == key)
            raise UserError(
                f"{key}={value} is a section, not a key. Its keys: {inner}. If a hook has an option"
                " of that name, rename it."
            )
    return flat


def nest_by_name(flat: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    """Turn flat keys, such as `schedule_learning_rate`, back into their sections."""
    return nest({name_of(key, options): flat[key] for key in flat})


def referenced(settings: Mapping[str, Any]) -> set[str]:
    """Return the top-level keys that some `${...}` names."""
    return set(re.findall(r"\$\{\s*\.*(\w+)[\s.\[}]", str(plain(settings))))


def interpolate(settings: dict[str, Any], within: dict[str, Any] | None = None) -> dict[str, Any]:
    """Resolve each `${...}`, and leave all other values the very objects that they are.

    Text that may be a secret becomes a `Secret`.

    Args:
        within: all the settings that may be referred to, if `settings` is only a part of them.
    """
    if "${" not in str(plain(settings)):
        return settings

    def fill(value: Any, resolved: Any) -> Any:
        if type(value) is dict:
            return {key: fill(item, resolved[plain(key)]) for key, item in value.items()}
        if type(value) is list:
            return [fill(*pair) for pair in zip(value, resolved, strict=True)]
        return resolved if type(value) is str else value

    everything = plain(settings if within is None else within)
    check_references(everything)
    try:
        whole = OmegaConf.create(everything)
        resolved = {
            key: OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
            for key in map(plain, settings)
            for node in ["???" if OmegaConf.is_missing(whole, key) else whole[key]]
        }
        return fill(settings, Masked(everything).mark_secrets(resolved))
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None


def leaves(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Invert `nest`. NaN becomes text, so that it equals itself."""
    found: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            found |= leaves(value, f"{prefix}{key}.")
        else:
            found[f"{prefix}{key}"] = value if value == value else "nan"
    return found
