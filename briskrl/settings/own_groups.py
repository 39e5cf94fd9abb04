"""A user's own nested settings, such as `net: {width: 64}` from a Hydra group of theirs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from briskrl.errors import UserError
from briskrl.settings.key_paths import by_path


@dataclass
class OwnGroups:
    """Sends `net.width` to the option `net_width`, or else `width`, unless a hook names `net`.

    A mapping is a group if Hydra composed it as one, or if an added option takes a key of it.
    Otherwise a misspelt section would set whichever keys share its inner names.

    Attributes:
        keys, added: the schema's flat keys, and the trainer's own.
        groups: it gains each one that is found.
        unknown: the dotted keys that no option has taken.
    """

    keys: Collection[str]
    added: Collection[str]
    sections: Collection[str]
    groups: set[str]
    unknown: set[str] = field(default_factory=set)

    def spread(self, layer: dict[str, Any]) -> dict[str, Any]:
        """Return a flat layer with the groups' values under their options' names too."""
        spread = dict(layer)
        for key, value in layer.items():
            if key in self.added:
                continue
            if key == "env" and isinstance(value, dict) and "_target_" in value:
                arguments = {name: item for name, item in value.items() if name != "_target_"}
                spread |= {
                    "env": _as_path(value["_target_"]),
                    "env_kwargs": arguments | layer.get("env_kwargs", {}),
                }
            elif isinstance(value, dict) and (key not in self.keys or key == "env"):
                self._spread_group(key, value, spread)
            elif key not in self.keys:
                section, _, inner = key.partition("_")
                if section in self.sections and inner in self.added:
                    _set(spread, inner, spread.pop(key), f"{section}.{inner}")
        return spread

    def _spread_group(self, group: str, settings: Mapping[str, Any], layer: dict[str, Any]) -> None:
        found: dict[tuple[str, ...], tuple[str, object]] = {}
        self._match((group,), settings, found)
        if group not in self.groups and not any(key in self.added for key, _ in found.values()):
            return
        self.groups.add(group)
        if is_env := group == "env":
            del layer[group]
        for path, (key, value) in found.items():
            is_reference = isinstance(value, str) and "${" in value and not is_env
            dotted = ".".join(path)  # a relative reference must be resolved where it stands
            _set(layer, key, f"${{{dotted}}}" if is_reference else value, dotted)
        for path in by_path(settings, (group,)):
            if not any(path[:length] in found for length in range(len(path) + 1)):
                self.unknown.add(".".join(path))

    def _match(
        self,
        prefix: tuple[str, ...],
        settings: Mapping[str, Any],
        found: dict[tuple[str, ...], tuple[str, object]],
    ) -> None:
        for name, value in settings.items():
            path = (*prefix, str(name))
            joined = ["_".join(path[start:]) for start in range(len(path))]
            options = [key for key in joined if key in self.added]
            if path != ("env", "name"):  # which would hardly mean the run's name
                options += [key for key in joined if key in self.keys]
            if options:
                found[path] = options[0], value
            elif isinstance(value, dict):
                self._match(path, value, found)


def _as_path(target: object) -> object:
    return (
        ":".join(target.rsplit(".", 1)) if isinstance(target, str) and ":" not in target else target
    )


def _set(layer: dict[str, Any], key: str, value: object, source: str) -> None:
    if layer.setdefault(key, value) != value and layer[key] != f"${{{source}}}":
        raise UserError(
            f"{source} sets {key}, which is also {layer[key]!r}, by your own config or by a preset"
            " in its defaults list. Give it once, or name it in your hook as"
            f" {source.replace('.', '_')}."
        )
