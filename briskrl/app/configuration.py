"""From composed settings to a router: the one path of the command line, `main` and `train`."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from briskrl.algorithm import Algorithm
from briskrl.app.draft import Draft
from briskrl.app.grid import find_job
from briskrl.app.own_settings import (
    continued_checkpoint,
    continued_run,
    stored_run,
    with_runs_own,
)
from briskrl.app.routing import Router
from briskrl.app.schema import ALGORITHMS, Schema
from briskrl.errors import UserError, notify, quietly
from briskrl.settings import hydra_job
from briskrl.settings.composition import Composition, from_keywords
from briskrl.settings.inherit import with_inherited
from briskrl.settings.layers import merge
from briskrl.settings.options import AGENT, ENV
from briskrl.settings.spellings import Flat
from briskrl.storage.checkpoints import Checkpoint
from briskrl.storage.sources import CheckpointReader


def configure(owner: type, composition: Composition) -> Router:
    """Layer the settings, validate them, and route them to the trainer's hooks."""
    draft = Draft(owner, composition)
    given = draft.settings.get("log_dir")
    log_dir = hydra_job.job_folder(given)
    if log_dir and hydra_job.has_siblings(given) and draft.settings.get("mode", "train") == "train":
        # Settings that are not enough for a new run may be enough to continue one.
        with suppress(UserError), quietly():
            log_dir = find_job(_configure(draft, None), log_dir)
    return _configure(draft, log_dir)


def _configure(draft: Draft, log_dir: Path | None) -> Router:
    checkpoints = CheckpointReader()
    mode, continued, source = draft.settings.get("mode", "train"), None, None
    if log_dir and mode == "train":
        continued = continued_checkpoint(log_dir, checkpoints)
    if draft.settings.get("load_path") and not continued:  # what that started from may be gone
        source = checkpoints.find_source(draft.settings, quiet=True)

    before = ALGORITHMS.get(str(source.state["settings"].get("algorithm"))) if source else None
    method = draft.method(None if before and before.has_usual_agent else continued or source)
    schema = method.schema
    settings = draft.settings_of(method, hydra_job.swept_algorithms())
    defaults, chosen = settings.defaults, _for_mode(mode, settings.chosen) | {"log_dir": log_dir}
    if before and mode == "train":
        defaults |= _defaults_after(before, schema, defaults, chosen)
    # A model of SB3's keeps its network and its inputs, whatever an experiment's preset says.
    is_model = source and "is_sb3" in source.state and not chosen.get("load_partial")
    if (model := source if is_model else continued) and chosen.get("load_path"):
        of_model = {*schema.keys(AGENT), "frame_padding"} & model.state["settings"].keys()
        defaults |= {k: chosen.pop(k) for k in of_model & settings.of_experiment & chosen.keys()}

    own = config = merge(defaults, chosen)
    given = settings.given.intersection(chosen)
    stored: Collection[str] = ()
    if continued:
        run = continued_run(schema, continued)
        config = with_runs_own(schema, own, given, settings.of_experiment, run)
        stored = run.settings
    elif source:
        keys = schema.keys(AGENT) | (set() if mode == "export" else schema.keys(ENV))
        run = stored_run(schema, source)
        config, stored = with_inherited(defaults, chosen, keys, run), run.settings.keys() & keys
    draft.remember(schema, own, config)
    return _route(schema, config, checkpoints, given, stored, settings.of_experiment)


def _for_mode(mode: str, chosen: Flat) -> Flat:
    if mode == "record":  # a text can be recorded only in the process that made its tokens
        return chosen | {"num_workers": 0}
    if mode not in ("eval", "export"):
        return chosen
    if chosen.get("dataset_path") and chosen.get("config_file") is None:
        notify("nothing uses dataset.path in this mode. mode=record writes the episodes there.")
    return {key: value for key, value in chosen.items() if key != "dataset_path"}


def _defaults_after(before: type[Algorithm], schema: Schema, defaults: Flat, chosen: Flat) -> Flat:
    wanted = before.defaults_after(schema.algorithm, defaults | chosen)
    if found := {key: value for key, value in wanted.items() if key not in chosen}:
        listed = " ".join(f"{schema.name_of(key)}={str(x).lower()}" for key, x in found.items())
        notify(f"load_path is a cloned policy, so {listed}.")
    return found


def configure_policy(
    owner: type, path: str | Path, settings: Mapping[str, object]
) -> tuple[Router, Checkpoint]:
    """Return a saved policy, and a router that builds its agent."""
    composition, checkpoints = from_keywords({**settings, "load_path": path}), CheckpointReader()
    draft = Draft(owner, composition)
    checkpoint = checkpoints.find_source(draft.settings)
    method = draft.method(checkpoint)
    schema, layered = method.schema, draft.settings_of(method)
    chosen = {key: value for key, value in layered.chosen.items() if key in layered.given}
    inherited = stored_run(schema, checkpoint).inherit(schema.keys(AGENT), chosen)
    draft.remember(schema, chosen, chosen)
    return _route(schema, chosen | inherited, checkpoints, layered.given, inherited), checkpoint


def _route(
    schema: Schema,
    settings: Flat,
    checkpoints: CheckpointReader,
    given: frozenset[str],
    stored: Collection[str],
    of_experiment: frozenset[str] = frozenset(),
) -> Router:
    """`stored` has the keys whose values come from an earlier run."""
    flat = schema.validate(settings, settled=given.union(stored))
    router = Router(schema, flat, checkpoints, given, of_experiment)
    router.routes = router.call("structure_config", config=dict(router.config))
    return router
