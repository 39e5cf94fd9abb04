"""The settings of an earlier run: those to inherit from it, and those that must not change."""

import copy
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from briskrl.errors import UserError, notify
from briskrl.releases import LATER_KEYS
from briskrl.settings.layers import interpolate, leaves, merge, nest
from briskrl.settings.yaml_files import plain, read_yaml
from briskrl.state import State
from briskrl.storage.checkpoints import Checkpoint
from briskrl.storage.folder import CONFIG, checkpoints_in
from briskrl.storage.sources import CheckpointReader

# The characters that mark an import path or a Python object in these keys. Only the top-level key
# is checked, since an older trainer or an environment may have an argument of the same name.
_LATER_IMPORTS = {"self_play_opponent": ":<", "reward_model": ":<."}


def continues_run(settings: Mapping[str, Any]) -> bool:
    """Whether they train in a `log_dir` that holds a checkpoint."""
    log_dir = settings.get("log_dir")
    return settings.get("mode", "train") == "train" and bool(log_dir and checkpoints_in(log_dir))


def saved_settings(state: State, claimed: Collection[str]) -> dict[str, Any]:
    """Return a checkpoint's settings, for a trainer to which the `claimed` keys are its own.

    A later key that the run lacked, or had as an option of its own, gets its old behaviour.
    """
    saved, record = dict(state["settings"]), state["provenance"]
    # With no record the run is of the first release, where such a name could only be an option.
    its_own = record.get("own_options", saved)
    for key, old in LATER_KEYS.items():
        if key in claimed and key not in its_own:
            saved.pop(key, None)
        elif key not in claimed and (key in its_own or key not in saved):
            saved[key] = old
    return saved


def with_inherited(
    defaults: dict[str, Any],
    chosen: dict[str, Any],
    keys: Iterable[str],
    checkpoints: CheckpointReader,
    claimed: Collection[str],
) -> dict[str, Any]:
    """Lay what `load_path` hands down over the defaults, and the chosen settings over both."""
    own = merge(defaults, chosen)
    source = own.get("load_path")
    if source is None:
        return own
    # If the run continues, what it started from may be gone.
    if continues_run(own):
        checkpoint = checkpoints.find(own["log_dir"], quiet=True)
    else:
        checkpoint = checkpoints.find_source(own, quiet=True)
    saved = checkpoint.state["settings"]
    replaced = [
        key
        for key in ("env", "env_kwargs", "eval_env_kwargs")
        if key in chosen and merge(saved, {key: plain(chosen[key])})[key] != saved.get(key)
    ]
    keys = set(keys)
    if saved["curriculum_kind"] == "none":
        keys.discard("curriculum_tasks")
        if chosen.get("curriculum_tasks"):  # they need a kind, and "none" would hide that
            keys.discard("curriculum_kind")
    elif replaced and "curriculum_kind" not in chosen:  # the tasks would undo the override
        keys -= {"curriculum_kind", "curriculum_tasks"}
        notify(f"{replaced[0]} is given, so the curriculum of {source} is left out.")
    inherited = inherit(checkpoint, keys, chosen, claimed)
    if "env_kwargs" in replaced:
        for key in chosen["env_kwargs"]:
            inherited.get("eval_env_kwargs", {}).pop(key, None)
    return merge(merge(defaults, inherited), chosen)


def inherit(
    checkpoint: Checkpoint, keys: Iterable[str], given: Collection[str], claimed: Collection[str]
) -> dict[str, Any]:
    """Return a checkpoint's values of these keys.

    A checkpoint may come from anyone, so a value that would import code is taken only from the
    `config.yaml` beside it, which can be read, and only if the user has not `given` that key.
    """
    inherited = {}
    saved, record = saved_settings(checkpoint.state, claimed), checkpoint.state["provenance"]
    config_file = checkpoint.path.with_name(CONFIG)
    for key in keys:
        if key not in saved or (key in given and not isinstance(saved[key], dict)):
            continue
        marks = "" if key in claimed else _LATER_IMPORTS.get(key, "")
        if not (imports_code(key, saved[key]) or any(each in str(saved[key]) for each in marks)):
            inherited[key] = saved[key]
        elif config_file.exists() and key in (readable := _flat(read_yaml(config_file))):
            inherited[key] = readable[key]
        elif key not in given and key not in record.get("unused", ()):
            raise UserError(
                f"{checkpoint.path} was trained with {key}={saved[key]}, and code is never imported"
                f" on a checkpoint's word. Give {key} yourself, or put the run's config.yaml beside"
                " it."
            )
    inherited = copy.deepcopy(inherited)
    for *path, last in record.get("tuples", ()):  # a file holds them as lists
        with suppress(LookupError, TypeError):
            holder = reduce(getitem, path, inherited)
            holder[last] = tuple(holder[last])
    return inherited


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    resolved = interpolate(nest(settings))
    sections = {key: value for key, value in resolved.items() if isinstance(value, dict)}
    return {f"{key}_{k}": v for key in sections for k, v in sections[key].items()} | resolved


def imports_code(key: str, value: object) -> bool:
    """Whether using this plain setting, or one inside it, would import a module."""
    if key == "_target_" or (key == "wrappers" and value):
        return True
    if isinstance(value, Mapping):
        return any(imports_code(inner, item) for inner, item in value.items())
    if isinstance(value, list | tuple):
        return any(imports_code(key, item) for item in value)
    if key == "env" and re.fullmatch(r"(pettingzoo|openspiel):[\w/-]+", str(value)):
        return False
    marks = {"env": ":<", "encoder": ":<."}.get(key, "")
    return isinstance(value, str) and any(mark in value for mark in marks)


def refuse_changes(
    folder: Path,
    saved: Mapping[str, Any],
    now: Mapping[str, Any],
    free: Collection[str],
    maker: str | None = None,
) -> None:
    """Raise if a setting differs from the run's, unless it or a mapping that holds it is `free`.

    Args:
        maker: the run's trainer, if it is another than the present one.
    """
    before, after = leaves(saved), leaves(now)
    changes = [
        f"  {name}: {before.get(name, 'not set')} in the run, {after.get(name, 'not set')} now"
        for name in {**before, **after}
        if before.get(name, ...) != after.get(name, ...)
        and not any(f"{name}.".startswith(f"{exempt}.") for exempt in free)
    ]
    way = f"give config_file={folder / 'config.yaml'}"
    if maker:
        way = f"run it through {maker}, and {way}"
    elif "<" in "".join(changes):
        way = "pass the same Python objects as before"
    if changes:
        raise UserError(
            "\n".join(
                [
                    f"{folder} holds a run{f' of {maker}' if maker else ''} with other settings:",
                    *changes,
                    f"To continue it as it was, {way}.",
                    f"To start from its weights, give load_path={folder} and another log_dir.",
                    "If a change does not matter, name the key in resume_ignore=[...].",
                ]
            )
        )
