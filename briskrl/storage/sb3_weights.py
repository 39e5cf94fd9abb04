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
        prefix, number, kind = ["", "", *name.rsplit(".", 2)][-3:]
        if prefix in _LAYERS:
            agent[f"{_LAYERS[prefix]}.{number}.{kind}"] = tensor
            if kind == "bias":
                widths[_LAYERS[prefix]].append(len(tensor))
        elif (
            name != "log_std" and (prefix or number not in _HEADS) and not (has_cnn and CNN in name)
        ):
            raise UserError(f"its {name} is not a part of a plain MlpPolicy or CnnPolicy.")
    for head, role in _HEADS.items():
        for kind in ("weight", "bias"):
            tensor = weights[f"{head}.{kind}"]
            if role == "actor" and isinstance(layout.action_space, spaces.MultiBinary):
                # One logit for a bit equals the two logits 0 and that one.
                tensor = torch.stack([torch.zeros_like(tensor), tensor], dim=1).flatten(0, 1)
            agent[f"{role}.{2 * len(widths[role])}.{kind}"] = tensor
    if has_cnn:
        _add_cnn(weights, agent)
    return agent, widths


def _add_cnn(weights: Weights, agent: Weights) -> None:
    """Fewer features than ours are padded with units that are always 0."""
    ours = "encoder.images.image0."
    for name, tensor in weights.items():
        if name.startswith(f"{CNN}cnn."):
            agent[name.replace(f"{CNN}cnn.", f"{ours}convolutions.")] = tensor
    dense = weights[f"{CNN}linear.0.weight"]
    if (lacking := _FEATURES - len(dense)) < 0:
        raise UserError(f"its CNN has {len(dense)} features, and encoder=nature has {_FEATURES}.")
    channels_last = dense.unflatten(1, (_CHANNELS, -1)).transpose(1, 2).flatten(1)
    agent[f"{ours}dense.weight"] = pad(channels_last, (0, 0, 0, lacking))
    agent[f"{ours}dense.bias"] = pad(weights[f"{CNN}linear.0.bias"], (0, lacking))
    for name in ("actor.0.weight", "critic.0.weight"):
        agent[name] = pad(agent[name], (0, lacking))
