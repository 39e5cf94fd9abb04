"""Load what still fits, after an observation or an action has been added or removed.

Inputs and outputs are matched by their keys, and within one Box or Discrete by their positions.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from briskrl.agents import Agent
from briskrl.errors import UserError, counted, notify
from briskrl.networks.side_inputs import TEXT_FEATURES
from briskrl.spaces.layout import Layout
from briskrl.state import State

Weights = Mapping[str, Tensor]
Labels = list[str]
Axes = dict[int, Labels]  # of one tensor. Axis 1 is a layer's inputs
_STATISTICS = ("count", "mean", "variance", "shift", "scale")


def load_what_fits(agent: Agent, state: State) -> None:
    """A new input's weights are 0, so that the policy starts as it was. All else stays fresh."""
    old_layout = Layout.from_state_dict(state["layout"])
    if agent.obs_normalizer is not None:
        agent.obs_normalizer.count = torch.zeros_like(agent.obs_normalizer.mean)
    ours, theirs = agent.state_dict(), _with_our_images(state["agent"], old_layout, agent.layout)
    if "obs_normalizer.count" in theirs:
        size = len(theirs["obs_normalizer.mean"])
        theirs["obs_normalizer.count"] = theirs["obs_normalizer.count"].expand(size)
    old_axes, new_axes = _axes(old_layout, state["agent"]), _axes(agent.layout, ours)

    in_part, fresh = [], []
    for name, tensor in ours.items():
        saved = theirs.get(name)
        if not isinstance(tensor, Tensor) or not isinstance(saved, Tensor):
            fresh.append(name)
        elif name in old_axes and name in new_axes and old_axes[name] != new_axes[name]:
            if (new := _copy_matching(tensor, saved, old_axes[name], new_axes[name])) is None:
                fresh.append(name)
            else:
                in_part.append(f"{name} ({new} new)")
        elif saved.shape == tensor.shape:
            tensor.copy_(saved)
        else:
            fresh.append(name)
    if len(fresh) == len(ours):
        raise UserError("load_partial=true, but no weight of the checkpoint fits this network.")
    notify(f"loaded {counted(len(ours) - len(fresh) - len(in_part), 'tensor')} whole.")
    dropped = [name for name in theirs if name not in ours]
    for words, names in (("loaded in part", in_part), ("not loaded", fresh), ("dropped", dropped)):
        if names:
            notify(f"{words}: {', '.join(names)}.")


def _with_our_images(weights: Weights, old: Layout, new: Layout) -> dict[str, Tensor]:
    """Images' encoders are numbered, and the numbers move when one is added."""
    fields = {part.path: part.field for part in new.observations.images}
    renamed = {}
    for name, tensor in weights.items():
        for part in old.observations.images:
            if name.startswith(prefix := f"encoder.images.{part.field}."):
                name = name.replace(prefix, f"encoder.images.{fields.get(part.path, part.path)}.")
                break
        renamed[name] = tensor
    return renamed


def _copy_matching(tensor: Tensor, saved: Tensor, old: Axes, new: Axes) -> int | None:
    """Return how many labels are new; or None, and copy nothing, if the rest does not fit."""
    if saved.ndim != tensor.ndim:
        return None
    here, there, added = [], [], 0
    for axis, (size, saved_size) in enumerate(zip(tensor.shape, saved.shape, strict=True)):
        key = axis if axis in new else axis - tensor.ndim
        unnamed = [str(place) for place in range(size)]
        labels, saved_labels = new.get(key, unnamed), old.get(key, unnamed)
        places = {label: place for place, label in enumerate(saved_labels)}
        kept = [place for place, label in enumerate(labels) if label in places]
        if not kept or (len(labels), len(saved_labels)) != (size, saved_size):
            return None
        here.append(kept)
        there.append([places[labels[place]] for place in kept])
        added += size - len(kept)
    if 1 in new:
        tensor[here[0]] = 0
    tensor[np.ix_(*here)] = saved[np.ix_(*there)].to(tensor)
    return added


def _axes(layout: Layout, weights: Weights) -> dict[str, Axes]:
    """Return the tensors that have an axis of inputs or of outputs, with its labels."""
    vector = [label for label in _inputs(layout, weights, True) if label.startswith("vector")]
    axes = {f"obs_normalizer.{name}": {0: vector} for name in _STATISTICS}

    logits, values = layout.actions.labels()
    axes |= {
        name: {-1: values} for name in ("log_std", "action_bounds.centre", "action_bounds.reach")
    }
    layers = [name for name in weights if name.startswith("actor.") and name.endswith(".bias")]
    for bias in layers[-1:]:
        seconds = [f"second {label}" for label in values]  # a deviation, or a Beta's other shape
        outputs = (logits + values + seconds)[: len(weights[bias])]
        axes |= {bias: {0: outputs}, bias.removesuffix("bias") + "weight": {0: outputs}}

    if any(name.startswith("encoder.module.") for name in weights):
        return axes  # the first layers read a user's features
    for role in ("critic", "actor"):
        candidates = f"{role}_memory.cell.weight_ih", "trunk.0.weight", f"{role}.0.weight"
        for name in [each for each in candidates if each in weights][:1]:
            axes.setdefault(name, {})[1] = _inputs(layout, weights, role == "critic")
    return axes


def _inputs(layout: Layout, weights: Weights, is_critic: bool) -> Labels:
    """Name the built-in encoder's features, in their order."""
    observations = layout.observations
    groups: dict[str, Labels] = {"vector": [], "index": [], "image": [], "text": []}
    for part in observations.parts:
        kind = part.field.rstrip("0123456789")
        if kind == "image":
            size = len(weights.get(f"encoder.images.{part.field}.dense.bias", ()))
        elif kind == "text":
            size = TEXT_FEATURES
        else:
            columns = observations.one_hot_columns(part) if kind == "index" else part.columns
            size = columns.stop - columns.start
        if is_critic or not part.critic_only:
            groups[kind] += [f"{kind} {part.path} {entry}" for entry in range(size)]
    logits, values = layout.actions.labels() if observations.previous_action else ([], [])
    previous = [f"action {label}" for label in logits + values]
    return [label for group in (*groups.values(), previous) for label in group]
