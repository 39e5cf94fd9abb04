"""From composed settings to a router: the one path of the command line, `main` and `train`."""

from collections.abc import Collection, Mapping
from inspect import Parameter
from pathlib import Path

from briskrl import config as schema
from briskrl.app.hooks import HOOKS, settings_of
from briskrl.app.routing import Config, Router
from briskrl.errors import notify
from briskrl.settings import hydra_job
from briskrl.settings.composition import Composition, from_keywords
from briskrl.settings.inherit import continues_run, inherit, with_inherited
from briskrl.settings.layering import Layering
from briskrl.settings.yaml_files import plain
from briskrl.storage.checkpoints import Checkpoint
from briskrl.storage.sources import CheckpointReader

# Beside those of `make_env`, the keys that say which environments a run had.
_ENVIRONMENT_KEYS = (
    *("critic_only_keys", "use_action_masks", "success_return"),
    *("curriculum_kind", "curriculum_tasks", "eval_suites", "eval_deterministic"),
)
_NEVER_INHERITED = {"seed", "device", "log_dir", "num_envs"}


def added_options(owner: type) -> dict[str, Parameter]:
    """Return the options that a trainer's hooks name and the schema does not."""
    named = {key: each for hook in HOOKS for key, each in settings_of(owner, hook).items()}
    return {key: each for key, each in named.items() if key not in schema.OPTIONS}


def configure(owner: type, composition: Composition) -> Router:
    """Layer the settings, validate them, and route them to the trainer's hooks."""
    settings = _layering(owner).combine(composition)
    own = settings.defaults | settings.chosen
    chosen = settings.chosen | {"log_dir": hydra_job.job_folder(own.get("log_dir"))}
    keys = {*settings_of(owner, "build_agent")}
    if own.get("mode") != "export":
        keys |= {*settings_of(owner, "make_env"), *_ENVIRONMENT_KEYS}
    checkpoints = CheckpointReader()
    config = with_inherited(settings.defaults, chosen, keys - _NEVER_INHERITED, checkpoints)
    if continues_run(config):
        config |= _runs_own(owner, config, settings.given, checkpoints)
    return _route(owner, config, checkpoints)


def _runs_own(
    owner: type, config: Config, given: Collection[str], checkpoints: CheckpointReader
) -> dict[str, object]:
    """Return a continued run's values for the keys that may not change, and were not given.

    So a default that changes, in `conf/` or in a later release, neither alters nor refuses the run.
    """
    path, state = checkpoints.find(config["log_dir"], quiet=True)
    names = {key: each.name for key, each in schema.OPTIONS.items() if not each.free}
    names |= {key: key for key in added_options(owner)}
    exempt = {name.partition(".")[0] for name in config.get("resume_ignore", ())}
    now = plain({**schema.DEFAULTS, **config})
    differing = [
        key
        for key, saved in state["settings"].items()
        if key in names and key not in given and names[key].partition(".")[0] not in exempt
        if key not in now or repr(now[key]) != repr(saved)
    ]
    if differing:
        listed = ", ".join(f"{names[key]}={state['settings'][key]}" for key in differing)
        notify(f"the run in {config['log_dir']} keeps its own {listed}.")
    return inherit(path, state["settings"], differing, given)


def configure_policy(
    owner: type, path: str | Path, settings: Mapping[str, object]
) -> tuple[Router, Checkpoint]:
    """Return a saved policy, and a router that builds its agent."""
    layered = _layering(owner).combine(from_keywords({**settings, "load_path": path}))
    chosen = {key: value for key, value in layered.chosen.items() if key in layered.given}
    checkpoints = CheckpointReader()
    checkpoint = checkpoints.find_source(chosen)
    keys = settings_of(owner, "build_agent").keys() - {"device"}
    inherited = inherit(checkpoint.path, checkpoint.state["settings"], keys, chosen)
    return _route(owner, inherited | chosen, checkpoints), checkpoint


def _layering(owner: type) -> Layering:
    return Layering(schema.OPTIONS, schema.flatten, added_options(owner))


def _route(owner: type, settings: Config, checkpoints: CheckpointReader) -> Router:
    config = schema.validate(settings)
    routes = Router(owner, config).call("structure_config", config=dict(config))
    return Router(owner, config, routes, checkpoints)
