"""Find out, from a few random steps, whether an environment repeats itself."""

import copy
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from briskrl.envs.contract import IDLE, Envs
from briskrl.seeding import derive_seed, separate_randomness

_MOST_STEPS, _FEWEST_STEPS, _SECONDS = 2000, 4, 0.3
_SHORT_TRACES = 32  # how many episodes `_forgets_its_past` begins
_CHEAP_SECONDS = 0.01  # it is skipped if beginning one takes longer
_MOST_ATTEMPTS = 20
_SEED = derive_seed("probe")

Trace = list[bytes]  # all that each step has shown


class Behaviour(NamedTuple):
    """What an environment does beside what its interface says."""

    repeats: bool = True  # a seed, the actions and the global generators decide an episode
    has_whole_state: bool = False  # if it does not repeat: it does after `load_state_dict`
    draws_globally: bool = False
    shares_world: bool = False  # resetting another instance disturbs its episode


def probe(envs: Envs, neighbour: tuple[Envs, int] | None) -> Behaviour:
    """Play the first of these single environments again and again, at last beside a neighbour."""
    for _ in range(_MOST_ATTEMPTS):
        with suppress(_CutShort):
            return _probe(envs, neighbour)
    return Behaviour(repeats=False)


class _CutShort(Exception):
    """The environment has been restarted, which says nothing of how it behaves."""


def _probe(envs: Envs, neighbour: tuple[Envs, int] | None) -> Behaviour:
    first = trace(envs, _MOST_STEPS, seconds=_SECONDS)
    again = partial(trace, envs, len(first) - 1)
    if again() != first or not _forgets_its_past(envs):
        return Behaviour(repeats=False, has_whole_state=_repeats_from_state(envs, again))
    draws_globally = again(global_seed=_SEED + 1) != first
    if neighbour is None:
        return Behaviour(draws_globally=draws_globally)

    def disturb() -> None:
        others, index = neighbour
        with separate_randomness(_SEED + 1):  # a global generator is no shared world
            others.buffers.set_next(index, _SEED + 1, task=0)
            others.reset([index])
            others.buffers.seeds[index] = IDLE
            others.reset([index])

    is_disturbed = again(meanwhile=disturb) != first
    if is_disturbed and again() != first:  # it changes every few resets
        return Behaviour(repeats=False, has_whole_state=_repeats_from_state(envs, again))
    return Behaviour(draws_globally=draws_globally, shares_world=is_disturbed)


def _repeats_from_state(envs: Envs, play: Callable[[], Trace]) -> bool:
    if not envs.identity.offers_state:
        return False
    states, first = copy.deepcopy(envs.own_states()), play()
    envs.restore_own_states(states)
    return play() == first


def _forgets_its_past(envs: Envs) -> bool:
    """Check that no episode depends on the one before, by beginning many in two orders."""
    started = time.monotonic()
    trace(envs, 2)
    if time.monotonic() - started > _CHEAP_SECONDS:
        return True
    seeds = range(_SEED, _SEED + _SHORT_TRACES)
    forwards = {seed: trace(envs, 2, seed=seed) for seed in seeds}
    return all(trace(envs, 2, seed=seed) == forwards[seed] for seed in reversed(seeds))


def trace(
    envs: Envs,
    steps: int,
    *,
    seed: int = _SEED,
    global_seed: int = _SEED,
    meanwhile: Callable[[], None] | None = None,
    seconds: float = np.inf,
) -> Trace:
    """Play the start of an episode in the first environment, with random actions."""
    buffers, generator = envs.buffers, np.random.default_rng(seed)

    def observed() -> bytes:
        return b"".join(field[0].tobytes() for field in buffers.observations.values())

    with separate_randomness(global_seed):
        buffers.seeds[:], buffers.tasks[:] = IDLE, 0
        buffers.seeds[0] = seed
        envs.reset()
        buffers.seeds[0] = IDLE
        seen, deadline = [observed()], time.monotonic() + seconds
        actions = np.zeros_like(buffers.actions)
        for step in range(steps):
            if meanwhile and step < 2:
                meanwhile()
            mask = buffers.observations["mask"][:1] if envs.layout.has_mask else None
            actions[:1] = envs.layout.actions.draw_at_random(generator, 1, mask)
            endings = envs.step(actions)
            if envs.seeds_each and any(ending.void for ending in endings):
                raise _CutShort
            has_ended = bool(endings)
            seen.append(observed() + buffers.rewards[0].tobytes() + bytes([has_ended]))
            if has_ended or (step >= _FEWEST_STEPS and time.monotonic() > deadline):
                break
    return seen
