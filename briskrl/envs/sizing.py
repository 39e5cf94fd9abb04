"""Choose how many elements each Sequence and Graph is padded to, from some random steps."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from briskrl.envs.adapters.old_gym import five_values
from briskrl.envs.variants import EnvSlot
from briskrl.episodes import Info
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import UNSUPPORTED, refuse_undeclared
from briskrl.spaces.sets import FEWEST_ELEMENTS, MOST_ELEMENTS, Elements, given_limits, read_sets
from briskrl.spaces.values import as_flag

_STEPS = 256
_SPARE = 1.5


def with_sets_sized(
    layout: Layout, slot: EnvSlot, seed: int
) -> tuple[Layout, tuple[object, Info] | None]:
    """Return the layout with its capacities, and the last observation and info if it has played.

    The room that a run has had already is kept, so that it resumes with the same bits.
    """
    encoding, sets = layout.encoding, layout.observations.sets
    limits, room = given_limits(encoding.max_entities, sets), encoding.room
    known = limits.keys() | (() if room.evaluating else room.capacities.keys())
    found, latest = dict.fromkeys(layout.capacities.keys() - known, 0), None
    if found:
        for elements, latest in _random_steps(layout, slot, seed):
            if encoding.ignore_keys != UNSUPPORTED:  # a first observation may have no element
                refuse_undeclared(layout.observation_space, latest[0])
            found = {name: max(most, elements[name][1]) for name, most in found.items()}
    capacities = {
        name: min(max(FEWEST_ELEMENTS, math.ceil(_SPARE * most)), MOST_ELEMENTS)
        for name, most in found.items()
    }
    if layout.choosing and (name := layout.choosing.elements.name) in found:
        capacities[name] = min(capacities[name], max(found[name], slot.choices))
    for name, capacity in (capacities | limits).items():
        capacities[name] = max(capacity, room.capacities.get(name, 0))
    room = room._replace(capacities={**room.capacities, **capacities}, limited=tuple(limits))
    spaces = layout.observation_space, layout.action_space
    return Layout(*spaces, replace(encoding, room=room), layout.masked), latest


def _random_steps(
    layout: Layout, slot: EnvSlot, seed: int
) -> Iterator[tuple[Elements, tuple[object, Info]]]:
    """Yield each set's elements, with the observation and the info."""
    generator = np.random.default_rng(seed)
    observation, info = slot.reset(seed)
    for step in range(1, _STEPS):
        elements = read_sets(layout.observations.structures, observation)
        yield elements, (observation, info)
        given = slot.mask(layout, observation, info) if layout.masked else None
        if choosing := layout.choosing:
            _, count = elements[choosing.elements.name]
            legal = choosing.legal(count, given, slot.choices)
            action = choosing.action_space.start + generator.choice(np.flatnonzero(legal))
        else:
            mask = None if given is None else layout.read_mask(given)[None]
            (action,) = layout.actions.decode(layout.actions.draw_at_random(generator, 1, mask))
        observation, _, terminated, truncated, info = five_values(slot.env.step(action))
        if as_flag(terminated, "terminated") or as_flag(truncated, "truncated"):
            observation, info = slot.reset(seed + step)
        info = info or {}
    yield read_sets(layout.observations.structures, observation), (observation, info)
