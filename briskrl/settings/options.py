"""Declare the options of a schema, and check values against their annotations."""

import copy
import dataclasses
import inspect
import math
import os
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, TypeVar

from briskrl.credentials import Secret
from briskrl.errors import UserError, did_you_mean

Section = TypeVar("Section")
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_WORDS |= {Path: "a path", dict: "a mapping", list: "a list", tuple: "a list", type(None): "null"}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Shapes(Flag):
    """What a key decides."""

    NOTHING = 0
    AGENT = auto()  # how the agent is built, so that `load_path` hands it down
    OUTPUTS = auto()  # what the same weights compute
    POLICY = AGENT | OUTPUTS
    ENV = auto()  # which environments are played, so that `load_path` hands it down
    SCORE = auto()  # what an evaluation measures
    START = auto()  # only how a run begins


AGENT, POLICY, ENV, SCORE, START = (
    Shapes.AGENT,
    Shapes.POLICY,
    Shapes.ENV,
    Shapes.SCORE,
    Shapes.START,
)
# From a run that is built: whether a key has an effect. See `unused_keys`.
Needs = Callable[[Any], object]


def option(
    default: object,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    free: bool = False,
    inert: bool = False,
    per_call: bool = False,
    names_code: bool = False,
    shapes: Shapes = Shapes.NOTHING,
    needs: Needs | None = None,
) -> Any:
    """Declare a field of a section, which is a dataclass.

    Args:
        free: it may be given another value when a run is continued.
        inert: it changes neither the method nor the score, so it is free, and `compare` ignores it.
        per_call: it describes one call or one machine, so it is inert, and is never inherited.
        names_code: text in it may be an import path with dots alone, as in `my_module.MyNet`.
    """
    facts = {"help": help, "least": least, "above": above, "most": most, "shapes": shapes}
    facts |= {"free": free or inert or per_call, "inert": inert or per_call}
    facts |= {"per_call": per_call, "names_code": names_code}
    metadata = {**facts, "needs": (needs,) if needs else ()}
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


@dataclass(frozen=True)
class Option:
    name: str  # as it is typed: `schedule.learning_rate`
    annotation: Any
    default: object = None
    topic: str = ""
    help: str = ""
    least: float | None = None
    above: float | None = None
    most: float | None = None
    free: bool = False
    inert: bool = False
    per_call: bool = False
    names_code: bool = False
    shapes: Shapes = Shapes.NOTHING
    needs: tuple[Needs, ...] = ()

    @property
    def key(self) -> str:
        """Its flat name, by which a hook asks for it."""
        return self.name.replace(".", "_")

    @property
    def section(self) -> str:
        return self.name.rpartition(".")[0]

    def check(self, value: object) -> Any:
        """Return the value in its clean form, or raise an error that names the option."""
        try:
            clean = _convert(value, self.annotation)
        except (TypeError, ValueError, OverflowError):
            words = [word for each in _alternatives(self.annotation) for word in _words(each)]
            hint = did_you_mean(value, words) if isinstance(value, str) else ""
            raise UserError(f"{self.name}={value!r} must be {' or '.join(words)}.{hint}") from None
        numbers = clean if isinstance(clean, list) else [clean]
        for number in numbers:
            if type(number) in (int, float) and not self._admits(number):
                limits = {"at least": self.least, "above": self.above, "at most": self.most}
                wanted = " and ".join(f"{word} {n}" for word, n in limits.items() if n is not None)
                raise UserError(f"{self.name}={value} is out of range: it must be {wanted}.")
        return clean

    def _admits(self, number: float) -> bool:
        return (
            (self.least is None or number >= self.least)
            and (self.above is None or number > self.above)
            and (self.most is None or number <= self.most)
        )


