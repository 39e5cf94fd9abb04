"""From composed settings to a router: the one path of the command line, `main` and `train`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from briskrl.app.hooks import is_overridden
from briskrl.app.methods import Method, default_algorithm, find_method
from briskrl.app.own_settings import (
    continued_checkpoint,
    continued_run,
    stored_algorithm,
    stored_run,
    with_runs_own,
)
from briskrl.app.routing import Config, Router
from briskrl.app.schema import ALGORITHMS, OPTIONS, Schema, about_foreign
from briskrl.errors import UserError, notify
from briskrl.migrations import FIRST_DEFAULTS
from briskrl.settings import hydra_job
from briskrl.settings.composition import Composition, from_keywords
from briskrl.settings.inherit import with_inherited
from briskrl.settings.layering import Layering, Settings
from briskrl.settings.layers import merge
from briskrl.settings.options import AGENT, ENV
from briskrl.settings.presets import Layer
from briskrl.settings.spellings import Flat
from briskrl.settings.trust import remember, risks_in
from briskrl.settings.yaml_files import stored
from briskrl.storage.checkpoints import Checkpoint
from briskrl.storage.sources import CheckpointReader

_BEFORE_THE_REST = ("mode", "log_dir", "load_path", "vec_normalize_path", "trust_code")


def configure(owner: type, composition: Composition) -> Router:
    """Layer the settings, validate them, and route them to the trainer's hooks."""
    draft, checkpoints = Layering(composition, OPTIONS, Schema(owner).added), CheckpointReader()
    own = draft.peek(*_BEFORE_THE_REST)
    log_dir, mode = hydra_job.job_folder(own.get("log_dir")), own.get("mode", "train")
    continued = continued_checkpoint(log_dir, checkpoints) if log_dir and mode == "train" else None
    source = None
    if own.get("load_path") and not continued:  # what a continued run started from may be gone
        source = checkpoints.find_source(own, quiet=True)

    before = ALGORITHMS.get(str(source.state["settings"].get("algorithm"))) if source else None
    earlier = None if before and before.has_usual_agent else continued or source
    named = draft.algorithm or (earlier and stored_algorithm(earlier, own))
    method = find_method(owner, named or default_algorithm(owner) or draft.default, composition)
    schema, settings = (
        method.schema,
        layer_settings(method, composition, _swept(owner, composition)),
    )
    defaults, chosen = settings.defaults, settings.chosen | {"log_dir": log_dir}

    if before and mode == "train":
        guards = before.defaults_after(schema.algorithm, defaults | chosen)
        if guards := {key: value for key, value in guards.items() if key not in chosen}:
            listed = " ".join(f"{schema.name_of(k)}={str(x).lower()}" for k, x in guards.items())
            notify(f"load_path is a cloned policy, so {listed}.")
        defaults = defaults | guards
    if mode in ("eval", "export"):
        if chosen.pop("dataset_path", None) and chosen.get("config_file") is None:
            notify("nothing uses dataset.path in this mode. mode=record writes the episodes there.")
    elif mode == "record":  # a text can be recorded only in the process that made its tokens
        chosen["num_workers"] = 0

    # A model of SB3's keeps its network and its inputs, whatever an experiment's preset says.
    is_model = source and "is_sb3" in source.state and not chosen.get("load_partial")
    if (model := source if is_model else continued) and own.get("load_path"):
        of_model = {*schema.keys(AGENT), "frame_padding"} & model.state["settings"].keys()
        for key in of_model & settings.of_experiment & chosen.keys():
            defaults = defaults | {key: chosen.pop(key)}
    config, given = merge(defaults, chosen), settings.given & chosen.keys()
    if continued:
        run = continued_run(schema, continued)
        config = with_runs_own(schema, config, given, settings.of_experiment, run)
    elif source:
        keys = schema.keys(AGENT) | (set() if mode == "export" else schema.keys(ENV))
        config = with_inherited(defaults, chosen, keys - {"algorithm"}, stored_run(schema, source))
    # All that is inherited is trusted already, unless only `trust_code` has let it in.
    typed = merge(defaults, chosen) | ({} if draft.algorithm else {"algorithm": None})
    _remember(schema, typed if config.get("trust_code") else config)
    return _route(schema, config, checkpoints, given, settings.of_experiment)


def _swept(owner: type, composition: Composition) -> list[Schema]:
    found = []
    for name in hydra_job.swept_algorithms():
        with suppress(UserError):  # its own job says what is wrong
            found.append(find_method(owner, name, composition).schema)
    return found


def layer_settings(
    method: Method, composition: Composition, others: Sequence[Schema] = ()
) -> Settings:
    """Return those that apply. Refuse a given key of another algorithm.

    Args:
        others: of the other jobs of a sweep. Their keys are left out in silence.
    """
    schema = method.schema
    options = {key: x for each in (*others, schema) for key, x in each.options.items()}
    added = {key: x for each in (*others, schema) for key, x in each.added.items()}
    layers = Layering(composition, options, added)
    settings = layers.combine(method.name, method.presets, map(Layer, schema.trainer_defaults()))
    if method.name == "ppo" and is_overridden(schema.owner, "build_learner") and not others:
        return settings  # the user's own learner may take any key

    chosen, refused, tuned = dict(settings.chosen), [], []
    for key in [key for key in chosen if not schema.applies(key)]:
        value = chosen.pop(key)
        # A run's config.yaml gives every key, and says nothing by those at their defaults.
        usual = (options[key].default, FIRST_DEFAULTS.get(key)) if key in options else ()
        is_silent = value is None or (chosen.get("config_file") is not None and value in usual)
        if key in settings.of_experiment:
            tuned.append(schema.name_of(key))
        elif key in settings.given and not (is_silent or any(x.applies(key) for x in others)):
            refused.append(about_foreign(key, method.name))
    if refused:
        raise UserError("\n".join(refused))
    if tuned:
        notify(f"the experiment is for another algorithm, so without its {', '.join(tuned)}.")
    defaults = {key: value for key, value in settings.defaults.items() if schema.applies(key)}
    return Settings(defaults, chosen, settings.given, settings.of_experiment)


def _remember(schema: Schema, given: Config) -> None:
    for key, value in stored(given).items():
        remember(risks_in(key, value, schema.options.get(key)))


def configure_policy(
    owner: type, path: str | Path, settings: Mapping[str, object]
) -> tuple[Router, Checkpoint]:
    """Return a saved policy, and a router that builds its agent."""
    composition, checkpoints = from_keywords({**settings, "load_path": path}), CheckpointReader()
    draft = Layering(composition, OPTIONS, Schema(owner).added)
    own = draft.peek(*_BEFORE_THE_REST)
    checkpoint = checkpoints.find_source(own)
    method = find_method(owner, draft.algorithm or stored_algorithm(checkpoint, own), composition)
    schema, layered = method.schema, layer_settings(method, composition)
    chosen = {key: value for key, value in layered.chosen.items() if key in layered.given}
    inherited = stored_run(schema, checkpoint).inherit(schema.keys(AGENT), chosen)
    _remember(schema, chosen | ({} if draft.algorithm else {"algorithm": None}))
    return _route(schema, chosen | inherited, checkpoints, layered.given), checkpoint


def _route(
    schema: Schema,
    settings: Flat,
    checkpoints: CheckpointReader,
    given: frozenset[str],
    of_experiment: frozenset[str] = frozenset(),
) -> Router:
    router = Router(schema, schema.validate(settings, given), checkpoints, given, of_experiment)
    router.routes = router.call("structure_config", config=dict(router.config))
    return router
