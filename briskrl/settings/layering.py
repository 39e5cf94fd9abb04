"""Lay `conf/`, a user's file and the command line over one another."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import Any, get_origin

from briskrl.errors import UserError, did_you_mean, notify
from briskrl.settings.composition import Composition, Layer
from briskrl.settings.conf_files import ConfFile
from briskrl.settings.groups import check_choices, choices_of
from briskrl.settings.layers import interpolate, merge, nest_by_name, referenced
from briskrl.settings.options import Option, is_text, is_text_list
from briskrl.settings.other_names import refuse_other_names
from briskrl.settings.own_groups import OwnGroups
from briskrl.settings.spellings import RENAMED, SWITCHES, Flat, respell
from briskrl.settings.yaml_files import plain, read_as_text, read_yaml


@dataclass(frozen=True)
class Settings:
    """Flat settings, resolved and checked one by one. The schema's defaults are not among them.

    Attributes:
        defaults: the keys of `conf/config.yaml`. A loaded run's settings override them.
        chosen: the keys of the groups, of `config_file` and of the command line. They override
            a loaded run's settings.
        given: the keys that the user gave: `chosen`, less those from a group's default choice,
            and those that only the algorithm's preset gives.
        of_algorithm: the keys that only the algorithm's preset gives, except `algorithm` itself.
            A loaded run's settings override them.
        of_experiment: the keys that only the experiment's preset gives.
    """

    defaults: Flat
    chosen: Flat
    given: frozenset[str]
    of_algorithm: frozenset[str]
    of_experiment: frozenset[str]


@dataclass(frozen=True)
class Layering:
    """Combines settings under one schema.

    Attributes:
        added: the keys that a subclass's hooks name.
    """

    options: Mapping[str, Option]
    flatten: Callable[[Mapping[str, Any]], Flat]
    added: Mapping[str, Parameter]

    def combine(self, composition: Composition) -> Settings:
        sections = {
            each.name.partition(".")[0] for each in self.options.values() if "." in each.name
        }
        own = OwnGroups(self.options, self.added, sections, groups=set(composition.own_groups))
        app = own.spread(self._flat(composition.app.settings))
        typed = own.spread(self._flat(composition.typed.settings))
        path = self._find_config_file(composition, app | typed)
        config_file, file = self._read_config_file(path) if path else (Layer(), {})
        file = own.spread(file)

        groups = {*composition.app.choices, *config_file.choices, *composition.typed.choices}
        defaults, presets, chosen_presets = [], [], []
        labels: Flat = {}  # a typed `curriculum=none` also sets curriculum.kind, over the file
        by_group: dict[str, Flat] = {"algorithm": {}, "experiment": {}}
        for each in self._in_order(composition, config_file):
            layer = own.spread(self._flat(each.settings, each.texts))
            if each.group in by_group:
                by_group[each.group] = by_group[each.group] | layer
            if each.group is None:
                defaults.append(layer)
                continue
            presets.append(layer)
            if each.group in groups:
                chosen_presets.append(layer)
            if each.group in composition.typed.choices:
                labels |= {
                    k: v for k, v in layer.items() if k in (each.group, f"{each.group}_kind")
                }
        typed = labels | typed
        if path and {"algorithm", "experiment"} & composition.typed.choices.keys():
            _report_hidden(path, _stack(chosen_presets), file, typed, self.options)

        chosen = _stack([*presets, app, file, typed])
        everything = _stack([*defaults, *presets, app, file, typed])
        self._refuse_unknown(everything, own, composition.referred_to)
        default_keys = _stack(defaults).keys()
        direct = _stack([app, file, typed]).keys() | {"algorithm"}
        of_experiment = by_group["experiment"].keys() - direct
        of_algorithm = by_group["algorithm"].keys() - direct - of_experiment
        given = _stack([*chosen_presets, app, file, typed]).keys() - of_algorithm
        resolved = self._resolve(chosen, everything)
        return Settings(
            defaults=self._resolve(
                {key: value for key, value in everything.items() if key in default_keys}, everything
            ),
            chosen=resolved,
            given=frozenset(given & resolved.keys()),
            of_algorithm=frozenset(of_algorithm),
            of_experiment=frozenset(of_experiment),
        )

    def _in_order(self, composition: Composition, config_file: Layer) -> list[ConfFile]:
        """Return the files of `conf/`. An experiment overrides the algorithm that it names."""
        files = composition.conf_files(config_file)
        experiments = [each for each in files if each.group == "experiment"]
        named = _stack(self._flat(each.settings) for each in experiments).get("algorithm")
        if named not in choices_of("algorithm"):
            return files
        if "algorithm" not in {
            *composition.app.choices,
            *config_file.choices,
            *composition.typed.choices,
        }:
            files = composition.with_algorithm(str(named)).conf_files(config_file)
        presets = [each for each in files if each.group == "algorithm"]
        if not presets or self._flat(presets[-1].settings).get("algorithm") != named:
            return files
        return sorted(files, key=lambda each: {None: 0, "algorithm": 1}.get(each.group, 2))

    def _find_config_file(self, composition: Composition, given: Flat) -> Path | None:
        if "config_file" not in given:
            files = composition.conf_files(Layer())
            given = _stack(self._flat(each.settings, each.texts) for each in files)
        path: Path | None = self.options["config_file"].check(given.get("config_file"))
        return path

    def _read_config_file(self, path: Path) -> tuple[Layer, Flat]:
        settings = read_yaml(path)
        check_choices(settings)
        layer = Layer.split(settings)
        texts = read_as_text(path)
        flat = self._flat(layer.settings, {key: texts.get(key) for key in layer.settings})
        if flat.get("config_file"):
            raise UserError(f"{path} has a config_file of its own. Put all settings in one file.")
        return layer, flat

    def _flat(self, settings: Mapping[str, Any], texts: Mapping[str, Any] | None = None) -> Flat:
        """Flatten one layer. `texts` is its YAML file as typed, for the keys that take text."""
        flat = self.flatten(self._unwrap_presets(settings))
        as_typed = self.flatten(self._unwrap_presets(texts or {}))
        for key, value in flat.items():
            declared = self.options.get(key) or self.added.get(key)
            if declared is None:
                continue
            kind = declared.annotation
            if value is None and key in self.options and get_origin(kind) in (dict, list):
                flat[key] = {} if get_origin(kind) is dict else []  # all its lines are comments
            elif key in as_typed and (is_text(kind) or is_text_list(kind)):
                flat[key] = _restore_text(value, as_typed[key])
        return flat

    def _unwrap_presets(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """Hydra nests a preset under its group if `# @package` is missing, or behind a BOM."""
        for group in ("experiment", "algorithm"):
            if isinstance(settings.get(group), dict) and group not in self.added:
                rest = {key: value for key, value in settings.items() if key != group}
                settings = merge(settings[group], rest)
        return settings

    def _refuse_unknown(self, settings: Flat, own: OwnGroups, referred_to: set[str]) -> None:
        referred_to = referred_to | referenced(settings)
        known = {*self.options, *self.added, *own.groups, *referred_to}
        unknown = [key for key in settings if key not in known]
        unknown = [key for key in unknown if settings[key] is not None or not choices_of(key)]
        refuse_other_names(unknown)
        names = [each.name for each in self.options.values()] + [*self.added, *RENAMED, *SWITCHES]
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
        options = self.options
        defaults = {key: each.default for key, each in options.items()}
        resolved = self.flatten(
            interpolate(nest_by_name(part, options), nest_by_name(defaults | everything, options))
        )
        return {
            key: options[key].check(resolved[key]) if key in options else resolved[key]
            for key in part
            if key in options or key in self.added
        }


def _restore_text(value: object, text: object) -> object:
    if isinstance(value, list) and isinstance(text, list):
        return [_restore_text(*pair) for pair in zip(value, text, strict=True)]
    return text if isinstance(value, bool | int | float) else value


def _report_hidden(
    path: Path, preset: Flat, file: Flat, typed: Flat, options: Mapping[str, Option]
) -> None:
    hidden = [
        options[key].name if key in options else key
        for key in (preset.keys() & file.keys()) - typed.keys()
        if file[key] != preset[key]
    ]
    if hidden:
        notify(f"{path} wins over the chosen preset in {', '.join(sorted(hidden))}.")


def _stack(layers: Iterable[Flat]) -> Flat:
    """Merge the layers, lowest first."""
    stacked: Flat = {}
    for layer in map(respell, layers):
        if layer.get("curriculum_tasks") and stacked.get("curriculum_kind") == "none":
            del stacked["curriculum_kind"]  # or the tasks would be ignored in silence
        if layer.get("minibatch_size") or layer.get("num_minibatches"):
            stacked |= {"minibatch_size": None, "num_minibatches": None}  # one replaces both
        stacked = merge(stacked, layer)
    return stacked
