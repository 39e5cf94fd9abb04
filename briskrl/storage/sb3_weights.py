"""Rename and reorder an SB3 policy's weights as an `Agent`'s."""

import torch
from gymnasium import spaces
from torch.nn.functional import pad

from briskrl.errors import UserError
from briskrl.spaces.layout import Layout

Weights = dict[str, torch.Tensor]
CNN = "features_extractor."
_LAYERS = {"mlp_extractor.policy_net": "actor", "mlp_extractor.value_net": "critic"}
_HEADS = {"action_net": "actor", "value_net": "critic"}
_FEATURES, _CHANNELS = 512, 64  # of the Nature CNN's dense layer, and of its last convolution


def convert(weights: Weights, layout: Layout) -> tuple[Weights, dict[str, list[int]]]:
    """Return the agent's weights, and the widths of the actor and of the critic."""
    agent = {"log_std": weights["log_std"]} if "log_std" in weights else {}
    widths: dict[str, list[int]] = {"actor": [], "critic": []}
    has_cnn = bool(layout.observations.images)
    for name, tensor in weights.items():
        layer, _, kind = name.rpartition(".")
        prefix, _, number = layer.rpartition(".")
        if prefix in _LAYERS:
            agent[f"{_LAYERS[prefix]}.{number}.{kind}"] = tensor
            if kind == "bias":
                widths[_LAYERS[prefix]].append(len(tensor))
        elif not (name == "log_std" or layer in _HEADS or (has_cnn and CNN in name)):
            raise not_plain(name)
    for head, role in _HEADS.items():
        for kind in ("weight", "bias"):
            tensor = weights[f"{head}.{kind}"]
            if role == "actor" and isinstance(layout.action_space, spaces.MultiBinary):
                # One logit for a bit equals the two logits 0 and that one.
                tensor = torch.stack([torch.zeros_like(tensor), tensor], dim=1).flatten(0, 1)
            agent[f"{role}.{2 * len(widths[role])}.{kind}"] = tensor
    if has_cnn:
        features = take_cnn(weights, agent)
        for name in ("actor.0.weight", "critic.0.weight"):
            agent[name] = widened(agent[name], features)
    return agent, widths


def not_plain(name: str) -> UserError:
    return UserError(f"its {name} is not a part of a plain MlpPolicy or CnnPolicy.")


def take_cnn(weights: Weights, agent: Weights, theirs: str = "", ours: str = "") -> int:
    """Give `agent` the CNN of the network with these prefixes, and return how many features it has.

    Fewer features than ours are padded with units that are always 0.
    """
    theirs, ours = f"{theirs}{CNN}", f"{ours}encoder.images.image0."
    for name, tensor in weights.items():
        if name.startswith(f"{theirs}cnn."):
            agent[name.replace(f"{theirs}cnn.", f"{ours}convolutions.")] = tensor
    dense = weights[f"{theirs}linear.0.weight"]
    if (lacking := _FEATURES - len(dense)) < 0:
        raise UserError(f"its CNN has {len(dense)} features, and encoder=nature has {_FEATURES}.")
    channels_last = dense.unflatten(1, (_CHANNELS, -1)).transpose(1, 2).flatten(1)
    agent[f"{ours}dense.weight"] = pad(channels_last, (0, 0, 0, lacking))
    agent[f"{ours}dense.bias"] = pad(weights[f"{theirs}linear.0.bias"], (0, lacking))
    return len(dense)


def widened(weight: torch.Tensor, features: int) -> torch.Tensor:
    """Let a layer take a padded CNN's features, before any other inputs of its own."""
    padded = pad(weight[:, :features], (0, _FEATURES - features))
    return torch.cat([padded, weight[:, features:]], dim=1)
