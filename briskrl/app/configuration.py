"""From composed settings to a router: the one path of the command line, `main` and `train`."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from briskrl import config as schema
from briskrl.app.hooks import (
    added_options,
    claimed_keys,
    is_overridden,
    named_by_overrides,
    settings_of,
)
from briskrl.app.routing import Config, Router
from briskrl.errors import UserError, notify
from briskrl.releases import FIRST_DEFAULTS, LATER_IN_ATARI
from briskrl.settings import hydra_job
from briskrl.settings.algorithm_keys import (
    AFTER_CLONING,
    AGENT_KEYS,
    OFF_POLICY,
    ON_POLICY,
    applies,
    refuse_foreign,
)
from briskrl.settings.composition import Composition, from_keywords
from briskrl.settings.inherit import continues_run, inherit, saved_settings, with_inherited
from briskrl.settings.layering import Layering, Settings
from briskrl.settings.options import Option
from briskrl.settings.spellings import Flat
from briskrl.settings.yaml_files import plain
from briskrl.storage.checkpoints import Checkpoint
from briskrl.storage.sources import CheckpointReader

# Beside those of `make_env`, the keys that say which environments a run had.
_ENVIRONMENT_KEYS = (
    *("critic_only_keys", "critic_groups", "use_action_masks", "success_return"),
    *("text_length", "observe_previous_action"),
    *("multi_agent_policies", "multi_agent_central_critic"),
    *("curriculum_kind", "curriculum_tasks", "eval_suites", "eval_deterministic"),
)
_NEVER_INHERITED = {"seed", "device", "log_dir", "num_envs"}
# A text can be recorded only in the process that has turned it into tokens.
_FOR_RECORDING = {"num_workers": 0}


def schema_of(owner: type) -> dict[str, Option]:
    """Return briskrl's keys, without those that the trainer has as options of its own."""
    claimed = claimed_keys(owner)
    return {key: each for key, each in schema.OPTIONS.items() if key not in claimed}


def configure(owner: type, composition: Composition) -> Router:
    """Layer the settings, validate them, and route them to the trainer's hooks."""
    settings = _layering(owner).combine(composition)
    checkpoints, claimed = CheckpointReader(), claimed_keys(owner)
    own = settings.defaults | settings.chosen
    log_dir = hydra_job.job_folder(own.get("log_dir"))
    own["log_dir"] = log_dir
    saved = _saved_algorithm(own, checkpoints)
    # What starts from a cloned policy is PPO, unless the user says otherwise.
    is_after_cloning = saved == "bc" and not continues_run(own)
    if saved and "algorithm" not in settings.given and not is_after_cloning:
        settings = _layering(owner).combine(composition.with_algorithm(saved))
    defaults, chosen = _for_algorithm(owner, settings)
    if is_after_cloning and own.get("mode", "train") == "train":
        defaults |= _after_cloning(owner, defaults | chosen, chosen)
    is_replay = own.get("config_file") is not None
    if own.get("mode") in ("eval", "export") and "dataset_path" in schema_of(owner):
        if chosen.pop("dataset_path", None) and not is_replay:
            notify("nothing uses dataset.path in this mode. mode=record writes the episodes there.")
    elif own.get("mode") == "record":
        chosen |= _FOR_RECORDING
    chosen["log_dir"] = log_dir
    keys = {*settings_of(owner, "build_agent"), *AGENT_KEYS} - {"algorithm"}
    if own.get("mode") != "export":
        keys |= {*settings_of(owner, "make_env"), *_ENVIRONMENT_KEYS}
    config = with_inherited(defaults, chosen, keys - _NEVER_INHERITED, checkpoints, claimed)
    if continues_run(config):
        config |= _runs_own(owner, config, settings.given, checkpoints)
    return _route(owner, config, checkpoints, settings.given & config.keys())


def _saved_algorithm(settings: Config, checkpoints: CheckpointReader) -> str | None:
    """Return that of the run which is continued or loaded, unless PPO's learner serves it."""
    if continues_run(settings):
        checkpoint = checkpoints.find(settings["log_dir"], quiet=True)
    elif settings.get("load_path"):
        checkpoint = checkpoints.find_source(settings, quiet=True)
    else:
        return None
    name = checkpoint.state["settings"].get("algorithm")
    return None if name in ON_POLICY else name


