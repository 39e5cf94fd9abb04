"""From composed settings to a router: the one path of the command line, `main` and `train`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from briskrl.algorithm import Algorithm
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


class Draft:
    """What can be read of the settings before the algorithm, and so the schema, is known."""

    def __init__(self, owner: type, composition: Composition) -> None:
        self._owner, self._composition = owner, composition
        self._layers = Layering(composition, OPTIONS, Schema(owner).added)
        keys = "mode", "log_dir", "load_path", "vec_normalize_path", "trust_code"
        self.settings = self._layers.peek(*keys)

    def method(self, earlier: Checkpoint | None = None) -> Method:
        """Return the one that is named, or else the earlier run's, or else the default."""
        named = self._layers.algorithm or (earlier and stored_algorithm(earlier, self.settings))
        named = named or default_algorithm(self._owner) or self._layers.default
        return find_method(self._owner, named, self._composition)

    def remember(self, schema: Schema, own: Config, whole: Config) -> None:
        """What is inherited is trusted already, unless only `trust_code` has let it in."""
        if self.settings.get("trust_code"):
            whole = {**own, "algorithm": self._layers.algorithm and own["algorithm"]}
        for key, value in stored(whole).items():
            remember(risks_in(key, value, schema.options.get(key)))


def configure(owner: type, composition: Composition) -> Router:
    """Layer the settings, validate them, and route them to the trainer's hooks."""
    draft, checkpoints = Draft(owner, composition), CheckpointReader()
    log_dir = hydra_job.job_folder(draft.settings.get("log_dir"))
    mode, continued, source = draft.settings.get("mode", "train"), None, None
    if log_dir and mode == "train":
        continued = continued_checkpoint(log_dir, checkpoints)
    if draft.settings.get("load_path") and not continued:  # what that started from may be gone
        source = checkpoints.find_source(draft.settings, quiet=True)

    before = ALGORITHMS.get(str(source.state["settings"].get("algorithm"))) if source else None
    method = draft.method(None if before and before.has_usual_agent else continued or source)
    schema = method.schema
    settings = layer_settings(method, composition, _swept(owner, composition))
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
    if continued:
        run = continued_run(schema, continued)
        config = with_runs_own(schema, own, given, settings.of_experiment, run)
    elif source:
        keys = schema.keys(AGENT) | (set() if mode == "export" else schema.keys(ENV))
        config = with_inherited(defaults, chosen, keys, stored_run(schema, source))
    draft.remember(schema, own, config)
    return _route(schema, config, checkpoints, given, settings.of_experiment)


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
        notify(
            f"the experiment is for another algorithm, so without its {', '.join(sorted(tuned))}."
        )
    defaults = {key: value for key, value in settings.defaults.items() if schema.applies(key)}
    return Settings(defaults, chosen, settings.given, settings.of_experiment)


def configure_policy(
    owner: type, path: str | Path, settings: Mapping[str, object]
) -> tuple[Router, Checkpoint]:
    """Return a saved policy, and a router that builds its agent."""
    composition, checkpoints = from_keywords({**settings, "load_path": path}), CheckpointReader()
    draft = Draft(owner, composition)
    checkpoint = checkpoints.find_source(draft.settings)
    method = draft.method(checkpoint)
    schema, layered = method.schema, layer_settings(method, composition)
    chosen = {key: value for key, value in layered.chosen.items() if key in layered.given}
    inherited = stored_run(schema, checkpoint).inherit(schema.keys(AGENT), chosen)
    draft.remember(schema, chosen, chosen)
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
