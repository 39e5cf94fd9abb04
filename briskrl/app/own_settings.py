"""A run that is continued keeps its settings, until the user gives others."""

import dataclasses
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from briskrl.app.routing import Config
from briskrl.app.schema import OPTIONS, Schema
from briskrl.errors import UserError, notify
from briskrl.migrations import later_in_presets, migrate_settings, set_own_options_apart
from briskrl.settings.inherit import StoredRun, refuse_changes
from briskrl.settings.layers import flatten, nest_by_name
from briskrl.settings.options import AGENT
from briskrl.settings.spellings import Flat
from briskrl.settings.stored_form import stored
from briskrl.settings.yaml_files import read_yaml
from briskrl.storage.checkpoints import Checkpoint
from briskrl.storage.folder import CHECKPOINT, CONFIG, checkpoints_in, read_provenance, was_killed
from briskrl.storage.sources import CheckpointReader

_NEED_WORKERS = {"env_timeout", "worker_restarts"}


def continued_checkpoint(folder: Path, checkpoints: CheckpointReader) -> Checkpoint | None:
    """Return that of the folder's training run; of one killed before any, its settings."""
    if checkpoints_in(folder):
        return checkpoints.find(folder, quiet=True)
    if not was_killed(folder):
        return None
    record = read_provenance(folder)
    options = {k: x for k, x in OPTIONS.items() if x.section not in record.get("own_options", ())}
    settings, record = migrate_settings(flatten(read_yaml(folder / CONFIG), options), record)
    if settings.get("mode", "train") != "train":
        return None
    return Checkpoint(folder / CONFIG, {"settings": settings, "provenance": record})


def stored_algorithm(checkpoint: Checkpoint, given: Config) -> str:
    """Return its name, if the user trusts any code that it stands for."""
    path, state = checkpoint
    settings = {"algorithm": state["settings"].get("algorithm", "ppo")}
    run = StoredRun(path, settings, state["provenance"], OPTIONS)
    return str(run.inherit(settings, given)["algorithm"])


def stored_run(schema: Schema, checkpoint: Checkpoint) -> StoredRun:
    """A key that it lacks is at its default, not a preset's. A model of SB3's has only an agent."""
    (path, state), options = checkpoint, schema.options
    settings, record, keys = state["settings"], state["provenance"], set(options)
    if "is_sb3" in state:
        keys &= schema.keys(AGENT)
    else:
        taken = {*OPTIONS, *(each.section for each in OPTIONS.values())}
        settings = set_own_options_apart(settings, record, taken, stored(schema.in_signatures))
    defaults = stored({key: options[key].default for key in keys})
    return StoredRun(path, defaults | flatten(settings, options), record, options)


def continued_run(schema: Schema, checkpoint: Checkpoint) -> StoredRun:
    """A later call may have given other free values, and been killed before it saved."""
    run = stored_run(schema, checkpoint)
    with suppress(UserError):
        later = flatten(read_yaml(checkpoint.path.parent / CONFIG), schema.options)
        run.settings.update({key: x for key, x in later.items() if schema.is_free(key)})
    return run


def with_runs_own(
    schema: Schema, config: Flat, given: Set[str], of_experiment: Set[str], run: StoredRun
) -> Flat:
    """Return the config, with the run's values in place of all that the user has not given.

    So a default that changes, in `conf/` or in a later release, neither alters nor refuses the run.
    """
    options, added, folder = run.options, schema.added, run.path.parent
    later = later_in_presets(run.record, run.settings, config)
    given = {*given} - {key for key in of_experiment if key in later or schema.is_free(key)}
    if config.get("load_path") in (folder, folder / CHECKPOINT):  # that only says "continue"
        given -= {"load_path"}
    names = {key: each.name for key, each in options.items() if not each.per_call}
    names |= {key: key for key in added}
    if config.get("num_workers") == 0:
        names = {key: name for key, name in names.items() if key not in _NEED_WORKERS}

    defaults = {key: each.default for key, each in options.items()}
    saved, now = run.settings, stored(defaults | dict(config))
    differing = [
        key for key in names if key in saved and repr(saved[key]) != repr(now.get(key, ...))
    ]
    own = {key: config[key] for key in given} | {"trust_code": config.get("trust_code")}
    inherited = run.inherit(differing, own)
    old_defaults = {
        key: value
        for key, value in run.record["defaults"].items()
        if key in added and key not in config and type(value) in (bool, int, float, str)
        if type(added[key].default) in (bool, int, float, str) and added[key].default != value
    }
    inherited |= dataclasses.replace(run, settings=old_defaults).inherit(old_defaults, own)
    kept = {names[key]: inherited[key] for key in names if key in inherited}
    kept = {name: value for name, value in stored(kept).items() if value != now.get(name)}
    if listed := ", ".join(f"{name}={value}" for name, value in kept.items()):
        notify(f"the run in {folder} keeps its own {listed}.")
    return {**config, **inherited}


def refuse_other_settings(run: StoredRun, settings: Config, schema: Schema) -> None:
    """Raise if these stored settings differ from the run's, in a key that is not free."""
    absent = {key: each for key, each in run.record["defaults"].items() if key in settings}
    free = [each.name for each in run.options.values() if each.free]
    free += map(schema.name_of, run.record["unused"])
    maker = run.record["trainer"]
    refuse_changes(
        run.path.parent,
        nest_by_name(absent | run.settings, schema.options),
        nest_by_name(settings, schema.options),
        free + settings["resume_ignore"],
        maker=None if maker == schema.owner.__name__ else maker,
    )