def _after_cloning(owner: type, settings: Flat, chosen: Flat) -> Flat:
    """Return the defaults that keep an on-policy learner from destroying a cloned policy."""
    if (algorithm := settings.get("algorithm", "ppo")) in OFF_POLICY and not chosen.get(
        "load_partial"
    ):
        raise UserError(
            f"A clone is PPO's agent, and cannot start algorithm={algorithm}. Give that the"
            " dataset.path instead, for its replay buffer."
        )
    if algorithm not in ON_POLICY:
        return {}
    known = schema_of(owner)
    guards = {k: v for k, v in AFTER_CLONING.items() if k in known and k not in chosen}
    if settings.get("schedule_learning_rate") == "adaptive" or settings.get("ppo_epoch") == 1:
        guards.pop("schedule_actor_ramp", None)
    if guards:
        listed = " ".join(
            f"{known[key].name}={str(value).lower()}" for key, value in guards.items()
        )
        notify(f"load_path is a cloned policy, so {listed}.")
    return guards


def _for_algorithm(owner: type, settings: Settings) -> tuple[Flat, Flat]:
    """Return the defaults and the chosen settings. Refuse a given key of another algorithm."""
    chosen, options = dict(settings.chosen), schema_of(owner)
    defaults = settings.defaults | {k: chosen.pop(k) for k in settings.of_algorithm & chosen.keys()}
    algorithm = (defaults | chosen).get("algorithm", "ppo")
    if chosen.get("replay_buffer_hindsight"):  # which cannot have the preset's longer returns
        defaults.pop("replay_buffer_n_step", None)
    if is_overridden(owner, "build_learner") and algorithm in ON_POLICY:
        return defaults, chosen  # the user's own learner may take any key
    named = named_by_overrides(owner)
    foreign = {
        key: each
        for key, each in options.items()
        if not applies(each.name, algorithm) and key not in named
    }
    # A run's config.yaml gives every key, and says nothing by those that are at their defaults.
    is_replay = chosen.get("config_file") is not None
    refuse_foreign(
        (
            each.name
            for key, each in foreign.items()
            if key in settings.given - settings.of_experiment and chosen[key] is not None
            if not (is_replay and chosen[key] in (each.default, FIRST_DEFAULTS.get(key)))
        ),
        algorithm,
    )
    if tuned := [each.name for key, each in foreign.items() if key in settings.of_experiment]:
        notify(f"the experiment is for another algorithm, so without its {', '.join(tuned)}.")
    return (
        {key: value for key, value in defaults.items() if key not in foreign},
        {key: value for key, value in chosen.items() if key not in foreign},
    )


def _runs_own(
    owner: type, config: Config, given: Collection[str], checkpoints: CheckpointReader
) -> dict[str, object]:
    """Return a continued run's values for the keys that may not change, and were not given.

    So a default that changes, in `conf/` or in a later release, neither alters nor refuses the run.
    """
    checkpoint, claimed = checkpoints.find(config["log_dir"], quiet=True), claimed_keys(owner)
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
    keys = {*settings_of(owner, "build_agent"), *AGENT_KEYS} - {"device"}
    inherited = inherit(checkpoint, keys, chosen, claimed_keys(owner))
    return _route(owner, inherited | chosen, checkpoints, layered.given), checkpoint


def _layering(owner: type) -> Layering:
    added = added_options(owner)
    return Layering(schema_of(owner), partial(schema.flatten, own=added), added)


def _route(
    owner: type, settings: Config, checkpoints: CheckpointReader, given: frozenset[str]
) -> Router:
    claimed = claimed_keys(owner)
    checked = schema.validate({key: value for key, value in settings.items() if key not in claimed})
    config = {key: value for key, value in checked.items() if key not in claimed}
    config |= {key: settings[key] for key in claimed if key in settings}
    routes = Router(owner, config).call("structure_config", config=dict(config))
    return Router(owner, config, routes, checkpoints, given)
