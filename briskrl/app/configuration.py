"""From composed settings to a router: the one path of the command line, `main` and `train`."""

from collections.abc import Collection, Mapping
from pathlib import Path

from briskrl import config as schema
from briskrl.app.hooks import added_options, claimed_options, settings_of
from briskrl.app.routing import Config, Router
from briskrl.errors import notify
from briskrl.releases import LATER_IN_ATARI
from briskrl.settings import hydra_job
from briskrl.settings.composition import Composition, from_keywords
from briskrl.settings.inherit import continues_run, inherit, saved_settings, with_inherited
from briskrl.settings.layering import Layering
from briskrl.settings.options import Option
from briskrl.settings.yaml_files import plain
from briskrl.storage.checkpoints import Checkpoint
from briskrl.storage.sources import CheckpointReader

# Beside those of `make_env`, the keys that say which environments a run had.
_ENVIRONMENT_KEYS = (
    *("critic_only_keys", "use_action_masks", "success_return"),
    *("text_length", "observe_previous_action"),
    *("curriculum_kind", "curriculum_tasks", "eval_suites", "eval_deterministic"),
)
_NEVER_INHERITED = {"seed", "device", "log_dir", "num_envs"}


def schema_of(owner: type) -> dict[str, Option]:
    """Return briskrl's keys, without those that the trainer has as options of its own."""
    claimed = claimed_options(owner)
    return {key: each for key, each in schema.OPTIONS.items() if key not in claimed}


def configure(owner: type, composition: Composition) -> Router:
    """Layer the settings, validate them, and route them to the trainer's hooks."""
    settings = _layering(owner).combine(composition)
    own = settings.defaults | settings.chosen
    chosen = settings.chosen | {"log_dir": hydra_job.job_folder(own.get("log_dir"))}
    keys = {*settings_of(owner, "build_agent")}
    if own.get("mode") != "export":
        keys |= {*settings_of(owner, "make_env"), *_ENVIRONMENT_KEYS}
    checkpoints, claimed = CheckpointReader(), claimed_options(owner)
    config = with_inherited(
        settings.defaults, chosen, keys - _NEVER_INHERITED, checkpoints, claimed
    )
    if continues_run(config):
        config |= _runs_own(owner, config, settings.given, checkpoints)
    return _route(owner, config, checkpoints, settings.given)


def _runs_own(
    owner: type, config: Config, given: Collection[str], checkpoints: CheckpointReader
) -> dict[str, object]:
    """Return a continued run's values for the keys that may not change, and were not given.

    So a default that changes, in `conf/` or in a later release, neither alters nor refuses the run.
    """
    checkpoint, claimed = checkpoints.find(config["log_dir"], quiet=True), claimed_options(owner)
    settings = saved_settings(checkpoint.state, claimed)
    if config.get("atari_protocol") and not checkpoint.state["provenance"]:
        given = set(given) - LATER_IN_ATARI
    options, added = schema_of(owner), added_options(owner)
    old_defaults = {
        key: value
        for key, value in checkpoint.state["provenance"].get("defaults", {}).items()
        if key in added and key not in config and type(value) in (bool, int, float, str)
        if type(added[key].default) in (bool, int, float, str) and added[key].default != value
    }
    names = {key: each.name for key, each in options.items() if not each.free}
    names |= {key: key for key in added}
    exempt = {name.partition(".")[0] for name in config.get("resume_ignore", ())}
    now = plain({key: each.default for key, each in options.items()} | dict(config))
    differing = [
        key
        for key, saved in settings.items()
        if key in names and key not in given and names[key].partition(".")[0] not in exempt
        if key not in now or repr(now[key]) != repr(saved)
    ]
    kept = {names[key]: settings[key] for key in differing if key in checkpoint.state["settings"]}
    if listed := ", ".join(f"{name}={value}" for name, value in (kept | old_defaults).items()):
        notify(f"the run in {config['log_dir']} keeps its own {listed}.")
    return inherit(checkpoint, differing, given, claimed) | old_defaults


def configure_policy(
    owner: type, path: str | Path, settings: Mapping[str, object]
) -> tuple[Router, Checkpoint]:
    """Return a saved policy, and a router that builds its agent."""
    layered = _layering(owner).combine(from_keywords({**settings, "load_path": path}))
    chosen = {key: value for key, value in layered.chosen.items() if key in layered.given}
    checkpoints = CheckpointReader()
    checkpoint = checkpoints.find_source(chosen)
    keys = settings_of(owner, "build_agent").keys() - {"device"}
    inherited = inherit(checkpoint, keys, chosen, claimed_options(owner))
    return _route(owner, inherited | chosen, checkpoints, layered.given), checkpoint


def _layering(owner: type) -> Layering:
    return Layering(schema_of(owner), schema.flatten, added_options(owner))


def _route(
    owner: type, settings: Config, checkpoints: CheckpointReader, given: frozenset[str]
) -> Router:
    claimed = claimed_options(owner)
    checked = schema.validate({key: value for key, value in settings.items() if key not in claimed})
    config = {key: value for key, value in checked.items() if key not in claimed}
    config |= {key: settings[key] for key in claimed if key in settings}
    routes = Router(owner, config).call("structure_config", config=dict(config))
    return Router(owner, config, routes, checkpoints, given)
