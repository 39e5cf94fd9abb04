"""The keys that a search varies, and their ranges: from Hydra's syntax to Optuna's."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from briskrl.app.configuration import configure
from briskrl.app.routing import Router
from briskrl.app.schema import OPTIONS, Schema
from briskrl.errors import UserError
from briskrl.settings.composition import from_keywords
from briskrl.settings.layers import leaves, nest_by_name
from briskrl.settings.options import SCORE
from briskrl.settings.overrides import rewrite_override
from briskrl.storage.folder import is_run_folder

Value = bool | int | float | str  # text is in Hydra's syntax
Params = dict[str, Value]
_CHANGE_THE_TASK = ("constraints", "reward_weights")


@dataclass(frozen=True)
class Dimension:
    """One key.

    Attributes:
        prefix: the key as an override begins, with any `++`.
        own: its value in the starting settings, if it has one.
    """

    prefix: str
    distribution: BaseDistribution
    own: Value | None

    @property
    def examples(self) -> list[Value]:
        ends: Any = self.distribution
        return list(ends.choices[:3]) if hasattr(ends, "choices") else [ends.low, ends.high]

    @property
    def ladder(self) -> list[Any]:
        """The choices in order, if all are numbers. A sampler learns more from their ranks."""
        choices = getattr(self.distribution, "choices", ())
        return sorted(choices) if all(type(each) in (int, float) for each in choices) else []

    def override(self, value: Value) -> str:
        return f"{self.prefix}={value}"

    def holds(self, value: Any) -> bool:
        ends: Any = self.distribution
        if hasattr(ends, "choices"):
            return value in ends.choices
        if type(value) not in (int, float) or not ends.low <= value <= ends.high:
            return False
        steps = (value - ends.low) / ends.step if ends.step else 0
        return abs(steps - round(steps)) < 1e-8

    def rounded(self, value: Value) -> Value:
        """Keep the digits that could matter, so that a value can be read and typed."""
        ends = self.distribution
        if not (isinstance(ends, FloatDistribution) and isinstance(value, float)):
            return value
        size = min(value, ends.high - ends.low) if ends.log else ends.high - ends.low
        digits = 12 if ends.step or not size else 2 - math.floor(math.log10(size))
        return min(max(round(value, digits), ends.low), ends.high)


Space = dict[str, Dimension]


def parse(lines: Iterable[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(list(lines))


def as_overrides(ranges: Mapping[str, object], trainer: type) -> list[str]:
    """Spell `hydra.sweeper.params`, or an algorithm's `search_space`, as the command line would."""
    added = Schema(trainer).added
    given = {key: value for key, value in leaves(ranges).items() if value is not None}
    return [rewrite_override(f"{key}={given[key]}", OPTIONS, added, True) for key in given]


def declared_space(start: Router, left_out: Iterable[str]) -> list[Override]:
    """Return the keys that the algorithm declares, less those that the user has set."""
    schema, config = start.schema, start.config
    own = start.given - start.of_experiment
    if (file := config["config_file"]) and is_run_folder(file.parent):  # it lists every key
        usual = configure(start.owner, from_keywords({"algorithm": config["algorithm"]})).config
        own = frozenset(key for key in own if key not in usual or config[key] != usual[key])
    own |= {name.replace(".", "_") for name in left_out}
    declared = schema.algorithm.search_space
    flat = {name: name.replace(".", "_") for name in declared}
    ranges = {k: x for k, x in declared.items() if schema.applies(flat[k]) and flat[k] not in own}
    if not ranges:
        raise UserError(
            f"There is nothing to search: your settings give {', '.join(declared)}. Name a key and"
            " its range, as in 'learning_rate=tag(log, interval(1e-5, 1e-2))'."
        )
    return parse(as_overrides(ranges, start.owner))


def space_of(sweeps: Iterable[Override], start: Router) -> Space:
    own = leaves(nest_by_name(start.stored_settings(), start.schema.options))
    space = {}
    for each in sweeps:
        name = each.key_or_group
        option = start.schema.options.get(name.partition(".")[0])
        is_measure = option and (SCORE in option.shapes or option.key in _CHANGE_THE_TASK)
        if name in ("env", "best_metric", "log_dir") or is_measure:
            raise UserError(
                f"A search cannot vary {name}: the scores of its trials could not be compared. Run"
                " one search for each value."
            )
        try:
            distribution = _distribution(each, is_whole=_is_whole(name, start))
        except ValueError as error:
            raise UserError(f"Cannot search {each.input_line}: {error}") from None
        space[name] = Dimension(each.get_key_element(), distribution, _as_value(own.get(name)))
    return space


def _is_whole(name: str, start: Router) -> bool:
    """Whether the key takes whole numbers, and no others."""
    if (option := start.schema.options.get(name.replace(".", "_"))) is None:
        return False
    kinds = getattr(option.annotation, "__args__", (option.annotation,))
    return int in kinds and float not in kinds


def _as_value(value: object) -> Value | None:
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    return value if isinstance(value, bool | int | float | str) else None


def _distribution(override: Override, is_whole: bool) -> BaseDistribution:
    sweep: Any = override.value()
    is_log = "log" in sweep.tags
    if override.is_interval_sweep():
        if is_whole or isinstance(sweep.start, int):
            return IntDistribution(math.ceil(sweep.start), math.floor(sweep.end), log=is_log)
        return FloatDistribution(sweep.start, sweep.end, log=is_log)
    if override.is_range_sweep():  # as in Python, it leaves out its end
        steps = math.ceil(round((sweep.stop - sweep.start) / sweep.step, 9)) - 1
        if steps < 0:
            raise ValueError("the range is empty.")
        low, high = sorted([sweep.start, round(sweep.start + steps * sweep.step, 12)])
        if all(isinstance(each, int) for each in (sweep.start, sweep.step)):
            return IntDistribution(int(low), int(high), log=is_log, step=abs(int(sweep.step)))
        return FloatDistribution(low, high, log=is_log, step=abs(sweep.step))
    pairs = zip(override.sweep_iterator(), override.sweep_string_iterator(), strict=True)
    choices = [value if isinstance(value, bool | int | float) else text for value, text in pairs]
    return CategoricalDistribution(sorted(choices, key=str) if sweep.shuffle else choices)
