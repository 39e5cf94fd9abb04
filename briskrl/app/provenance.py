"""What made a run: its trainer, its own parts, and their code. docs/resuming.md lists the keys."""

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

from briskrl.agents import Agent
from briskrl.app.hooks import HOOKS, added_options, versions
from briskrl.app.routing import Router
from briskrl.checkout import HOME
from briskrl.envs.contract import Identity
from briskrl.errors import Mismatch, notify
from briskrl.fingerprints import BUILT_IN_CODE, fingerprint, is_built_in, name_of
from briskrl.ppo import PPO, ppo_loss
from briskrl.settings.yaml_files import plain
from briskrl.state import State
from briskrl.storage.files import write_atomically
from briskrl.storage.folder import PROVENANCE

_PACKAGES = (
    *("briskrl", "torch", "numpy", "gymnasium", "llvmlite"),
    *("hydra-core", "omegaconf", "stable-baselines3", "wandb"),
)
_MAY_HOLD_CODE = (
    *("env", "env_kwargs", "wrappers", "encoder", "optimizer", "reward_model"),
    *("schedule_learning_rate", "schedule_entropy_coef", "schedule_clip_param"),
)
# Overrides of these watch a run, and do not change what it learns.
_OBSERVERS = {"report", "evaluate", "save_checkpoint", "dump_failure_buffer"}
_OBSERVERS |= {"build_infos_aggregator", "aggregator"}


def describe_trainer(router: Router) -> State:
    """Return what is known before any part is built."""
    owner, settings = router.owner, router.settings
    code = {BUILT_IN_CODE: fingerprint(ppo_loss, PPO, Agent)}
    for hook in HOOKS:
        if overrides := [method for _, method in versions(owner, hook)[:-1]]:
            code[hook] = fingerprint(*overrides, *_own_members(owner))
    for key in _MAY_HOLD_CODE:
        if found := [each for _, each in _walk(settings.get(key)) if callable(each)]:
            code[key] = fingerprint(*found)
    added = added_options(owner)
    return {
        "trainer": owner.__name__,
        "module": owner.__module__,
        "hooks": [hook for hook in HOOKS if hook in code],
        "code": code,
        "own_options": list(added),
        "defaults": {
            key: plain(each.default)
            for key, each in added.items()
            if key not in settings and each.default is not each.empty
        },
        "tuples": [list(path) for path, each in _walk(dict(settings)) if type(each) is tuple],
        "versions": _versions(),
        "git": _git_commit(_code_folder(owner)),
    }


def _own_members(owner: type) -> list[object]:
    """Return a subclass's attributes and helper methods, which its hooks may read."""
    return [
        member
        for base in owner.__mro__
        if not is_built_in(base)
        for name, member in sorted(vars(base).items())
        if name not in HOOKS and not name.startswith("__")
    ]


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
        "part_code": {role: fingerprint((kind,)) for role, kind in own.items()},
        "environment": env.name,
        "wrappers": list(env.wrappers),
        "unused": unused,
    }


def describe_callbacks(callbacks: list[object]) -> dict[str, str]:
    """Return a digest of the code and the coefficients of each that may add to the rewards."""
    digests = {}
    for callback in callbacks:
        kind = type(callback)
        if hasattr(kind, "on_rollout") and not is_built_in(kind.on_rollout):
            own = sorted(getattr(callback, "__dict__", {}).items())
            floats = tuple(each for each in own if type(each[1]) is float)
            digests[f"the callback {kind.__name__}"] = fingerprint((kind,), floats)
    return digests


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


def changed_code(saved: State, now: State, key: str = "code") -> list[str]:
    """Return the hooks, settings or parts whose code differs between two records."""
    pythons = {
        str(each.get("versions", {}).get("python")).rpartition(".")[0] for each in (saved, now)
    }
    before, after = saved.get(key, {}), now.get(key, {})
    if len(pythons) > 1:  # the digests cannot be compared
        return sorted((before.keys() ^ after.keys()) - _OBSERVERS) if saved else []
    names = {**before, **after}
    return [
        name for name in names if before.get(name) != after.get(name) and name not in _OBSERVERS
    ]


def warn_of_other_code(folder: Path, saved: State, now: State, key: str = "code") -> None:
    if changed := changed_code(saved, now, key):
        notify(
            f"the run in {folder} was made by {saved['trainer']}, with other code for:"
            f" {', '.join(changed)}. For another method or environment, give another log_dir."
        )


def refuse_other_method(folder: Path, saved: State, now: State) -> None:
    """Raise if another trainer would continue a run with other parts or another environment."""
    if not saved or (saved["trainer"], saved["hooks"]) == (now["trainer"], now["hooks"]):
        return
    before, after = ({"environment": each["environment"], **each["parts"]} for each in (saved, now))
    if differing := [
        f"its {role} is {before.get(role, 'built in')}, and here {after.get(role, 'built in')}"
        for role in {**before, **after}
        if before.get(role) != after.get(role) and role not in _OBSERVERS
    ]:
        raise Mismatch(
            f"{folder} was trained by {saved['trainer']}: {'; '.join(differing)}. Continue it"
            f" through {saved['trainer']}, or give it as load_path with another log_dir. If this"
            " is the same method, add resume_ignore=[code]."
        )


def history(saved: State, now: State, frames: int) -> list[State]:
    """Return the code and versions that trained the run before it was continued with others."""
    keys = ("trainer", "code", "part_code", "versions", "git")
    earlier: list[State] = saved.get("earlier", [])
    if saved and any(saved[key] != now[key] for key in keys):
        return [*earlier, {"until_frames": frames, **{key: saved[key] for key in keys}}]
    return earlier


def write_provenance(folder: Path, record: State) -> None:
    write_atomically(folder / PROVENANCE, json.dumps(record, indent=1).encode() + b"\n")
