"""What made a run: its trainer, its own parts, and their code. The record has these keys:

trainer, module, hooks, parts   the class, the hooks that it overrides, and the types of own parts
code                            a hash for each hook, setting and callback with the user's code,
                                and one for ppo.py and agents.py
environment, wrappers           as they were built
dataset                         its episodes, steps and hash
versions, git                   of Python and the main packages; the user's commit, and any changes
own_options, defaults           the subclass's keys, and their defaults
tuples, unused                  the settings that were tuples; the keys that had no effect
of_algorithm, passed            the algorithm's keys; the values that hooks gave to `super()`
earlier                         the code and versions before a resume with others
"""

import importlib.metadata
import inspect
import json
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from briskrl.app.code import changed_code, describe_code
from briskrl.app.hooks import HOOKS, is_overridden
from briskrl.app.routing import Router
from briskrl.checkout import HOME
from briskrl.definitions import is_built_in, name_of
from briskrl.envs.contract import Identity
from briskrl.errors import Mismatch
from briskrl.migrations import unknown_provenance
from briskrl.settings.layers import leaves
from briskrl.settings.stored_form import plain, stored
from briskrl.state import State
from briskrl.storage.files import write_atomically
from briskrl.storage.folder import PROVENANCE

_PACKAGES = (
    *("briskrl", "torch", "numpy", "gymnasium", "llvmlite"),
    *("hydra-core", "omegaconf", "stable-baselines3", "wandb"),
)


def describe_trainer(router: Router) -> State:
    """Return what is known before any part is built."""
    owner, schema, settings = router.owner, router.schema, router.config
    added = {key: each for key, each in schema.added.items() if key == each.name}
    preset = [name for each in schema.algorithm_defaults() for name in leaves(each)]
    return unknown_provenance() | {
        "trainer": owner.__name__,
        "module": owner.__module__,
        "hooks": [hook for hook in HOOKS if is_overridden(owner, hook)],
        "code": describe_code(router),
        "own_options": [key for key in added if key not in schema.in_signatures],
        "of_algorithm": preset + [each.name for each in schema.algorithm.options()],
        "defaults": {
            key: stored(each.default)
            for key, each in added.items()
            if key not in settings and each.default is not each.empty
        },
        "tuples": [list(path) for path, each in _walk(dict(settings)) if type(each) is tuple],
        "versions": _versions(),
        "git": _git_commit(_code_folder(owner)),
    }


def _walk(
    value: object, path: tuple[object, ...] = ()
) -> Iterator[tuple[tuple[object, ...], object]]:
    """Yield a setting and all that it holds, each with its path, the innermost first."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, (*path, plain(key)))
    yield path, value


def describe_parts(parts: Mapping[str, object], env: Identity, unused: list[str]) -> State:
    """Return what is known once the parts are built. Only the user's own parts are listed."""
    kinds = {
        role: part if inspect.isroutine(part) or hasattr(part, "func") else type(part)
        for role, part in parts.items()
        if part is not None
    }
    own = {role: kind for role, kind in kinds.items() if not is_built_in(kind)}
    return {
        "parts": {role: name_of(kind) for role, kind in own.items()},
        "environment": env.name,
        "wrappers": list(env.wrappers),
        "unused": unused,
    }


@cache
def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _code_folder(owner: type) -> Path:
    """Return the folder of the user's trainer, else of their script, else the working one."""
    for module in (owner.__module__, "__main__"):
        file = Path(getattr(sys.modules.get(module), "__file__", None) or sys.prefix).resolve()
        if file != HOME / "trainer.py" and not file.is_relative_to(Path(sys.prefix).resolve()):
            return file.parent
    return Path()


def _git_commit(folder: Path) -> State | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True, timeout=10
        )
    except (OSError, subprocess.SubprocessError):  # no git, or no repository
        return None
    commit, _, dirty = done.stdout.strip().partition("-")
    return {"commit": commit, "dirty": bool(dirty)}


def refuse_other_method(folder: Path, saved: State, now: State) -> None:
    """Raise if another trainer would continue a run with other parts or another environment."""
    is_same = (saved["trainer"], saved["hooks"]) == (now["trainer"], now["hooks"])
    if is_same or saved["trainer"] is None:
        return
    before, after = ({"environment": each["environment"], **each["parts"]} for each in (saved, now))
    if differing := [
        f"its {role} is {before.get(role, 'built in')}, and here {after.get(role, 'built in')}"
        for role in {**before, **after}
        if before.get(role) != after.get(role) and role != "aggregator"
    ]:
        raise Mismatch(
            f"{folder} was trained by {saved['trainer']}: {'; '.join(differing)}. Continue it"
            f" through {saved['trainer']}, or give it as load_path with another log_dir. If this"
            " is the same method, add resume_ignore=[code]."
        )


def history(saved: State, now: State, frames: int) -> list[State]:
    """Return the code and versions that trained the run before it was continued with others."""
    keys = ("trainer", "code", "versions", "git")
    earlier: list[State] = saved["earlier"]
    if any(saved[key] != now[key] for key in keys):
        facts = {"until_frames": frames, "changed": changed_code(saved, now)}
        return [*earlier, facts | {key: saved[key] for key in keys}]
    return earlier


def write_provenance(folder: Path, record: State) -> None:
    write_atomically(folder / PROVENANCE, json.dumps(record, indent=1).encode() + b"\n")