@cache
def options_of(kind: type, section: str = "") -> dict[str, Option]:
    """Return a dataclass's options, by field.

    Each is in the `section` that the class which declares it names, or else in the given one. That
    class's docstring is its topic, and its `needs` holds for all its fields.
    """
    found, annotations = {}, typing.get_type_hints(kind)
    for field in dataclasses.fields(kind):
        owner = next(x for x in reversed(kind.__mro__) if field.name in inspect.get_annotations(x))
        name = f"{vars(owner).get('section', section)}.{field.name}".lstrip(".")
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        if default is dataclasses.MISSING:
            raise UserError(f"{kind.__qualname__}.{field.name} needs a default.")
        topic = str(owner.__doc__).partition("\n")[0]
        if topic.startswith(f"{owner.__name__}("):  # a dataclass with no docstring of its own
            topic = f"The section {section}."
        declared = Option(name, annotations[field.name], default, topic, **field.metadata)
        if "needs" in vars(owner):
            declared = dataclasses.replace(declared, needs=(vars(owner)["needs"], *declared.needs))
        found[field.name] = declared
    return found


def read_section(kind: type[Section], flat: Mapping[str, Any], section: str = "") -> Section:
    """Return the values of a dataclass's options, from a whole flat config."""
    options = options_of(typing.cast(type, kind), section)
    return kind(**{field: flat[each.key] for field, each in options.items()})


def name_of(key: str, options: Mapping[str, Option]) -> str:
    """Return a flat key as users type it. One that only a hook names stays as it is."""
    return options[key].name if key in options else key


def is_text(annotation: object) -> bool:
    """Whether the type is text or a path, so that `1.10` is no number."""
    kinds = [each for each in _alternatives(annotation) if each is not type(None)]
    return all(each in (str, Path) for each in kinds)


def is_path(annotation: object) -> bool:
    return Path in _alternatives(annotation)


def is_text_list(annotation: object) -> bool:
    kinds = [each for each in _alternatives(annotation) if each is not type(None)]
    return all(each in (list[str], list[Path]) for each in kinds)


def _alternatives(annotation: object) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _words(annotation: Any) -> list[str]:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Literal:
        return list(arguments)
    if origin not in _WORDS and origin is not Callable:
        return [f"of a type that a file can hold, and {annotation} is none"]
    return [_WORDS.get(origin, "a callable")]


def _convert(value: object, annotation: object) -> Any:
    alternatives = _alternatives(annotation)
    if value is None and type(None) in alternatives:
        return None
    for alternative in alternatives[:-1]:
        try:
            return _convert_to(value, alternative)
        except (TypeError, ValueError, OverflowError):
            continue
    return _convert_to(value, alternatives[-1])


def _convert_to(value: Any, annotation: object) -> Any:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    word = value.strip().lower() if isinstance(value, str) else None
    if origin in (Any, object) or (origin is type(None) and value is None):
        return value
    if origin is Literal and word in arguments:
        return word
    if origin is bool and (isinstance(value, bool) or word in _TRUTH):
        return _TRUTH[word] if word else value
    if origin in (int, float) and isinstance(value, Real | str) and not isinstance(value, bool):
        return _number(value, origin)
    if origin is str and isinstance(value, str | int | float) and not isinstance(value, bool):
        return value if isinstance(value, Secret) else str(value)
    is_named = not isinstance(value, bool) and isinstance(value, str | int | os.PathLike)
    if origin is Path and is_named and value != "":
        return Path(str(value)).expanduser().absolute()
    arguments = arguments or (Any, Any)  # of a bare `list` or `dict`
    if origin is dict and isinstance(value, Mapping):
        return {key: _convert(item, arguments[1]) for key, item in value.items()}
    if origin is list and isinstance(value, list | tuple):
        return [_convert(item, arguments[0]) for item in value]
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_convert(item, arguments[0]) for item in value)
    if getattr(origin, "__name__", "") == "Callable" and callable(value):
        return value
    raise TypeError


def _number(value: Any, kind: type) -> float:
    if kind is int and isinstance(value, Integral):
        return int(value)
    number = float(value)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    return int(number) if kind is int else number
