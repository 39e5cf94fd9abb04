"""Examine a pool's first environment, and hold the others to its spaces."""

from dataclasses import replace
from typing import NamedTuple

from gymnasium.spaces import Box

from briskrl.envs.adapters.old_gym import convert_space
from briskrl.envs.contract import Identity, blaming
from briskrl.envs.goal_infos import find_goal_infos
from briskrl.envs.identity import identify, is_from
from briskrl.envs.make import seeding_is_costly
from briskrl.envs.sizing import with_sets_sized
from briskrl.envs.variants import EnvSlot, Variant
from briskrl.envs.wrapping import GymEnv
from briskrl.episodes import Info
from briskrl.errors import UserError
from briskrl.seeding import derive_seed
from briskrl.spaces.choosing import of_any_size
from briskrl.spaces.layout import Encoding, Layout
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.tree import Space, comparison_key, leaves


class Traits(NamedTuple):
    """What a first reset shows of an environment."""

    layout: Layout
    identity: Identity
    seeding_is_costly: bool


def examine(
    slot: EnvSlot, variant: Variant, encoding: Encoding, seed: int
) -> tuple[Traits, tuple[object, Info] | None]:
    """Return its traits, and the observation and info of any episode that this leaves begun."""
    probe_seed, probed = derive_seed(seed, "probe"), None
    has_choices = any(not isinstance(leaf, Box) for _, leaf in leaves(_spaces(slot.env)[1]))
    with blaming(slot.index, "in reset"):
        slot.switch(variant)
        kept_infos = (
            find_goal_infos(slot.env, slot.reset, probe_seed) if encoding.keeps_goal_infos else ()
        )
        if has_choices and slot.masker is None:  # only an info can tell
            probed = slot.reset(probe_seed)
    offers_masks = MASK_KEY in probed[1] if probed else slot.masker is not None
    identity = identify(slot.env)._replace(
        keys_used=frozenset(getattr(variant.build, "keys_used", ())),
        offers_state=bool(slot.stateful),
        bootstraps_every_ending=bootstraps_every_ending(slot.env, encoding),
    )
    encoding = replace(encoding, kept_infos=kept_infos)
    if identity.is_game:  # the rest applies to each policy's own layout
        encoding = replace(
            encoding,
            critic_only_keys=(),
            ignore_keys=(),
            step_infos=(),
            observe_previous_action=False,
        )
    layout = Layout(*_spaces(slot.env), encoding, offers_masks)
    if layout.observations.sets:
        with blaming(slot.index, "in step or reset"):
            layout, latest = with_sets_sized(layout, slot, derive_seed(seed, "sizes"))
        probed = latest or probed
    return Traits(layout, identity, seeding_is_costly(slot.env)), probed


def check_spaces(env: GymEnv, layout: Layout) -> None:
    ours = layout.observation_space, layout.action_space
    for theirs, expected, is_action in zip(_spaces(env), ours, (False, True), strict=True):
        if layout.choosing:  # a task may have more elements, and so more choices
            theirs, expected = (of_any_size(each, is_action) for each in (theirs, expected))
        if comparison_key(theirs, is_action) != comparison_key(expected, is_action):
            raise UserError(f"its space {theirs} differs from the first one's, {expected}.")


def bootstraps_every_ending(env: GymEnv, encoding: Encoding) -> bool:
    """See adapters/maniskill.py. Its `CPUGymWrapper` makes a single environment of a task."""
    return encoding.env_conventions and is_from(env, "mani_skill")


def _spaces(env: GymEnv) -> tuple[Space, Space]:
    return convert_space(env.observation_space), convert_space(env.action_space)
