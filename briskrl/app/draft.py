"""The settings of one call: first enough of them to find the method, and then all."""

from collections.abc import Sequence
from contextlib import suppress

from briskrl.app.hooks import is_overridden
from briskrl.app.methods import Method, default_algorithm, find_method
from briskrl.app.own_settings import stored_algorithm
from briskrl.app.routing import Config
from briskrl.app.schema import OPTIONS, Schema, about_foreign
from briskrl.errors import UserError, notify
from briskrl.migrations import FIRST_DEFAULTS
from briskrl.settings.composition import Composition
from briskrl.settings.layering import Layering, Settings
from briskrl.settings.options import name_of
from briskrl.settings.stored_form import stored
from briskrl.settings.trust import remember, risks_in
from briskrl.storage.checkpoints import Checkpoint


class Draft:
    """Its `settings` are those that are read before the method, and so the schema, is known."""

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

    def settings_of(self, method: Method, swept: Sequence[str] = ()) -> Settings:
        """Return those that apply. Refuse a given key of an algorithm that is not swept."""
        schema = method.schema
        others = self._schemas(swept)
        known = *self._schemas([self._layers.tuned_for]), *others, schema
        options = {key: x for each in known for key, x in each.options.items()}
        added = {key: x for each in known for key, x in each.added.items()}
        layers = Layering(self._composition, options, added)
        settings = layers.combine(method.name, method.presets, method.of_trainer)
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
                refused.append(name_of(key, options))
        if refused:
            raise UserError("\n".join(about_foreign(name, method.name) for name in refused))
        if tuned:
            listed = ", ".join(sorted(tuned))
            notify(f"the experiment is for another algorithm, so without its {listed}.")
        defaults = {key: value for key, value in settings.defaults.items() if schema.applies(key)}
        return Settings(defaults, chosen, settings.given, settings.of_experiment)

    def _schemas(self, names: Sequence[object]) -> list[Schema]:
        found = []
        for name in filter(None, names):
            with suppress(UserError):  # a run of that one would say what is wrong
                found.append(find_method(self._owner, name, self._composition).schema)
        return found

    def remember(self, schema: Schema, own: Config, whole: Config) -> None:
        """What is inherited is trusted already, unless only `trust_code` has let it in."""
        if self.settings.get("trust_code"):
            whole = {**own, "algorithm": self._layers.algorithm and own["algorithm"]}
        for key, value in stored(whole).items():
            remember(risks_in(key, value, schema.options.get(key)))
