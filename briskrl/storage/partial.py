"""Load what still fits, after an observation or an action has been added or removed.

Inputs and outputs are matched by their keys, and within one Box or Discrete by their positions.

Stacked frames are matched from the newest. With other bounds, a Gaussian policy keeps its actions,
and a squashed or Beta policy is stretched to them.
"""

import re
from collections.abc import Mapping
from itertools import product

import numpy as np
import torch
from torch import Tensor

from briskrl.agents import Agent
from briskrl.errors import UserError, counted, notify
from briskrl.networks.side_inputs import TEXT_FEATURES
from briskrl.spaces.layout import Layout
from briskrl.state import State
from briskrl.storage.weights import follow_action_scale

Weights = Mapping[str, Tensor]
Labels = list[str]
Axes = dict[int, Labels]  # of one tensor. Axis 1 is a layer's inputs
_STATISTICS = ("count", "mean", "variance", "shift", "scale")
_LAYER = r"(trunk|actor|critic|actor\.layers|network\.layers|critic\.members\.\d+)\.\d+\.weight"
_PER_CONTINUOUS_ACTION = (
    *("log_std", "action_bounds.centre", "action_bounds.reach"),
    *("action_scale.centre", "action_scale.reach"),
)


def load_what_fits(agent: Agent, state: State, frame_stack: int = 1) -> None:
    """A new input's weights are 0, so that the policy starts as it was. All else stays fresh."""
    old_layout = Layout.from_state_dict(state["layout"])
    if agent.obs_normalizer is not None:
        agent.obs_normalizer.count = torch.zeros_like(agent.obs_normalizer.mean)
    theirs = _with_our_numbers(state["agent"], old_layout, agent.layout)
    if "obs_normalizer.count" in theirs:
        size = len(theirs["obs_normalizer.mean"])
        theirs["obs_normalizer.count"] = theirs["obs_normalizer.count"].expand(size)
    follow_action_scale(agent, theirs, state)
    ours = agent.state_dict()
    theirs = _with_our_layers(theirs, ours)
    old_weights = _with_our_layers(state["agent"], ours)
    old_axes = _axes(old_layout, old_weights, state["settings"].get("frame_stack", 1))
    new_axes = _axes(agent.layout, ours, frame_stack)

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


def _numbered(layout: Layout) -> dict[object, str]:
    """Return how the names of the modules that are numbered begin, by what each is for."""
    observations = layout.observations
    normalized = (each for each in observations.sets if each.vector_size)
    return {
        **{part.path: f"encoder.images.{part.field}." for part in observations.images},
        **{x.path: f"encoder.sets.{n}." for n, x in enumerate(observations.structures)},
        **{each.name: f"set_normalizers.{n}." for n, each in enumerate(normalized)},
    }


def _with_our_numbers(weights: Weights, old: Layout, new: Layout) -> dict[str, Tensor]:
    """The numbers move when an image or a set is added."""
    theirs, ours, renamed = _numbered(old), _numbered(new), {}
    for name, tensor in weights.items():
        for part, prefix in theirs.items():
            if prefix in name:
                name = name.replace(prefix, ours.get(part, f"{prefix[:-1]} of {part}."))
                break
        renamed[name] = tensor
    return renamed


def _with_our_layers(weights: Weights, ours: Weights) -> dict[str, Tensor]:
    """Layers are numbered too, and `layer_norm` or `num_layers` moves those numbers."""
    places: dict[str, str] = {}
    roles = {found[1] for name in ours if (found := re.fullmatch(_LAYER, name))}
    for role, ndim in product({"trunk", *roles}, (1, 2)):
        old, new = (
            [
                name.removesuffix(".weight")
                for name, tensor in each.items()
                if re.fullmatch(rf"{role}\.\d+\.weight", name) and tensor.ndim == ndim
            ]
            for each in (weights, ours)
        )
        places |= {layer: f"{layer} (left over)" for layer in old}
        if ndim == 2 and role != "trunk" and old and new:
            places[old.pop()] = new.pop()  # the outputs' layer
        places |= zip(old, new, strict=False)
    renamed = {}
    for name, tensor in weights.items():
        layer, dot, last = name.rpartition(".")
        renamed[places.get(layer, layer) + dot + last] = tensor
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


