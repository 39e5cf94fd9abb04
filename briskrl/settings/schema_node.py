"""The schema as Hydra composes it, with defaults that can be told from equal values given later.

A config from `hydra.compose` carries no record of its overrides, so each default is flagged.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import AnyNode, DictConfig, OmegaConf

from briskrl.settings.key_paths import KeyPath, by_path, equal_paths

SCHEMA = "schema"
_FLAG = "briskrl_default"
_defaults: dict[str, Any] = {}


class _DefaultNode(AnyNode):
    """Loses its flag when it is assigned to. A merge replaces the whole node."""

    def _set_value(self, value: object, flags: dict[str, bool] | None = None) -> None:
        super()._set_value(value, flags)
        self._set_flag(_FLAG, None)

    def __deepcopy__(self, memo: dict[int, object]) -> "_DefaultNode":
        copied = _DefaultNode()
        self._deepcopy_impl(copied, memo)
        return copied


def store_schema(defaults: Mapping[str, Any]) -> None:
    """Let a defaults list name `schema`."""
    _defaults.update(defaults)
    ConfigStore.instance().store(name=SCHEMA, node=_flagged(defaults))


def _flagged(defaults: Mapping[str, Any]) -> DictConfig:
    config = OmegaConf.create({})
    for key, value in defaults.items():
        if not isinstance(value, dict | list):
            config[key] = _DefaultNode(value)._set_flag(_FLAG, True)
        elif isinstance(value, dict) and value:
            config[key] = _flagged(value)
        else:
            config[key] = OmegaConf.create(value, flags={_FLAG: True})
    return config


def untouched_defaults(cfg: object, settings: Mapping[str, Any]) -> set[KeyPath]:
    """Return the keys that only the schema has set. `settings` is `cfg` as plain containers."""
    at_default = equal_paths(by_path(settings), by_path(_defaults))
    if isinstance(cfg, DictConfig) and (flagged := set(_flagged_paths(cfg))):
        return at_default & flagged
    # A plain copy of a composed config has lost the flags, and has every key.
    return at_default if _defaults.keys() <= settings.keys() else set()


def _flagged_paths(config: DictConfig, prefix: KeyPath = ()) -> Iterator[KeyPath]:
    for key in config:
        node = config._get_child(key)
        assert node is not None and not isinstance(node, list)
        if node._get_node_flag(_FLAG):
            yield (*prefix, str(key))
        elif isinstance(node, DictConfig):
            yield from _flagged_paths(node, (*prefix, str(key)))
