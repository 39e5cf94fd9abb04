"""A fast PPO trainer. These names are the public interface, with the hooks and config keys."""

import importlib
from typing import TYPE_CHECKING

from briskrl import bare_names, checkout
from briskrl.errors import UserError

if TYPE_CHECKING:
    from briskrl.agents import Agent, Output
    from briskrl.backends.contract import LossSettings
    from briskrl.curricula.replay import LevelBuffer
    from briskrl.episodes import Episode
    from briskrl.networks.distributions import Distribution
    from briskrl.ppo import ppo_loss
    from briskrl.reporting.aggregators import Aggregator
    from briskrl.rewards.model import Experience, RewardModel
    from briskrl.rollouts import Batch, RolloutStorage
    from briskrl.spaces.noise import Noise
    from briskrl.spaces.text import tokenize
    from briskrl.trainer import Callback, Learner, Trainer, load_policy, train

__all__ = [
    "Agent",
    "Aggregator",
    "Batch",
    "Callback",
    "Distribution",
    "Episode",
    "Experience",
    "Learner",
    "LevelBuffer",
    "LossSettings",
    "Noise",
    "Output",
    "RewardModel",
    "RolloutStorage",
    "Trainer",
    "UserError",
    "load_policy",
    "ppo_loss",
    "tokenize",
    "train",
]
_MODULE_OF = {
    "Agent": "agents",
    "Aggregator": "reporting.aggregators",
    "Batch": "rollouts",
    "Distribution": "networks.distributions",
    "Episode": "episodes",
    "Experience": "rewards.model",
    "LevelBuffer": "curricula.replay",
    "LossSettings": "backends.contract",
    "Noise": "spaces.noise",
    "Output": "agents",
    "RewardModel": "rewards.model",
    "RolloutStorage": "rollouts",
    "ppo_loss": "ppo",
    "tokenize": "spaces.text",
}


def __getattr__(name: str) -> object:
    # Lazy, because workers import this package and must not import torch.
    if name not in __all__:
        raise AttributeError(f"module 'briskrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"briskrl.{_MODULE_OF.get(name, 'trainer')}"), name)


bare_names.install()
if checkout.IS_CHECKOUT:
    checkout.install()
