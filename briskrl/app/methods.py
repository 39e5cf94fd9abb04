"""What `algorithm=` names: a preset in conf/algorithm, an `Algorithm`, or a `Trainer` subclass."""

import inspect
from dataclasses import dataclass

from briskrl.algorithm import Algorithm
from briskrl.app.schema import ALGORITHMS, Schema
from briskrl.errors import UserError
from briskrl.imports import locate
from briskrl.settings.composition import Composition
from briskrl.settings.presets import Layer, check_choices, is_import_path, spell_choice
from briskrl.settings.stored_form import plain, refuse_placeholders


@dataclass(frozen=True)
class Method:
    """A trainer with an algorithm.

    Attributes:
        name: what the run stores as its `algorithm`.
        presets: the defaults of what `name` stands for, the lowest layer first.
        of_trainer: those of a trainer that it does not stand for.
    """

    name: str
    schema: Schema
    presets: list[Layer]
    of_trainer: list[Layer]


def find_method(owner: type, named: object, composition: Composition) -> Method:
    own_preset = []
    if isinstance(named, str) and not is_import_path(named):
        if not any((each / f"algorithm/{named}.yaml").exists() for each in composition.folders):
            check_choices({"algorithm": named})
        preset = composition.preset(f"algorithm/{spell_choice('algorithm', named)}")
        own_preset, named = [preset], preset.unwrapped().settings.get("algorithm", "ppo")
    refuse_placeholders("algorithm", named)
    try:
        found = ALGORITHMS.get(named) or locate(named) if isinstance(named, str) else named
    except UserError as error:  # a stored run may name a class that has moved
        raise UserError(f"algorithm={named}: {error} Give algorithm= as it is named now.") from None
    name = named if named in ALGORITHMS else plain(found)

    if owner.__module__ == "__main__" and getattr(found, "__name__", None) == owner.__name__:
        found = owner  # the same file, imported a second time
    if isinstance(found, type) and issubclass(found, owner):
        inner = find_method(found, default_algorithm(found) or "ppo", composition)
        return Method(name, inner.schema, inner.presets + inner.of_trainer + own_preset, [])
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise UserError(
            f"algorithm={name} is no subclass of briskrl.Algorithm or {owner.__name__}."
        )
    if inspect.isabstract(found):
        raise UserError(f"algorithm={name} needs the method learner(self, parts).")
    names = {kind: each for each, kind in ALGORITHMS.items()}
    nearest = [names[base] for base in found.__mro__ if base in names][:1]
    schema = Schema(owner, found)
    presets = [composition.preset(f"algorithm/{each}") for each in nearest]
    presets += map(Layer, schema.algorithm_defaults())
    return Method(
        names.get(found, name),
        schema,
        presets + own_preset,
        [*map(Layer, schema.trainer_defaults())],
    )


def default_algorithm(owner: type) -> object:
    named = [each["algorithm"] for each in Schema(owner).trainer_defaults() if "algorithm" in each]
    return named[-1] if named else None
