"""Everything that a network must know of an environment: its two spaces and their encodings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from briskrl.errors import UserError
from briskrl.spaces.actions import ActionLayout
from briskrl.spaces.choosing import Choosing
from briskrl.spaces.observations import MASK_KEY, UNSUPPORTED, Images, ObservationLayout
from briskrl.spaces.parts import Fields, name_of
from briskrl.spaces.sets import MaxEntities, Room
from briskrl.spaces.tree import Space, describe, dotted, rebuild
from briskrl.spaces.values import as_array
from briskrl.state import State


class KeptInfo(NamedTuple):
    """A key of the infos that is kept with each step."""

    key: str
    shape: tuple[int, ...]
    is_flag: bool


@dataclass(frozen=True)
class Encoding:
    """The settings that decide how what an environment gives is read and laid out."""

    images: Images = "uint8"
    critic_only_keys: Sequence[str] = ()
    use_action_masks: bool = True
    text_length: int = 0
    observe_previous_action: bool = False
    success_rule: str = "last"
    keeps_large_infos: bool = True
    critic_groups: Sequence[str] = ()
    ignore_keys: Sequence[str] = UNSUPPORTED
    step_infos: Sequence[str] = ()
    env_conventions: bool = True
    round_actions: bool = True
    multi_agent_one_hot_seats: int | None = None
    keeps_goal_infos: bool = False
    choose_from: str | None = None
    max_entities: MaxEntities = "auto"
    # The source of the environments fills in these three.
    room: Room = Room()
    kept_infos: Sequence[KeptInfo] = ()
    bounds_only_clip: bool = False


class Layout:
    """The observation and action layouts of one kind of environment.

    Args:
        offers_masks: whether the environment gives masks in its info or by a method.

    Attributes:
        masked: whether the environment's masks are read.
        choosing: with `choose_from`. There is then a choice for each row of that set, and a mask.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        encoding: Encoding = Encoding(),
        offers_masks: bool = False,
    ) -> None:
        is_whole = isinstance(action_space, spaces.Box) and action_space.low.dtype.kind != "f"
        if isinstance(action_space, spaces.Box) and is_whole and not encoding.round_actions:
            low, high = (each.astype(np.float32) for each in (action_space.low, action_space.high))
            action_space = spaces.Box(low, high)
        self.observation_space, self.action_space = observation_space, action_space
        self.encoding = encoding
        self.actions = ActionLayout(action_space, encoding.bounds_only_clip)
        in_observation = (
            isinstance(observation_space, spaces.Dict) and MASK_KEY in observation_space.spaces
        )
        wanted = encoding.use_action_masks and self.actions.logits > 0
        self.masked = wanted and (offers_masks or in_observation)
        self.mask_in_observation = self.masked and in_observation
        self.observations = self._lay_out_observations()
        self.choosing: Choosing | None = None
        if encoding.choose_from is not None:
            self.choosing = Choosing(self.observations, action_space, encoding.choose_from)
            self.actions = ActionLayout(self.choosing.action_space)
            self.observations.fields["mask"] = (self.actions.logits,), np.dtype(bool)
        self._head_starts = np.cumsum((0, *self.actions.categories[:-1]))

    def _lay_out_observations(self) -> ObservationLayout:
        encoding = self.encoding
        return ObservationLayout(
            self.observation_space,
            encoding.images,
            encoding.critic_only_keys,
            mask_size=self.actions.logits if self.masked else 0,
            text_length=encoding.text_length,
            previous_action=self.actions if encoding.observe_previous_action else None,
            ignore_keys=encoding.ignore_keys,
            info_size=sum(1 + math.prod(each.shape) for each in encoding.kept_infos),
            room=encoding.room,
        )

    @property
    def has_mask(self) -> bool:
        """Whether observations have the field `mask`."""
        return self.masked or self.choosing is not None

    @property
    def capacities(self) -> dict[str, int]:
        return {each.name: each.capacity for each in self.observations.sets}

    def with_capacities(self, capacities: Mapping[str, int]) -> "Layout":
        room = self.encoding.room._replace(capacities=self.capacities | dict(capacities))
        encoding = replace(self.encoding, room=room)
        return Layout(self.observation_space, self.action_space, encoding, self.masked)

    def refuse_sets(self, what: str) -> None:
        """For a feature that takes only observations of a fixed size."""
        for each in self.observations.structures:
            remedy = (
                f" To leave it out, set ignore_keys=[{dotted(each.path)}]." if each.path else ""
            )
            raise UserError(
                f"{what} needs observations of a fixed size, and the {name_of(each.path)} is a"
                f" {type(each.space).__name__}.{remedy}"
            )

    @property
    def layout(self) -> "Layout":
        """Itself, so that it can stand in for `envs` where a policy is built without any."""
        return self

    def example(self) -> Fields:
        """Return the fields of one valid observation, which is the same at each call."""
        generator, layout = np.random.default_rng(0), self.observations
        fields = layout.allocate()
        for part in layout.parts:
            if part.field == "index":
                fields["index"][part.columns] = layout.draw_index(part, generator, ())
        for name in fields.keys() & {"mask", *(each.mask for each in layout.sets)}:
            fields[name][:] = True
        return fields

    def read_mask(self, mask: Any, *batch: int) -> np.ndarray:
        """Check a mask, given whole or as one piece per head, and return it as booleans."""
        if type(mask) is np.ndarray and mask.shape == (self.actions.logits,) and not batch:
            # The checks below would take longer than a quick game's move. Bytes are quick to read.
            flags = mask.tobytes() if mask.dtype.char in "?bB" else b""
            if 1 in flags and max(flags) == 1 and (len(self._head_starts) == 1 or 0 not in flags):
                return mask.view(bool)
        if isinstance(mask, tuple | list) and not batch and not np.isscalar(mask[0]):
            mask = np.concatenate([as_array(piece).ravel() for piece in mask])
        given = as_array(mask)
        if given.dtype.kind not in "biuf" or (given.dtype.kind in "if" and not given.min() >= 0):
            raise UserError(f"the action mask is {given}. It needs 1 where legal, and 0 elsewhere.")
        legal = given.astype(bool)
        if self.mask_in_observation and legal.shape[len(batch) + 1 :] == (self.actions.logits,):
            legal = legal[..., -1, :]  # stacked frames: the newest one's
        if batch not in ((), (1,), legal.shape[:1]):
            raise UserError(
                f"the action masks have shape {legal.shape}, for a batch of {batch[0]}."
            )
        legal = legal.reshape(*batch, -1)
        if legal.shape[-1] != self.actions.logits:
            raise UserError(
                f"the action mask has {legal.shape[-1]} entries, but {self.action_space} has"
                f" {self.actions.logits} choices. Set use_action_masks=false to ignore it."
            )
        if not np.logical_or.reduceat(legal, self._head_starts, axis=-1).all():
            raise UserError("the action mask leaves no legal action, and the episode goes on.")
        return legal

    def signature(self) -> str:
        """Describe what a network reads and writes. Equal signatures can share weights."""
        actions = f"choices {list(self.actions.categories)}, values {self.actions.continuous}"
        if self.choosing:
            actions = f"one of {self.choosing.elements.name}"
        return f"observations ({', '.join(self.observations.signature())}), actions ({actions})"

    def state_dict(self) -> State:
        return {
            "observation_space": describe(self.observation_space),
            "action_space": describe(self.action_space),
            "images": self.encoding.images,
            "critic_only_keys": list(self.encoding.critic_only_keys),
            "masked": self.masked,
            "text_length": self.encoding.text_length,
            "previous_action": self.encoding.observe_previous_action,
            "ignored": [dotted(path) for path in self.observations.ignored],
            "bounds_only_clip": self.encoding.bounds_only_clip,
            "capacities": self.capacities,
            "choose_from": self.encoding.choose_from,
        }

    @classmethod
    def from_state_dict(cls, state: State) -> "Layout":
        encoding = Encoding(
            state["images"],
            state["critic_only_keys"],
            state["masked"],
            text_length=state["text_length"],
            observe_previous_action=state["previous_action"],
            ignore_keys=state["ignored"],
            bounds_only_clip=state["bounds_only_clip"],
            room=Room(state["capacities"]),
            choose_from=state["choose_from"],
        )
        observation_space, action_space = state["observation_space"], state["action_space"]
        return cls(rebuild(observation_space), rebuild(action_space), encoding, state["masked"])