def _axes(layout: Layout, weights: Weights, frame_stack: int) -> dict[str, Axes]:
    """Return the tensors that have an axis of inputs or of outputs, with its labels."""
    vector = [
        label for label in _inputs(layout, weights, True, frame_stack) if label.startswith("vector")
    ]
    axes = {f"obs_normalizer.{name}": {0: vector} for name in _STATISTICS}

    logits, values = layout.actions.labels()
    axes |= {name: {-1: values} for name in _PER_CONTINUOUS_ACTION}
    layers = [name for name in weights if re.fullmatch(r"actor(\.layers)?\.\d+\.bias", name)]
    for bias in layers[-1:]:
        seconds = [f"second {label}" for label in values]  # a deviation, or a Beta's other shape
        outputs = (logits + values + seconds)[: len(weights[bias])]
        axes |= _output_axes(bias, outputs)

    layers = [name for name in weights if re.fullmatch(r"network\.layers\.\d+\.bias", name)]
    for bias in layers[-1:]:  # a Q-network's, with any dueling value first
        atoms = len(weights.get("support", [0]))
        heads = ["value", *logits][-len(weights[bias]) // atoms :]
        outputs = [f"{head} {atom}" for head in heads for atom in range(atoms)]
        axes |= _output_axes(bias, outputs)

    if any("encoder.module." in name for name in weights):
        return axes  # the first layers read a user's features
    for role in ("critic", "actor"):
        candidates = f"{role}_memory.cell.weight_ih", "trunk.0.weight", f"{role}.0.weight"
        off_policy = (
            "network.memory.cell.weight_ih",
            "network.layers.0.weight",
            "actor.layers.0.weight",
        )
        if first := next((each for each in (*candidates, *off_policy) if each in weights), None):
            axes.setdefault(first, {})[1] = _inputs(layout, weights, role == "critic", frame_stack)
    for name in weights:
        if re.fullmatch(r"critic\.members\.\d+\.0\.weight", name):
            axes[name] = {1: _inputs(layout, weights, True, frame_stack) + values}
    return axes


def _output_axes(bias: str, outputs: Labels) -> dict[str, Axes]:
    """Label the rows of a linear layer's bias and weight, given the name of its bias."""
    return {bias: {0: outputs}, bias.removesuffix("bias") + "weight": {0: outputs}}


def _inputs(layout: Layout, weights: Weights, is_critic: bool, frame_stack: int) -> Labels:
    """Name the built-in encoder's features, in their order."""
    observations = layout.observations
    groups: dict[str, Labels] = {"vector": [], "index": [], "image": [], "text": []}
    for part in observations.parts:
        kind = part.field.rstrip("0123456789")
        if kind == "image":
            suffix = f"encoder.images.{part.field}.dense.bias"
            size = next((len(x) for name, x in weights.items() if name.endswith(suffix)), 0)
            entries = list(map(str, range(size)))
        elif kind == "text":
            entries = list(map(str, range(TEXT_FEATURES)))
        else:
            shape = part.space.shape or ()
            entries = _entries(shape, frame_stack if shape[:1] == (frame_stack,) else 1)
        if kind == "index":
            digits = observations.digits[part.path]
            entries = [
                f"{entries[entry]} {place * value}/{place}"
                for entry, place, size in zip(
                    digits.entries, digits.places, digits.sizes, strict=True
                )
                for value in range(size)
            ]
        if is_critic or not part.critic_only:
            groups[kind] += [f"{kind} {part.path} {entry}" for entry in entries]
    logits, values = layout.actions.labels() if observations.previous_action else ([], [])
    previous = [f"action {label}" for label in logits + values]
    pooled = []
    for number, each in enumerate(observations.structures):
        suffix = f"encoder.sets.{number}.elements.first.bias"
        width = next((len(x) for name, x in weights.items() if name.endswith(suffix)), 0)
        if is_critic or not each.critic_only:
            pooled += [f"set {each.path} {entry} of {width}" for entry in range(2 * width + 1)]
    return [label for group in (*groups.values(), previous, pooled) for label in group]


def _entries(shape: tuple[int, ...], frame_stack: int) -> Labels:
    """Name each entry of an array by its frame's age, and by its indices in that frame."""
    ages, inner = (reversed(range(shape[0])), shape[1:]) if frame_stack > 1 else ([0], shape)
    return [f"{age} {index or (0,)}" for age in ages for index in np.ndindex(inner)]
