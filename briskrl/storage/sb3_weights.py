"""Rename and reorder an SB3 policy's weights as an `Agent`'s."""

import re

import numpy as np
import torch
from gymnasium import spaces
from torch.nn.functional import pad

from briskrl.errors import UserError
from briskrl.spaces.layout import Layout
from briskrl.spaces.tree import Path, Space
from briskrl.storage.sb3_inputs import CNN_FEATURES, Weights, first_layers, in_our_order, is_image

EXTRACTOR = "features_extractor."
_RENAMED = (
    (r"log_std$", "log_std"),
    (r"mlp_extractor\.policy_net\.(?=\d)", "actor."),
    (r"mlp_extractor\.value_net\.(?=\d)", "critic."),
    (r"q_net\.q_net\.(?=\d)", "network.layers."),
    (r"actor\.(?:mu|latent_pi)\.(?=\d)", "actor.layers."),
    (r"critic\.qf(\d+)\.(?=\d)", r"critic.members.\1."),
)
_CHANNELS = 64  # of the Nature CNN's last convolution


def convert(weights: Weights, layout: Layout, scales: bool) -> tuple[Weights, dict[str, list[int]]]:
    """Return the agent's weights, and the widths of the actor and of the critic."""
    left = dict(weights)
    for head, body in (("action_net", "policy_net"), ("value_net", "value_net")):
        last = sum(name.startswith(f"mlp_extractor.{body}.") for name in left)  # two for each layer
        for kind in ("weight", "bias"):
            tensor = left.pop(f"{head}.{kind}")
            if head == "action_net" and isinstance(layout.action_space, spaces.MultiBinary):
                # One logit for a bit equals the two logits 0 and that one.
                tensor = torch.stack([torch.zeros_like(tensor), tensor], dim=1).flatten(0, 1)
            left[f"mlp_extractor.{body}.{last}.{kind}"] = tensor
    agent = renamed(left, layout)
    take_inputs(weights, agent, layout, scales)
    return agent, {role: widths(agent, f"{role}.") for role in ("actor", "critic")}


def renamed(weights: Weights, layout: Layout) -> Weights:
    """Return all but the CNNs' under our names."""
    agent = {}
    for name, tensor in weights.items():
        if names := [re.sub(old, new, name) for old, new in _RENAMED if re.match(old, name)]:
            agent[names[0]] = tensor
        elif not (layout.observations.images and EXTRACTOR in name):
            raise UserError(
                f"its {name} is not a part of a plain MlpPolicy, CnnPolicy or MultiInputPolicy."
            )
    return agent


def widths(agent: Weights, prefix: str) -> list[int]:
    """Return those of the hidden layers, of a perceptron whose last layer is its head."""
    biases = [name for name in agent if name.startswith(prefix) and name.endswith(".bias")]
    return [len(agent[f"{prefix}{2 * layer}.bias"]) for layer in range(len(biases) - 1)]


def cnn_prefix(path: Path) -> str:
    return f"{EXTRACTOR}extractors.{path[0]}." if path else EXTRACTOR


def take_inputs(
    weights: Weights, agent: Weights, layout: Layout, scales: bool, theirs: str = "", ours: str = ""
) -> None:
    """Give `agent` the CNNs of the network with these prefixes, and reorder its first layers.

    Args:
        scales: whether SB3 divides an image's bytes by 255.
    """
    features = {
        part.path: _take_cnn(
            weights,
            agent,
            theirs + cnn_prefix(part.path),
            f"{ours}encoder.images.{part.field}.",
            gain=_gain(part.space, scales),
        )
        for part in layout.observations.images
    }
    for name in first_layers(agent, ours):
        agent[name] = in_our_order(agent[name], layout, features, scales)


def _gain(space: Space, scales: bool) -> float:
    """Our encoder divides bytes by their upper bound."""
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8
    if not is_bytes or (scales and is_image(space)):
        return 1.0
    return float(space.high.max())  # type: ignore[attr-defined]


def _take_cnn(weights: Weights, agent: Weights, theirs: str, ours: str, gain: float) -> int:
    """Return how many features it has. Fewer than ours are padded with units that are always 0."""
    for name, tensor in weights.items():
        if name.startswith(f"{theirs}cnn."):
            agent[name.replace(f"{theirs}cnn.", f"{ours}convolutions.")] = tensor
    agent[f"{ours}convolutions.0.weight"] = gain * agent[f"{ours}convolutions.0.weight"]
    dense = weights[f"{theirs}linear.0.weight"]
    if (lacking := CNN_FEATURES - len(dense)) < 0:
        raise UserError(f"its CNN has {len(dense)} features, and ours has {CNN_FEATURES}.")
    channels_last = dense.unflatten(1, (_CHANNELS, -1)).transpose(1, 2).flatten(1)
    agent[f"{ours}dense.weight"] = pad(channels_last, (0, 0, 0, lacking))
    agent[f"{ours}dense.bias"] = pad(weights[f"{theirs}linear.0.bias"], (0, lacking))
    return len(dense)
