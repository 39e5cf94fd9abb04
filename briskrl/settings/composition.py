"""The settings given to the command line, `main` or `train`, in the form that `Layering` takes."""

import copy
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError

from briskrl.credentials import escape
from briskrl.errors import UserError
from briskrl.settings import hydra_job
from briskrl.settings.key_paths import KeyPath, by_path, equal_paths, without
from briskrl.settings.layers import nest
from briskrl.settings.limits import check_references, check_values
from briskrl.settings.presets import (
    CONF,
    PRIMARY,
    Layer,
    check_choices,
    choices_of,
    is_import_path,
    read_preset,
)
from briskrl.settings.resolvers import Masked
from briskrl.settings.schema_node import untouched_defaults
from briskrl.settings.stored_form import plain


@dataclass(frozen=True)
class Composition:
    """The user's settings, apart from all that the schema and `conf/` supply.

    Attributes:
        typed: the command line's, or the arguments of `train`. They win over `config_file`.
        app: those of the user's own Hydra app, or what its code changed. `config_file` wins.
        folders: where Hydra searches after `conf/`.
        composed: files by name, as far as they are still in the config that Hydra composed.
        log_dir: as far as it is known before the layers are combined.
        own_groups: the Hydra groups that are not briskrl's.
        referred_to: the names in references that have been resolved already.
    """

    typed: Layer
    app: Layer = field(default_factory=Layer)
    folders: tuple[Path, ...] = ()
    composed: dict[str, Layer] = field(default_factory=dict)
    log_dir: object = None
    own_groups: frozenset[str] = frozenset()
    referred_to: set[str] = field(default_factory=set)

    def preset(self, name: str) -> Layer:
        if name not in self.composed:
            self.composed[name] = read_preset(name, self.folders)
        return self.composed[name]


def from_keywords(settings: Mapping[str, object]) -> Composition:
    for key, value in settings.items():
        check_values(value, key)
    check_choices(settings)
    return Composition(typed=Layer.split(settings), log_dir=settings.get("log_dir"))


def from_config(cfg: DictConfig | Mapping[str, object]) -> Composition:
    """Trace each value of a composed config back to the layer that gave it."""
    container: Any = OmegaConf.to_container(cfg) if isinstance(cfg, DictConfig) else cfg
    settings = {key: value for key, value in container.items() if key != "hydra"}
    place, referred_to = "", set[str]()
    if isinstance(cfg, DictConfig) and cfg._get_parent() is not None:
        check_references(settings)
        place, referred_to = cfg._get_full_key(None), _names_in_references(settings)
        masked = Masked(plain(OmegaConf.to_container(cfg._get_root())), place)
        settings = masked.mark_secrets(_resolved_in_place(cfg, settings))
    values, job = by_path(settings), hydra_job.job_of(cfg)
    supplied = untouched_defaults(cfg, settings)
    typed, chosen = _typed(job, place) if job else (set(values), {})
    files, folders = {}, _folders(job) if job else ()
    if not job or _composes_conf(job):
        is_traced, choices = bool(job or supplied), dict(job.runtime.choices) if job else {}
    else:  # a user's app, which may have our presets on its search path
        is_traced = not place and any("briskrl.conf" in x.path for x in job.runtime.config_sources)
        choices = {group: x for group, x in job.runtime.choices.items() if choices_of(group)}
    if is_traced:
        files = _files(choices, folders)
        in_files = by_path(reduce(Layer.__or__, files.values()).settings)
        as_in_files = equal_paths(values, in_files)
        # A composed config is complete, so conf/ must add nothing to it.
        absent = (in_files.keys() - values.keys()) | (supplied - as_in_files)
        files = {k: replace(x, settings=without(x.settings, absent)) for k, x in files.items()}
        supplied |= as_in_files
        typed -= supplied & {("algorithm",)}
    chosen = {k: x for k, x in chosen.items() if is_traced and k in choices and _is_plain(k)}
    typed = typed & values.keys() if job else typed - supplied

    groups = {name.partition("@")[0] for name in job.runtime.choices} if job else set()
    groups = {name for name in groups if not (name.startswith("hydra/") or choices_of(name))}
    return Composition(
        typed=Layer.split(without(settings, values.keys() - typed)) | Layer(choices=chosen),
        app=Layer.split(without(settings, supplied | typed)),
        folders=folders,
        composed=files,
        log_dir=settings.get("log_dir"),
        own_groups=frozenset(name.rpartition("/")[2] for name in groups),
        referred_to=referred_to,
    )


def _files(choices: Mapping[str, str | None], folders: tuple[Path, ...]) -> dict[str, Layer]:
    """Return what Hydra has composed, in its order."""
    primary = read_preset(PRIMARY)
    ours = {group: choice for group, choice in choices.items() if group in primary.choices}
    files = {PRIMARY: primary | Layer(choices=ours)}
    for group, choice in {**primary.choices, **choices}.items():
        if group == "algorithm" and is_import_path(str(choice)):  # a class, with no file
            files[f"{group}/{choice}"] = Layer({group: choice})
        elif choice and not group.startswith("hydra/"):
            with suppress(UserError):  # then its values count as the app's
                files[f"{group}/{choice}"] = read_preset(f"{group}/{choice}", folders)
    return files


def _names_in_references(settings: Mapping[str, Any]) -> set[str]:
    references = re.findall(r"\$\{[^}]*", str(plain(settings)))
    return {name for each in references for name in re.findall(r"\w+", each)}


def _resolved_in_place(node: Any, value: Any) -> Any:
    """Resolve a part of a larger config, whose references may lead out of it.

    One that does not resolve there is left as it is, since it may name one of briskrl's keys.
    """
    resolved = copy.copy(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            resolved[key] = _resolved_in_place(node[key], item)
        elif isinstance(item, str) and "${" in item:
            with suppress(InterpolationKeyError):
                found = node[key]
                is_node = OmegaConf.is_config(found)
                resolved[key] = escape(
                    OmegaConf.to_container(found, resolve=True) if is_node else found
                )
    return resolved


def _composes_conf(job: HydraConf) -> bool:
    folders = [Path(each.path) for each in job.runtime.config_sources if each.provider == "main"]
    is_primary = str(job.job.config_name).removesuffix(".yaml") == PRIMARY
    return is_primary and any(folder.resolve() == CONF.resolve() for folder in folders)


def _folders(job: HydraConf) -> tuple[Path, ...]:
    return tuple(Path(each.path) for each in job.runtime.config_sources if each.schema == "file")


def _is_plain(group: str) -> bool:
    return group != "sweep" and "@" not in group


def _typed(job: HydraConf, place: str) -> tuple[set[KeyPath], dict[str, str | None]]:
    """Return the paths that the overrides name, with every beginning of one, and their choices.

    Args:
        place: where the settings lie in the job's config, such as "rl".
    """
    paths: set[KeyPath] = set()
    choices = {}
    for override in OverridesParser.create().parse_overrides(list(job.overrides.task)):
        key, value = override.key_or_group, override.value()
        if key in job.runtime.choices and not isinstance(value, dict):
            choices[key] = None if override.is_delete() else job.runtime.choices[key]
            paths |= {(key,), (key, "kind")}
        elif not override.is_delete():
            for path in by_path(nest({key.removeprefix(f"{place}."): value})):
                paths |= {path[:length] for length in range(1, len(path) + 1)}
    return paths, choices
