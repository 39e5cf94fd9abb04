"""What an exported policy says of itself: its spaces with their bounds, and its run."""

from typing import Any, NamedTuple

import numpy as np

from briskrl.spaces.layout import Layout
from briskrl.spaces.tree import describe


class Origin(NamedTuple):
    """The run that a policy is from.

    Attributes:
        run: its id, which is also wandb's. Empty if the checkpoint is not in its folder.
        checkpoint: the digest of the file.
        wrappers: those that it was trained under, innermost first. They stay outside the model.
    """

    run: str
    checkpoint: str
    frames: int
    environment: str
    algorithm: str
    seed: int
    briskrl: str
    wrappers: list[str]


def describe_policy(layout: Layout, origin: Origin, is_fixed: bool) -> dict[str, Any]:
    """Return what JSON can hold. `is_fixed` says that no set may exceed its capacity."""
    return origin._asdict() | {
        "observation_space": _plain(describe(layout.observation_space)),
        "action_space": _plain(describe(layout.actions.space if is_fixed else layout.action_space)),
        "choose_from": layout.encoding.choose_from,
    }


def _plain(description: Any) -> Any:
    if isinstance(description, list):
        return list(map(_plain, description))
    if not isinstance(description, dict):
        return _numbers(description) if isinstance(description, np.ndarray) else description
    plain = {str(key): _plain(value) for key, value in description.items()}
    if isinstance(low := description.get("low"), np.ndarray):
        plain["shape"] = list(low.shape)
        for end in ("low", "high"):
            if description[end].size and (description[end] == description[end].flat[0]).all():
                plain[end] = _numbers(description[end].ravel()[:1])[0]
    return plain


def _numbers(array: np.ndarray) -> Any:
    """A missing bound is null, since JSON has no infinity."""
    return np.where(np.isfinite(array), array.astype(object), None).tolist()  # type: ignore[call-overload]
