"""A fast PPO trainer. These names are the public interface, with the hooks and config keys."""

import importlib
from typing import TYPE_CHECKING

from briskrl import checkout
from briskrl.errors import UserError as UserError

if TYPE_CHECKING:
    from briskrl.agents import Agent as Agent, Output as Output
    from briskrl.algorithm import Algorithm as Algorithm
    from briskrl.algorithms.networks import (
        NetworkOptions as NetworkOptions,
        OffPolicyAgent as OffPolicyAgent,
    )
    from briskrl.algorithms.on_policy import PPOAlgorithm as PPOAlgorithm
    from briskrl.backends.contract import LossSettings as LossSettings
    from briskrl.callbacks import Callback as Callback
    from briskrl.curricula.replay import LevelBuffer as LevelBuffer
    from briskrl.episodes import Episode as Episode
    from briskrl.learner import Learner as Learner, MinibatchLearner as MinibatchLearner
    from briskrl.networks.distributions import (
        Distribution as Distribution,
        EpsilonGreedy as EpsilonGreedy,
    )
    from briskrl.networks.entities import Elements as Elements, Graph as Graph
    from briskrl.policies import Parts as Parts
    from briskrl.ppo import ppo_loss as ppo_loss
    from briskrl.reporting.aggregators import Aggregator as Aggregator
    from briskrl.rewards.model import Experience as Experience, RewardModel as RewardModel
    from briskrl.rollouts import Batch as Batch, RolloutStorage as RolloutStorage, gae as gae
    from briskrl.runs import load_runs as load_runs
    from briskrl.settings.options import option as option
    from briskrl.spaces.noise import Noise as Noise
    from briskrl.spaces.text import tokenize as tokenize
    from briskrl.trainer import Trainer as Trainer, load_policy as load_policy, train as train

_NAMES_IN = {
    "agents": ("Agent", "Output"),
    "algorithm": ("Algorithm",),
    "algorithms.networks": ("NetworkOptions", "OffPolicyAgent"),
    "algorithms.on_policy": ("PPOAlgorithm",),
    "backends.contract": ("LossSettings",),
    "callbacks": ("Callback",),
    "curricula.replay": ("LevelBuffer",),
    "episodes": ("Episode",),
    "errors": ("UserError",),
    "learner": ("Learner", "MinibatchLearner"),
    "policies": ("Parts",),
    "networks.distributions": ("Distribution", "EpsilonGreedy"),
    "networks.entities": ("Elements", "Graph"),
    "ppo": ("ppo_loss",),
    "reporting.aggregators": ("Aggregator",),
    "rewards.model": ("Experience", "RewardModel"),
    "rollouts": ("Batch", "RolloutStorage", "gae"),
    "runs": ("load_runs",),
    "settings.options": ("option",),
    "spaces.noise": ("Noise",),
    "spaces.text": ("tokenize",),
    "trainer": ("Trainer", "load_policy", "train"),
}
_MODULE_OF = {name: module for module, names in _NAMES_IN.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    # Lazy, because workers import this package and must not import torch.
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("briskrl")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'briskrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"briskrl.{_MODULE_OF[name]}"), name)


if checkout.IS_CHECKOUT:
    checkout.install()
