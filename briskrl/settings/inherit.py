"""The settings of an earlier run: those to inherit from it, and those that must not change."""

import copy
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from briskrl.credentials import looks_secret
from briskrl.errors import UserError, notify
from briskrl.settings.layers import interpolate, leaves, merge
from briskrl.settings.options import Option
from briskrl.settings.stored_form import holds_placeholder, stored
from briskrl.settings.trust import require_trust, risks_in
from briskrl.state import State


@dataclass(frozen=True)
class StoredRun:
    """An earlier run's settings, as one trainer reads them. They may come from anyone.

    Attributes:
        settings: flat, and in their stored form.
        record: its provenance.
        options: the reading trainer's.
    """

    path: Path
    settings: dict[str, Any]
    record: State
    options: Mapping[str, Option]

    def inherit(self, keys: Iterable[str], given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the run's values of these keys, with whatever is `given` laid over them."""
        taken = {}
        for key in self.settings.keys() & set(keys):
            saved = self.settings[key]
            if key in given and not (isinstance(saved, dict) and _adds_to(given[key])):
                continue
            if key not in self.record["unused"] or not self._needs_code(key):
                taken[key] = saved
        if not given.get("trust_code"):
            options = self.options
            risks = [
                x for key in sorted(taken) for x in risks_in(key, taken[key], options.get(key))
            ]
            require_trust([x for x in risks if not _is_given(x.path, given)], self.path)
        inherited = interpolate(_without(copy.deepcopy(taken), given))
        for *path, last in self.record["tuples"]:  # a file holds them as lists
            with suppress(LookupError, TypeError):
                holder = reduce(getitem, path, inherited)
                holder[last] = tuple(holder[last])
        return merge(inherited, {key: given[key] for key in inherited.keys() & given.keys()})

    def _needs_code(self, key: str) -> bool:
        saved = self.settings[key]
        return holds_placeholder(saved) or any(risks_in(key, saved, self.options.get(key)))


def _adds_to(given: object) -> bool:
    """Whether it is merged into a stored mapping. An empty one clears that instead."""
    return isinstance(given, dict) and bool(given) and "_target_" not in given


def _is_given(path: tuple[object, ...], given: Any) -> bool:
    """Whether the given settings replace what is stored at this path."""
    first, *rest = path
    if first not in given:
        return False
    return not _adds_to(given[first]) or (bool(rest) and _is_given(tuple(rest), given[first]))


def _without(saved: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what is given, so that it is never resolved."""
    rest = {key: value for key, value in saved.items() if key not in given}
    for key in saved.keys() & given.keys():
        if isinstance(saved[key], dict) and _adds_to(given[key]):
            rest[key] = _without(saved[key], given[key])
    return {key: rest[key] for key in saved if key in rest}


def with_inherited(
    defaults: dict[str, Any], chosen: dict[str, Any], keys: Iterable[str], source: StoredRun
) -> dict[str, Any]:
    """Lay what `load_path` hands down over the defaults, and the chosen settings over both."""
    saved = source.settings
    replaced = [
        key
        for key in ("env", "env_kwargs", "eval_env_kwargs")
        if key in chosen and merge(saved, {key: stored(chosen[key])})[key] != saved.get(key)
    ]
    keys = set(keys)
    if saved["curriculum_kind"] == "none":
        keys.discard("curriculum_tasks")
        if chosen.get("curriculum_tasks"):  # they need a kind, and "none" would hide that
            keys.discard("curriculum_kind")
    elif replaced and "curriculum_kind" not in chosen:  # the tasks would undo the override
        keys -= {"curriculum_kind", "curriculum_tasks"}
        notify(f"{replaced[0]} is given, so the curriculum of {source.path.parent} is left out.")
    inherited = source.inherit(keys, chosen)
    if "env_kwargs" in replaced:
        for key in chosen["env_kwargs"].keys() - chosen.get("eval_env_kwargs", {}).keys():
            inherited.get("eval_env_kwargs", {}).pop(key, None)
    return merge(merge(defaults, inherited), chosen)


def changes_between(
    saved: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str]
) -> dict[str, str]:
    """Describe each setting that differs, unless it or a mapping that holds it is `free`."""
    before, after = leaves(saved), leaves(now)
    return {
        name: f"{before.get(name, 'not set')} in the run, {after.get(name, 'not set')} now"
        for name in {**before, **after}
        if before.get(name, ...) != after.get(name, ...)
        and not any(looks_secret(name, each.get(name)) for each in (before, after))
        and not any(f"{name}.".startswith(f"{exempt}.") for exempt in free)
    }


def refuse_changes(
    folder: Path,
    saved: Mapping[str, Any],
    now: Mapping[str, Any],
    free: Collection[str],
    maker: str | None = None,
) -> None:
    """Raise if a setting differs from the run's.

    Args:
        maker: the run's trainer, if it is another than the present one.
    """
    changes = [f"  {name}: {x}" for name, x in changes_between(saved, now, free).items()]
    way = "leave these settings out"
    if maker:
        way = f"start it as before, through {maker}, and give no other value for these"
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
