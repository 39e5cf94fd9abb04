"""Lay `conf/`, a method's defaults, a user's file and the command line over one another."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import get_origin

from briskrl.errors import UserError, did_you_mean, notify
from briskrl.other_names import refuse_other_names
from briskrl.settings.composition import Composition
from briskrl.settings.layers import flatten, interpolate, merge, nest_by_name, referenced
from briskrl.settings.options import Option, is_text, is_text_list, name_of
from briskrl.settings.own_groups import OwnGroups
from briskrl.settings.presets import PRIMARY, Layer, check_choices, choices_of
from briskrl.settings.spellings import RENAMED, SWITCHES, Flat, respell
from briskrl.settings.stored_form import plain
from briskrl.settings.yaml_files import read_as_text, read_yaml

_MINIBATCHES = {"minibatch_size", "num_minibatches"}  # either replaces both


@dataclass(frozen=True)
class Settings:
    """Flat settings, resolved and checked one by one. The schema's defaults are not among them.

    Attributes:
        defaults: of `conf/config.yaml` and of the method. A loaded run's settings override them.
        chosen: of the groups, `config_file` and the command line. They override a loaded run's.
        given: the keys of `chosen`, less those from a group's default choice.
        of_experiment: the keys that only the experiment's preset gives.
    """

    defaults: Flat
    chosen: Flat
    given: frozenset[str]
    of_experiment: frozenset[str]


class Layering:
    """The layers of one call, under one schema.

    Args:
        added: the keys that a subclass's hooks name.

    Attributes:
        algorithm: the one that the user has named, also through an experiment.
        tuned_for: the one that the experiment names.
        default: that of `conf/config.yaml`.
    """

    def __init__(
        self,
        composition: Composition,
        options: Mapping[str, Option],
        added: Mapping[str, Parameter],
    ) -> None:
        self._composition, self._options, self._added = composition, options, added
        sections = {each.section for each in options.values()} - {""}
        self._own = OwnGroups(options, added, sections, groups=set(composition.own_groups))
        primary = composition.preset(PRIMARY)
        self._base, self._app = self._flat(primary), self._flat(composition.app)
        self._typed = self._flat(composition.typed)
        self._path: Path | None = options["config_file"].check(
            (self._base | self._app | self._typed).get("config_file")
        )
        file = _read_config_file(self._path) if self._path else Layer()
        self._file, users = self._flat(file), composition.app | file | composition.typed

        choices = {**primary.choices, **users.choices}
        self._chosen_groups = set(users.choices)
        experiment = self._preset("experiment", choices.get("experiment"))
        choices |= {k: x for k, x in experiment.choices.items() if k not in users.choices}
        self._presets = {
            group: self._flat(self._preset(group, choice))
            for group, choice in choices.items()
            if group != "algorithm"
        }
        self.tuned_for = _algorithm_in(experiment)
        named = [_algorithm_in(each) for each in (composition.typed, file, composition.app)]
        named += [self.tuned_for] if "experiment" in users.choices else []
        self.algorithm = next(filter(None, named), None)
        if "${" in str(self.algorithm):
            self.algorithm = self.peek("algorithm")["algorithm"]
        self.default = self.tuned_for or _algorithm_in(primary) or "ppo"

    def _preset(self, group: str, choice: str | None) -> Layer:
        return self._composition.preset(f"{group}/{choice}") if choice else Layer()

    def peek(self, *keys: str) -> Flat:
        """Return some of the settings, before the algorithm is known."""
        layers = self._base, *self._presets.values(), self._app, self._file, self._typed
        everything = _stack(layers)
        return self._resolve({k: everything[k] for k in keys if k in everything}, everything)

    def combine(
        self, algorithm: object, of_algorithm: Iterable[Layer], of_trainer: Iterable[Layer]
    ) -> Settings:
        """The defaults of a method win over an experiment that was tuned for another."""
        preset, own = (_stack(map(self._flat, each)) for each in (of_algorithm, of_trainer))
        hidden = own.keys() | (() if algorithm == self.tuned_for else preset.keys())
        if hidden & _MINIBATCHES:
            hidden |= _MINIBATCHES
        experiment = respell(self._presets.get("experiment", {}))
        presets = self._presets | {
            "experiment": {key: x for key, x in experiment.items() if key not in hidden}
        }
        typed, typed_choices = dict(self._typed), self._composition.typed.choices
        if "curriculum" in typed_choices:  # it sets the kind, over the file
            typed.setdefault("curriculum_kind", presets["curriculum"].get("curriculum_kind"))
        chosen_presets = [presets[group] for group in presets if group in self._chosen_groups]
        if {"algorithm", "experiment"} & typed_choices.keys():
            self._report_hidden(_stack([preset, *chosen_presets]))

        defaults, direct = [self._base, preset, own], [self._app, self._file, typed]
        everything = _stack([*defaults, *presets.values(), *direct]) | {"algorithm": algorithm}
        self._refuse_unknown(everything)
        resolved = self._resolve(_stack([*presets.values(), *direct]), everything)
        resolved["algorithm"] = algorithm
        given = _stack([*chosen_presets, *direct]).keys() | {"algorithm"}
        default_keys = _stack(defaults).keys() & everything.keys()
        return Settings(
            defaults=self._resolve({key: everything[key] for key in default_keys}, everything),
            chosen=resolved,
            given=frozenset(given & resolved.keys()),
            of_experiment=frozenset(presets["experiment"].keys() - _stack(direct) - {"algorithm"}),
        )

    def _flat(self, layer: Layer) -> Flat:
        layer = layer if "experiment" in self._added else layer.unwrapped()
        flat, as_typed = (flatten(each, self._options) for each in (layer.settings, layer.texts))
        for key, value in flat.items():
            declared = self._options.get(key) or self._added.get(key)
            if declared is None:
                continue
            kind = declared.annotation
            if value is None and key in self._options and get_origin(kind) in (dict, list):
                flat[key] = {} if get_origin(kind) is dict else []  # all its lines are comments
            elif key in as_typed and (is_text(kind) or is_text_list(kind)):
                flat[key] = _restore_text(value, as_typed[key])
        return self._own.spread(flat)

    def _refuse_unknown(self, settings: Flat) -> None:
        own, referred_to = self._own, self._composition.referred_to | referenced(settings)
        known = {*self._options, *self._added, *own.groups, *referred_to}
        unknown = [key for key in settings if key not in known]
        unknown = [key for key in unknown if settings[key] is not None or not choices_of(key)]
        refuse_other_names(unknown)
        names = [*(each.name for each in self._options.values()), *self._added, *RENAMED, *SWITCHES]
        if unknown:
            name = re.sub(rf"^({'|'.join(own.sections)})_", r"\1.", unknown[0])
            raise UserError(f"Unknown key {name}.{did_you_mean(name, names) or ' See --help.'}")
        references = " ".join([*re.findall(r"\$\{[^}]*", str(plain(settings))), *referred_to])
        for path in sorted(own.unknown):
            last = path.rpartition(".")[2]
            if not re.search(rf"\b{re.escape(last)}\b", references):
                refuse_other_names([last])
                raise UserError(
                    f"Unknown key {path}: no hook names {last} or {path.replace('.', '_')}."
                    f"{did_you_mean(last, names)}"
                )

    def _resolve(self, part: Flat, everything: Flat) -> Flat:
        options = self._options
        defaults = {key: each.default for key, each in options.items()}
        nested = nest_by_name(part, options), nest_by_name(defaults | everything, options)
        resolved = flatten(interpolate(*nested), options)
        return {
            key: options[key].check(resolved[key]) if key in options else resolved[key]
            for key in part
            if key in options or key in self._added
        }

    def _report_hidden(self, preset: Flat) -> None:
        hidden = [
            name_of(key, self._options)
            for key in (preset.keys() & self._file.keys()) - self._typed.keys()
            if self._file[key] != preset[key]
        ]
        if hidden:
            notify(f"{self._path} wins over the chosen preset in {', '.join(sorted(hidden))}.")


def _algorithm_in(layer: Layer) -> object:
    return layer.choices.get("algorithm") or layer.unwrapped().settings.get("algorithm")


def _read_config_file(path: Path) -> Layer:
    check_choices(settings := read_yaml(path))
    layer = Layer.split(settings, read_as_text(path))
    if layer.settings.get("config_file"):
        raise UserError(f"{path} has a config_file of its own. Put all settings in one file.")
    return layer


def _restore_text(value: object, text: object) -> object:
    if isinstance(value, list) and isinstance(text, list):
        return [_restore_text(*pair) for pair in zip(value, text, strict=True)]
    return text if isinstance(value, bool | int | float) else value


def _stack(layers: Iterable[Flat]) -> Flat:
    """Merge the layers, lowest first."""
    stacked: Flat = {}
    for layer in map(respell, layers):
        if layer.get("curriculum_tasks") and stacked.get("curriculum_kind") == "none":
            del stacked["curriculum_kind"]  # or the tasks would be ignored in silence
        if any(map(layer.get, _MINIBATCHES)):
            stacked |= dict.fromkeys(_MINIBATCHES)
        stacked = merge(stacked, layer)
    return stacked
