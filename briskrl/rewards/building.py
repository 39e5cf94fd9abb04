"""From the config to a reward model, and to what joins it to the learner."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from briskrl.backends.engine import BackendOptions
from briskrl.datasets.source import DatasetSource
from briskrl.devices import move_module
from briskrl.distributed import ProcessGroup
from briskrl.errors import UserError, did_you_mean
from briskrl.imports import instantiate, locate, named_by
from briskrl.learner import Learner
from briskrl.replay.buffer import ReplayBuffer
from briskrl.rewards.gail import GAIL
from briskrl.rewards.learned import LearnedRewards, ReplayedRewards, Weights
from briskrl.rewards.model import RewardModel
from briskrl.rewards.networks import chosen_parts
from briskrl.rewards.rnd import RND
from briskrl.rewards.settings import GAILSettings, RewardModelSetting, RewardSettings, RNDSettings
from briskrl.settings.options import read_section
from briskrl.spaces.layout import Layout


def build_model(
    setting: RewardModelSetting,
    layout: Layout,
    config: Mapping[str, Any],
    dataset: DatasetSource,
    is_off_policy: bool,
) -> RewardModel | None:
    gamma = config["gamma"]
    if setting == "gail":
        gail = read_section(GAILSettings, config)
        if is_off_policy:  # it does much more with each frame, and its discriminator must keep up
            gail.updates_per_frame = gail.updates_per_frame or 1 / 8
        parts = chosen_parts(layout.observations, gail.keys, "gail.keys")
        return GAIL(dataset.read("reward_model=gail", parts), parts, gamma, gail)
    if setting == "rnd":
        rnd = read_section(RNDSettings, config)
        return RND(
            layout.observations, chosen_parts(layout.observations, rnd.keys, "rnd.keys"), rnd
        )
    if setting is None or isinstance(setting, RewardModel):
        return setting

    arguments = dict(setting) if isinstance(setting, dict) else {"_target_": setting}
    target = arguments.get("_target_")
    if target is None or (isinstance(target, str) and target.isidentifier()):
        raise UserError(
            f"reward_model={setting} is not gail, rnd, a path such as my_module:MyBonus, or a"
            f" mapping with a _target_.{did_you_mean(str(target), ['gail', 'rnd'])}"
        )
    factory = locate(target) if isinstance(target, str) else target
    if isinstance(factory, torch.nn.Module):
        raise _wrong_kind(factory)
    offered = named_by(factory, {"layout": layout, "gamma": gamma, "dataset": None})
    if "dataset" in offered.keys() - arguments.keys():
        name = getattr(factory, "__name__", "The reward model")
        offered["dataset"] = dataset.read(name)
    model: RewardModel = instantiate(offered | arguments)
    return model


def _wrong_kind(found: object) -> UserError:
    return UserError(
        f"A reward model must be a briskrl.RewardModel, not a {type(found).__name__}. If a method"
        " of yours named build_reward_model is not meant as that hook, rename it."
    )


def learned_rewards(
    model: object,
    settings: RewardSettings,
    learner: Learner,
    options: BackendOptions,
    group: ProcessGroup,
    generator: np.random.Generator,
) -> LearnedRewards:
    if not isinstance(model, RewardModel):
        raise _wrong_kind(model)
    env_weight = settings.env_reward_weight
    if env_weight is None:
        env_weight = 0.0 if model.replaces_reward else 1.0
    weights = Weights(model=settings.reward_model_weight, env=env_weight)
    if not (weights.model or weights.env):
        raise UserError("Both rewards have a weight of 0. For a baseline, add env_reward_weight=1.")
    move_module(model, learner.rollouts.device)
    parts = model, weights, learner.rollouts, options, group, generator
    if not isinstance(learner.replay_buffer, ReplayBuffer):
        return LearnedRewards(*parts)
    replayed = ReplayedRewards(*parts)
    replayed.read_from(learner.replay_buffer, learner.frames_per_round)
    return replayed
