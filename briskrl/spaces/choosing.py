"""With `choose_from`, the action is the position of an element in a set."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from briskrl.errors import UserError, did_you_mean
from briskrl.spaces.observations import MASK_KEY, ObservationLayout
from briskrl.spaces.parts import Fields, name_of
from briskrl.spaces.tree import Space, dotted
from briskrl.spaces.values import as_array


class Choosing:
    """Which set is chosen from, and which of its rows are legal.

    Attributes:
        action_space: a choice for each row of the set, whatever the environment's space has.
    """

    def __init__(self, layout: ObservationLayout, action_space: Space, key: str) -> None:
        setting = f"choose_from={key}"
        named = {dotted(each.path) or "observation": each for each in layout.structures}
        found = named.get(key) or next((x for x in named.values() if x.elements.name == key), None)
        if found is None:
            those = f"has {', '.join(named)}" if named else "has none"
            raise UserError(
                f"{setting} must name a Sequence or a Graph, and the observation {those}."
                f"{did_you_mean(key, named)}"
            )
        if not isinstance(action_space, spaces.Discrete):
            raise UserError(f"{setting} needs one Discrete action, and this is {action_space}.")
        if found.critic_only:
            raise UserError(f"{setting}, but critic_only_keys hides that from the actor.")
        if layout.previous_action:
            raise UserError(
                f"With {setting}, the previous action is a position in an earlier set. Leave"
                " observe_previous_action out, and observe the chosen element."
            )
        self.structure, self.elements = found, found.elements
        self.action_space = spaces.Discrete(self.elements.capacity, start=int(action_space.start))
        self.action_space.dtype = action_space.dtype

    def legal(self, count: int, mask: Any, choices: float = math.inf) -> np.ndarray:
        """Return which of so many elements are legal. Where there is none, the action is the first.

        Args:
            mask: the environment's, or None.
            choices: how many its action space has.
        """
        if count > choices:
            raise UserError(
                f"{name_of(self.elements.path)} has {count} elements, but the action space has only"
                f" {choices} choices. Give it one for each element that there can be."
            )
        if mask is None or not count:
            return np.ones(max(1, count), bool)
        return self._checked(as_array(mask).ravel(), count) != 0

    def mask_for(
        self, fields: Fields, row: int, mask: Any, choices: float = math.inf
    ) -> np.ndarray:
        """Return the field `mask` for a row whose set has been written."""
        whole = fields[self.elements.mask][row].copy()
        legal = self.legal(int(np.count_nonzero(whole)), mask, choices)
        whole[: len(legal)] = legal
        return whole

    def _checked(self, mask: np.ndarray, count: int) -> np.ndarray:
        name = name_of(self.elements.path)
        if mask.dtype.kind not in "biuf" or len(mask) < count or not mask.min() >= 0:
            raise UserError(
                f"the action mask is {mask}. For each of the {count} elements of {name}, it needs 1"
                " where that is legal, and 0 elsewhere."
            )
        if mask[count:].any():
            raise UserError(
                f"the action mask allows choice {np.flatnonzero(mask)[-1]}, but {name} has {count}"
                " elements, and each action picks one. To let the agent wait, add an element that"
                " stands for waiting."
            )
        if not mask.any():
            raise UserError("the action mask leaves no legal action, and the episode goes on.")
        return mask[:count]


def of_any_size(space: Space, is_action: bool) -> Space:
    """Return the space without the number of choices, which the action and its mask have."""
    if is_action and isinstance(space, spaces.Discrete):
        return spaces.Discrete(1, start=int(space.start))
    if not is_action and isinstance(space, spaces.Dict):
        return spaces.Dict([(key, each) for key, each in space.items() if key != MASK_KEY])
    return space
