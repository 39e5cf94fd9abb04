"""All the keys of one run: the shared ones, each algorithm's, and those that a trainer adds."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter
from typing import Any

from briskrl import config
from briskrl.algorithm import BUILT_IN, Algorithm
from briskrl.app.hooks import own_parameters, settings_of
from briskrl.datasets.settings import DatasetSettings
from briskrl.definitions import is_built_in
from briskrl.errors import UserError, did_you_mean
from briskrl.games.settings import MultiAgentSettings, SelfPlaySettings
from briskrl.imports import locate
from briskrl.migrations import OWN
from briskrl.replay.settings import ReplaySettings
from briskrl.rewards.settings import GAILSettings, RewardSettings, RNDSettings
from briskrl.settings.layers import flatten, nest_by_name
from briskrl.settings.options import Option, Shapes, name_of, options_of
from briskrl.settings.schema_node import store_schema
from briskrl.settings.spellings import Flat
from briskrl.settings.stored_form import refuse_placeholders

ALGORITHMS: dict[str, type[Algorithm]] = {name: locate(path) for name, path in BUILT_IN.items()}
_SECTIONS: list[type] = [*config.SECTIONS, ReplaySettings, MultiAgentSettings, SelfPlaySettings]
_SECTIONS += [DatasetSettings, RewardSettings, GAILSettings, RNDSettings]
_SHARED = {each.key: each for kind in _SECTIONS for each in options_of(kind).values()}
OPTIONS = _SHARED | {x.key: x for kind in ALGORITHMS.values() for x in kind.options()}
DEFAULTS = {key: each.default for key, each in OPTIONS.items()}
_HOOK_OF = {Shapes.AGENT: "build_agent", Shapes.ENV: "make_env"}

# Untyped, because Hydra would refuse 1e6 for an int and turn false into "False".
store_schema(nest_by_name(DEFAULTS, OPTIONS))


def _taken_by(algorithm: type[Algorithm]) -> set[str]:
    listed = algorithm.shared_keys
    shared = {key for key, each in _SHARED.items() if {each.name, each.section} & listed}
    return shared | {each.key for each in algorithm.options()}


_TAKEN = {name: _taken_by(algorithm) for name, algorithm in ALGORITHMS.items()}
_FOR_ALL = OPTIONS.keys() - set().union(*_TAKEN.values())


@dataclass(frozen=True)
class Schema:
    """The keys under one trainer and one algorithm."""

    owner: type
    algorithm: type[Algorithm] = ALGORITHMS["ppo"]

    @cached_property
    def options(self) -> dict[str, Option]:
        """By flat key: briskrl's, with the algorithm's own."""
        own, name = {each.key: each for each in self.algorithm.options()}, self.algorithm.__name__
        for key, each in own.items():
            if key in _SHARED or each.section in _SHARED:
                raise UserError(f"{name} has {each.name}, which is taken. Set Settings.section.")
        known = {text for each in _SHARED.values() for text in (each.name, each.section)}
        for key in self.algorithm.shared_keys - known:
            raise UserError(f"{name}.shared_keys has no key {key}.{did_you_mean(key, known)}")
        return OPTIONS | own

    @cached_property
    def _named(self) -> dict[str, Parameter]:
        """What the overrides of hooks ask of the config."""
        return {key: each for _, key, each in own_parameters(self.owner)}

    @cached_property
    def in_signatures(self) -> dict[str, object]:
        """The overrides' defaults for what has the name of one of our keys or sections."""
        taken = {*self.options, *(each.section for each in self.options.values())}
        named = self._named.items()
        return {
            k: each.default for k, each in named if k in taken and each.default is not each.empty
        }

    @cached_property
    def added(self) -> dict[str, Parameter]:
        """The options that only the hooks have. A migrated run may have those that start `OWN`."""
        apart = {OWN + key: Parameter(key, Parameter.KEYWORD_ONLY) for key in self.in_signatures}
        return apart | {key: each for key, each in self._named.items() if key not in self.options}

    def algorithm_defaults(self) -> Iterator[Mapping[str, object]]:
        return (_defaults_in(base) for base in reversed(self.algorithm.__mro__))

    def trainer_defaults(self) -> Iterator[Mapping[str, object]]:
        """Yield each class's, from its hooks' signatures and then from its `defaults`."""
        parameters = list(own_parameters(self.owner))
        for base in reversed(self.owner.__mro__):
            found: Flat = {}
            for kind, key, each in parameters:
                is_default = (
                    kind is base and key in self.options and self._is_valid(key, each.default)
                )
                if is_default and found.setdefault(key, each.default) != each.default:
                    raise UserError(f"The hooks of {base.__name__} have two defaults for {key}.")
            yield from (found, _defaults_in(base))

    def _is_valid(self, key: str, default: object) -> bool:
        with suppress(UserError):
            self.options[key].check(default)
            return default is not Parameter.empty
        return False

    @cached_property
    def _taken(self) -> set[str]:
        preset = {key for each in self.algorithm_defaults() for key in flatten(each, self.options)}
        return _FOR_ALL | _taken_by(self.algorithm) | preset | {*self._named, *self.added}

    def applies(self, key: str) -> bool:
        return key in self._taken

    def is_named(self, key: str) -> bool:
        """Whether an override of a hook takes it."""
        return key in self._named

    def keys(self, shapes: Shapes) -> set[str]:
        """Return those that decide this. Any of an outside algorithm may shape its agent."""
        found = {key for key, each in self.options.items() if shapes in each.shapes}
        if shapes in _HOOK_OF:
            named = settings_of(self.owner, _HOOK_OF[shapes]).keys()
            found |= {*named, *({OWN + key for key in named} & self.added.keys())}
        if shapes is Shapes.AGENT and not is_built_in(self.algorithm):
            found |= {each.key for each in self.algorithm.options()}
        return found - {"seed", "device", "log_dir", "num_envs"}

    def name_of(self, key: str) -> str:
        return name_of(key, self.options)

    def is_free(self, key: str) -> bool:
        return key in self.options and self.options[key].free

    def validate(self, settings: Mapping[str, Any], settled: frozenset[str] = frozenset()) -> Flat:
        """Fill in the defaults, check each value, and refuse what cannot go together."""
        if settings.get("curriculum_tasks") and "curriculum_kind" not in settings:
            raise UserError("curriculum.tasks is given, so add curriculum=staged or adaptive.")
        for key, default in self.in_signatures.items():
            is_usable = default is None or key not in self.options or self._is_valid(key, default)
            if not (is_usable or OWN + key in settings):
                raise UserError(
                    f"A hook of {self.owner.__name__} has {key}={default!r}, which is no value of"
                    f" briskrl's key {self.name_of(key)}. If the option is your own, rename it."
                )
        flat = {key: each.default for key, each in self.options.items()} | dict(settings)
        for key in flat.keys() - {"algorithm"}:  # which has been found already
            refuse_placeholders(key, flat[key])
        flat |= {key: each.check(flat[key]) for key, each in self.options.items()}
        flat = config.validate(flat | self.algorithm.derived_settings(flat, settled))
        method = self.algorithm(flat)
        method.check(method.config)
        return flat


def _defaults_in(base: type) -> Mapping[str, object]:
    defaults: Mapping[str, object] = vars(base).get("defaults", {})
    if not isinstance(defaults, Mapping) or "callbacks" in defaults:
        raise UserError(
            f"{base.__name__}.defaults must map keys to values, without callbacks, which a user's"
            " would replace. Return those from Algorithm.callbacks or the hook build_callbacks."
        )
    return defaults


def about_foreign(name: str, algorithm: str) -> str:
    owners = ", ".join(each for each in ALGORITHMS if name.replace(".", "_") in _TAKEN[each])
    text = f"{name} does not apply to algorithm={algorithm}. It is for {owners or 'another'}."
    return text if algorithm in ALGORITHMS else f"{text} To take it, list it in shared_keys."
