"""Combine the presets, a user's file and the command line into the settings that were chosen."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from briskrl.errors import UserError, did_you_mean, notify
from briskrl.settings.composition import Composition
from briskrl.settings.groups import with_groups
from briskrl.settings.layers import interpolate, merge, nest, referenced, select
from briskrl.settings.options import Option
from briskrl.settings.yaml_files import read_yaml

Flat = dict[str, Any]
# Other spellings, and the key that each stands for.
_RENAMED = {"num_processes": "num_envs", "train_steps": "rollout_steps"}
_SWITCHES = {"cuda": "device", "synchronous": "num_workers"}


@dataclass(frozen=True)
class Layering:
    """Combines settings under one schema.

    Attributes:
        added: the keys that a subclass's hooks name.
    """

    options: Mapping[str, Option]
    flatten: Callable[[Mapping[str, Any]], Flat]
    added: Collection[str]

    def combine(self, composition: Composition) -> Flat:
        """Return the settings that the user chose, flat, resolved and checked one by one."""
        chosen: Flat = {}
        for layer in map(_respell, self._layers(*composition)):
            if layer.get("curriculum_tasks") and chosen.get("curriculum_kind") == "none":
                del chosen["curriculum_kind"]  # or the tasks would be ignored in silence
            if layer.get("minibatch_size") or layer.get("num_minibatches"):
                chosen |= {"minibatch_size": None, "num_minibatches": None}  # one replaces both
            chosen = merge(chosen, layer)
        return self._resolve(chosen)

    def _layers(self, composed: Mapping[str, Any], typed: Collection[str] | None) -> list[Flat]:
        changed = {k: v for k, v in self.flatten(composed).items() if not self._is_default(k, v)}
        top = changed if typed is None else self.flatten(select(nest(composed), typed))
        under = {k: v for k, v in changed.items() if k not in top or isinstance(v, dict)}
        path = self.options["config_file"].check(changed.get("config_file"))
        file = self.flatten(with_groups(read_yaml(path))[0]) if path else {}
        if file.get("config_file"):
            raise UserError(f"{path} has a config_file of its own. Put all settings in one file.")
        hidden = [
            key for key in under.keys() - top.keys() if file.get(key, under[key]) != under[key]
        ]
        if hidden and {"algorithm.kind", "experiment.kind"} & {*(typed or ())}:
            notify(f"{path} wins over the chosen preset in {', '.join(sorted(hidden))}.")
        return [under, file, top]

    def _is_default(self, key: str, value: Any) -> bool:
        option = self.options.get(key)
        return bool(option and type(value) is type(option.default) and value == option.default)

    def _resolve(self, chosen: Flat) -> Flat:
        options, known = self.options, {*self.options, *self.added}
        for key in chosen.keys() - known - referenced(chosen):
            names = [*(each.name for each in options.values()), *self.added, *_RENAMED, *_SWITCHES]
            sections = "|".join({name.partition(".")[0] for name in names if "." in name})
            name = re.sub(rf"^({sections})_", r"\1.", key)
            raise UserError(f"Unknown key {name}.{did_you_mean(name, names) or ' See --help.'}")
        dotted = {each.name: each.default for each in options.values()}
        dotted |= {options[key].name if key in options else key: chosen[key] for key in chosen}
        resolved = self.flatten(interpolate(nest(dotted)))
        return {
            key: options[key].check(resolved[key]) if key in options else resolved[key]
            for key in chosen
            if key in known
        }


def _respell(layer: Flat) -> Flat:
    layer = dict(layer)
    for other, key in (_RENAMED | _SWITCHES).items():
        if (value := layer.pop(other, None)) is None:
            continue
        if other in _SWITCHES and not isinstance(value, bool):
            raise UserError(f"{other}={value!r} must be true or false.")
        if other == "cuda":
            value = "cuda" if value and torch.cuda.is_available() else "cpu"
        elif other == "synchronous":
            value = 0 if value else layer.get(key, "auto")
        if layer.setdefault(key, value) != value:
            raise UserError(f"{other} is another spelling of {key}, and they disagree. Give one.")
    return layer
