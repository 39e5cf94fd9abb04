"""Rename and reorder the weights of SB3's DQN, SAC, TD3 and DDPG as those of our agents."""

import re

import torch

from briskrl.spaces.layout import Layout
from briskrl.storage.sb3_inputs import Weights, first_layers
from briskrl.storage.sb3_weights import renamed, take_inputs, widths

AGENT_CLASSES = {"dqn": "QAgent", "sac": "SACAgent", "td3": "TD3Agent", "ddpg": "TD3Agent"}
_TARGETS = ("q_net_target.", "actor_target.", "critic_target.")  # ours start as copies
_NETWORKS = {"q_net": "network", "actor": "actor", "critic": "critic"}


def convert_off_policy(
    weights: Weights, layout: Layout, algorithm: str, scales: bool
) -> tuple[Weights, dict[str, object]]:
    """Return the weights of the agent's networks, and the settings that give those their shape."""
    left = {name: each for name, each in weights.items() if not name.startswith(_TARGETS)}
    if algorithm == "sac":
        _join_heads(left)
    agent = renamed(left, layout)
    # A CNN that the actor and the critics share is saved under both names, so each gets a copy.
    for theirs, ours in _NETWORKS.items():
        if first_layers(agent, f"{ours}."):
            take_inputs(left, agent, layout, scales, f"{theirs}.", f"{ours}.")
    if algorithm == "dqn":
        return agent, {"hidden_size": widths(agent, "network.layers.")}

    agent["is_warming_up"] = torch.zeros(())
    critics = sum(bool(re.fullmatch(r"critic\.members\.\d+\.0\.bias", name)) for name in agent)
    return agent, {
        "hidden_size": widths(agent, "actor.layers."),
        "critic_hidden_size": widths(agent, "critic.members.0."),
        "sac_critics" if algorithm == "sac" else "td3_critics": critics,
    }


def _join_heads(weights: Weights) -> None:
    """SB3's SAC has a layer for the means and one for the deviations, where ours has one."""
    head = sum(name.startswith("actor.latent_pi.") for name in weights)  # two for each layer
    for kind in ("weight", "bias"):
        halves = [weights.pop(f"actor.{half}.{kind}") for half in ("mu", "log_std")]
        weights[f"actor.latent_pi.{head}.{kind}"] = torch.cat(halves)
