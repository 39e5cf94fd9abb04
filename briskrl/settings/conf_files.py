"""Ask Hydra which files `conf/config.yaml` is composed of, and what each of them holds.

`hydra.compose` would do, but it needs `GlobalHydra`, which may be the user's, and it returns only
the merged result. So this module uses the loader behind it.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from briskrl.checkout import HOME
from briskrl.errors import UserError
from briskrl.settings.layers import nest
from briskrl.settings.limits import check_yaml
from briskrl.settings.schema_node import SCHEMA
from briskrl.settings.yaml_files import read_as_text, read_text

CONF = HOME / "conf"
PRIMARY = "config"


@dataclass(frozen=True)
class ConfFile:
    name: str  # `experiment/cartpole`
    group: str | None  # the group whose choice brought it in; None for a file of defaults
    settings: dict[str, Any]
    texts: dict[str, Any]  # the same, with each value as it was typed


_cache: dict[object, tuple[list[ConfFile], dict[Path, bytes]]] = {}


def conf_files(overrides: tuple[str, ...], config_dirs: tuple[str, ...] = ()) -> list[ConfFile]:
    """Return the files in Hydra's order, without the schema. They are shared: do not change them.

    Args:
        overrides: choices, such as `experiment=cartpole`.
        config_dirs: where Hydra searches after `conf/`.
    """
    key = overrides, config_dirs, frozenset(CONF.rglob("*.yaml"))
    if key not in _cache or _is_edited(_cache[key][1]):
        try:
            _cache[key] = _load(overrides, config_dirs)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            problem = str(error).partition("Config search path:")[0].strip()
            raise UserError(f"Cannot compose {CONF / PRIMARY}.yaml.\n{problem}") from None
    return _cache[key][0]


def merged(files: list[ConfFile]) -> dict[str, Any]:
    """Return what Hydra makes of these files together."""
    config = OmegaConf.merge({}, *(file.settings for file in files))
    return cast(dict[str, Any], OmegaConf.to_container(config))


def _is_edited(contents: dict[Path, bytes]) -> bool:
    return any(not path.exists() or path.read_bytes() != contents[path] for path in contents)


def _load(
    overrides: tuple[str, ...], config_dirs: tuple[str, ...]
) -> tuple[list[ConfFile], dict[Path, bytes]]:
    if not OmegaConf.has_resolver("now"):
        setup_globals()  # Hydra's resolvers, which the files may use
    for place in (CONF, *(Path(each.removeprefix("file://")) for each in config_dirs)):
        check_folder(place, overrides)
    search_path = create_config_search_path(str(CONF))
    for folder in config_dirs:
        search_path.prepend("command-line", folder, anchor=SearchPathQuery(provider="schema"))
    loader = ConfigLoaderImpl(search_path)
    parsed, repository = loader._parse_overrides_and_create_caching_repo(PRIMARY, list(overrides))
    entries = create_defaults_list(
        repository, PRIMARY, parsed, prepend_hydra=True, skip_missing=False
    ).defaults

    files, contents = [], {}
    for entry in entries:
        name = str(entry.config_path)
        if name == SCHEMA or name.startswith("hydra/"):
            continue
        loaded = repository.load_config(name)
        assert loaded is not None
        settings: Any = OmegaConf.to_container(loaded.config)
        texts = {}
        if loaded.path.startswith("file://"):
            path = Path(loaded.path.removeprefix("file://"), name.removesuffix(".yaml") + ".yaml")
            contents[path], texts = path.read_bytes(), read_as_text(path)
        if entry.package:
            settings, texts = nest({entry.package: settings}), nest({entry.package: texts})
        settings.pop("hydra", None)
        group = _group_of(entry, entries)
        files.append(ConfFile(name=name, group=group, settings=settings, texts=texts))
    return files, contents


def check_folder(folder: Path, overrides: Iterable[str]) -> None:
    """Hold the primary file, and those that the overrides choose, to the limits of any other."""
    choices = [each.lstrip("+").replace("'", "").partition("=") for each in overrides]
    names = [f"{group}/{name}" for group, _, listed in choices for name in listed.split(",")]
    for name in (PRIMARY, *names):
        if os.path.isfile(path := folder / f"{name}.yaml"):
            with suppress(yaml.YAMLError):  # Hydra says what is wrong with it
                check_yaml(read_text(path), str(path))


def _group_of(entry: ResultDefault, entries: list[ResultDefault]) -> str | None:
    for parent in entries:
        if parent.config_path == entry.parent and (group := _group_of(parent, entries)):
            return group
    return str(entry.config_path).rpartition("/")[0] or None
