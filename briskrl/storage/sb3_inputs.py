"""What an SB3 policy reads, and where each of its inputs lies among ours.

SB3 joins the features of a Dict's keys in their order. `VecFrameStack` joins frames along an axis
that they have already, and `VecTransposeImage` puts an image's channels first.
"""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from gymnasium import spaces

from briskrl.errors import Mismatch
from briskrl.networks.images import channels_first
from briskrl.spaces.layout import Layout
from briskrl.spaces.parts import Part
from briskrl.spaces.tree import Path, Space, leaves
from briskrl.state import State

Weights = dict[str, torch.Tensor]
CNN_FEATURES = 512  # of our Nature CNN
_FIRST_LAYER = r"(actor|critic|network\.layers|actor\.layers|critic\.members\.\d+)\.0\.weight"


def is_image(space: Space) -> bool:
    """By SB3's rule."""
    if not (isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8):
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def first_layers(agent: Weights, prefix: str = "") -> list[str]:
    return [name for name in agent if name.startswith(prefix) and re.fullmatch(_FIRST_LAYER, name)]


def _columns(layout: Layout, part: Part) -> np.ndarray:
    """Return a part's among the features of our encoder."""
    observations = layout.observations
    if part.field == "vector":
        return np.asarray(np.r_[part.columns])
    if part.field == "index":
        return np.asarray(observations.vector_size + np.r_[observations.one_hot_columns(part)])
    before = observations.vector_size + observations.one_hot_size
    return before + CNN_FEATURES * observations.images.index(part) + np.arange(CNN_FEATURES)


def in_our_order(
    weight: torch.Tensor, layout: Layout, cnn_features: Mapping[Path, int], scales_images: bool
) -> torch.Tensor:
    """Convert a first layer's. Any further inputs of its own, such as the actions, stay last."""
    parts = layout.observations.parts
    size = sum(len(_columns(layout, part)) for part in parts)
    converted, start = weight.new_zeros(len(weight), size), 0
    for part in parts:
        columns = _columns(layout, part)[: cnn_features.get(part.path)]
        is_scaled = scales_images and part.field == "vector" and is_image(part.space)
        converted[:, columns] = weight[:, start : start + len(columns)] / (255 if is_scaled else 1)
        start += len(columns)
    return torch.cat([converted, weight[:, start:]], dim=1)


def _arrangements(ours: np.ndarray, frames: int, saved: Space) -> Iterator[np.ndarray]:
    """Yield what SB3's wrappers may have made of an observation of ours, the usual way first."""
    joined = [ours]
    if frames > 1 and ours.ndim > 1:
        has_channels_first = ours.ndim == 4 and is_image(saved) and np.argmin(ours.shape[1:]) == 0
        axes = (0, -1) if has_channels_first else (-1, 0)
        joined = [*(np.concatenate(list(ours), axis) for axis in axes), ours]
    for each in joined:
        if each.ndim == 3 and is_image(saved) and np.argmin(each.shape) != 0:
            yield np.moveaxis(each, -1, 0)
        yield each
    if frames > 1:
        yield ours.ravel()  # under FlattenObservation


def _entries(ours: Part, theirs: Part, frames: int) -> np.ndarray | None:
    """Return, in the saved shape, the number of the entry of ours that belongs at each place."""
    shape = ours.space.shape or ()
    numbers = np.arange(math.prod(shape)).reshape(shape)
    found = (
        x for x in _arrangements(numbers, frames, theirs.space) if x.shape == theirs.space.shape
    )
    return next(found, None)


def _order(ours: Part, theirs: Part, frames: int) -> np.ndarray | None:
    """Return the order of our features in SB3's; or None, if the two parts do not fit."""
    if ours.field.rstrip("0123456789") != theirs.field.rstrip("0123456789"):
        return None
    if (entries := _entries(ours, theirs, frames)) is None or ours.field == "vector":
        return None if entries is None else entries.ravel()
    if ours.field == "index":
        return np.zeros(0, int)
    numbers = torch.arange(entries.size).reshape(1, *(ours.space.shape or ()))
    is_same = channels_first(numbers).equal(channels_first(torch.from_numpy(entries.copy())[None]))
    return np.arange(CNN_FEATURES) if is_same else None


def refit(state: State, layout: Layout, frames: int) -> State:
    """Return an SB3 model for the environment's own observations, if those are what it read.

    Args:
        frames: of `frame_stack`.
    """
    saved = Layout.from_state_dict(state["layout"])
    by_path = {part.path: part for part in layout.observations.parts}
    if len(by_path) == 1 and not isinstance(saved.observation_space, spaces.Dict):
        by_path = {(): layout.observations.parts[0]}  # perhaps by VecExtractDictObs
    same_actions = saved.signature().endswith(layout.signature().rpartition(", actions")[2])
    if by_path.keys() != {path for path, _ in leaves(saved.observation_space)} or not same_actions:
        return state
    source = np.zeros(sum(len(_columns(layout, part)) for part in by_path.values()), int)
    for theirs in saved.observations.parts:
        ours, columns = by_path[theirs.path], _columns(saved, theirs)
        order = _order(ours, theirs, frames)
        if order is None or len(_columns(layout, ours)) != len(columns):
            _suggest_frames(ours, theirs, frames)
            return state
        if ours.field.startswith("image") and ours.field != theirs.field:
            return state
        source[_columns(layout, ours)[order if len(order) else slice(None)]] = columns
    agent = dict(state["agent"])
    for name in first_layers(agent):
        agent[name] = torch.cat([agent[name][:, source], agent[name][:, len(source) :]], dim=1)
    vector = source[: layout.observations.vector_size]
    for name in (name for name in agent if name.startswith("obs_normalizer.")):
        agent[name] = agent[name][vector] if agent[name].numel() == len(vector) > 1 else agent[name]
    return state | {"agent": agent, "layout": layout.state_dict(), "signature": layout.signature()}


def _suggest_frames(ours: Part, theirs: Part, frames: int) -> None:
    one = math.prod(ours.space.shape or ()) // frames
    count, rest = divmod(math.prod(theirs.space.shape or ()), one)
    if count != frames and count > 1 and not rest and ours.field != "index":
        raise Mismatch(
            f"The SB3 model reads an {theirs.name} of shape {theirs.space.shape}, which is {count}"
            " of this environment's. If it was trained under VecFrameStack, set"
            f" frame_stack={count}. To take the weights that fit, add load_partial=true."
        )


def has_stacking_axis(state: State, layout: Layout) -> bool:
    """Whether the model's frames lie along an axis of their own, as Gymnasium stacks them."""
    saved = Layout.from_state_dict(state["layout"]).observations.parts[0]
    return saved.space.shape == layout.observations.parts[0].space.shape
