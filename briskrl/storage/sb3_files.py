"""Read a Stable-Baselines3 model as a checkpoint, running none of its pickles' code."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from briskrl.errors import UserError
from briskrl.migrations import former_defaults, unknown_provenance
from briskrl.networks.encoders import images_for
from briskrl.networks.layers import ACTIVATIONS
from briskrl.spaces.layout import Encoding, Layout
from briskrl.spaces.tree import Space, leaves
from briskrl.state import State
from briskrl.storage.sb3_inputs import Weights
from briskrl.storage.sb3_normalizers import NONE, find_statistics, read_statistics
from briskrl.storage.sb3_off_policy import AGENT_CLASSES, convert_off_policy
from briskrl.storage.sb3_pickles import read_entry
from briskrl.storage.sb3_weights import cnn_prefix, convert
from briskrl.storage.zoo_files import environment_settings, folder_of_config

# By the package that defines a policy class: the algorithm, and the classes that are read.
_POLICIES = {
    "stable_baselines3.common": (
        "ppo",
        ("ActorCriticPolicy", "ActorCriticCnnPolicy", "MultiInputActorCriticPolicy"),
    ),
    "stable_baselines3.dqn": ("dqn", ("DQNPolicy", "CnnPolicy", "MultiInputPolicy")),
    "stable_baselines3.sac": ("sac", ("SACPolicy", "CnnPolicy", "MultiInputPolicy")),
    "stable_baselines3.td3": ("td3", ("TD3Policy", "CnnPolicy", "MultiInputPolicy")),
}


def is_sb3_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return {"data", "policy.pth"} <= set(archive.namelist())
    except Exception:  # whoever reads it as a checkpoint says what is wrong with it
        return False


def read_sb3(path: Path, vec_normalize: Path | None) -> State:
    try:
        with zipfile.ZipFile(path) as archive:
            data = json.loads(archive.read("data"))
            algorithm, options = _algorithm(data), read_entry(data, "policy_kwargs")
            weights = _tensors(archive, "policy.pth")
            variables = _tensors(archive, "pytorch_variables.pth") if algorithm == "sac" else {}
        layout, encoder = _layout(data, options, weights)
        activation = _activation(options, torch.nn.Tanh if algorithm == "ppo" else torch.nn.ReLU)
        if algorithm == "ppo":
            agent, settings = _on_policy(data, options, weights, layout)
        else:
            agent, settings = _off_policy(data, options, weights, variables, layout, algorithm)
        zoo_folder = folder_of_config(path)
        settings |= environment_settings(zoo_folder) if zoo_folder else {}
    except UserError as error:
        raise UserError(f"Cannot load {path}: {error}") from None
    except Exception as error:
        raise UserError(f"{path} is damaged, or is not an SB3 model ({error!r}).") from None
    settings["frame_padding"] = "zero"
    vec_normalize = vec_normalize or find_statistics(path, data, layout, algorithm == "ppo")
    if vec_normalize and vec_normalize.name != NONE:
        normalizers, further = read_statistics(vec_normalize, layout)
        agent, settings = agent | normalizers, settings | further
    settings |= {
        "encoder": encoder,
        "activation": activation,
        "normalize_obs": "obs_normalizer.mean" in agent,
        "normalize_reward": "reward_normalizer.mean" in agent,
        "use_action_masks": False,
        "round_actions": False,
        "ignore_keys": [],
        "env_conventions": True,
        "curriculum_kind": "none",
    }
    return {
        "settings": former_defaults(1) | settings,  # those are SB3's ways too
        "provenance": unknown_provenance() | {"unused": ["dataset_check"]},
        "probes": None,
        "is_sb3": True,
        "frames": int(data.get("num_timesteps", 0)),
        "agent": agent,
        "agent_class": AGENT_CLASSES.get(algorithm, "Agent"),
        "layout": layout.state_dict(),
        "signature": layout.signature(),
        "curriculum": None,
    }


def _tensors(archive: zipfile.ZipFile, name: str) -> Weights:
    tensors: Weights = torch.load(io.BytesIO(archive.read(name)), "cpu", weights_only=True)
    return tensors


def _algorithm(data: dict[str, Any]) -> str:
    """Return ours for its policy. A2C's policy is PPO's, and DDPG's is TD3's."""
    policy = read_entry(data, "policy_class")
    kind = getattr(policy, "__name__", None)
    package = policy.__module__.removesuffix(".policies")
    algorithm, kinds = _POLICIES.get(package, ("", ()))
    if kind not in kinds:
        raise UserError(
            f"its policy is {f'{kind} of {package}' if kind else 'a class of your own'}, and only"
            " the built-in policies of PPO, A2C, DQN, SAC, TD3 and DDPG are read."
        )
    if algorithm == "sac" and data.get("use_sde"):
        raise UserError("it is SAC with gSDE (use_sde=True), which algorithm=sac does not have.")
    is_ddpg = algorithm == "td3" and (data["policy_delay"], data["target_noise_clip"]) == (1, 0)
    return "ddpg" if is_ddpg else algorithm


def _on_policy(
    data: dict[str, Any], options: dict[str, Any], weights: Weights, layout: Layout
) -> tuple[Weights, dict[str, object]]:
    if layout.observations.images and not options.get("share_features_extractor", True):
        raise UserError("its actor and its critic have a CNN each, and here they share one.")
    agent, widths = convert(weights, layout, options.get("normalize_images", True))
    settings = _exploration(data, options, agent, layout)
    return agent, settings | {
        "hidden_size": widths["actor"],
        "critic_hidden_size": widths["critic"],
    }


def _off_policy(
    data: dict[str, Any],
    options: dict[str, Any],
    weights: Weights,
    variables: Weights,
    layout: Layout,
    algorithm: str,
) -> tuple[Weights, dict[str, object]]:
    scales = options.get("normalize_images", True)
    agent, settings = convert_off_policy(weights, layout, algorithm, scales)
    settings |= {"algorithm": algorithm, "orthogonal_init": False}
    if algorithm == "dqn":
        agent["epsilon"] = torch.tensor(float(read_entry(data, "exploration_rate")))
        return agent, settings | {"dqn_dueling": False, "dqn_atoms": None}
    agent |= _bounds(layout)
    if algorithm == "sac":
        settings["sac_learn_temperature"] = (logarithm := variables.get("log_ent_coef")) is not None
        if logarithm is None:  # it is fixed, and may be 0
            logarithm = variables["ent_coef_tensor"].clamp(min=torch.finfo().tiny).log()
        agent["log_temperature"] = logarithm.detach().reshape(())
    else:
        noise = read_entry(data, "action_noise")
        noise = getattr(noise, "_base_noise", noise)  # of several environments
        if type(noise).__name__ == "NormalActionNoise":
            settings["td3_action_noise"] = float(np.mean(noise._sigma))
    return agent, settings


def _bounds(layout: Layout) -> Weights:
    return {
        "action_bounds.centre": torch.tensor(layout.actions.centre),
        "action_bounds.reach": torch.tensor(layout.actions.reach),
    }


def _layout(data: dict[str, Any], options: dict[str, Any], weights: Weights) -> tuple[Layout, str]:
    """Return it with the `encoder` that has a CNN for the same parts."""
    extractor = getattr(options.get("features_extractor_class"), "__name__", None)
    if extractor not in (None, "FlattenExtractor", "NatureCNN", "CombinedExtractor"):
        raise UserError(f"its features_extractor_class is {extractor}, which is not read.")
    observations, actions = (
        _space(read_entry(data, f"{k}_space")) for k in ("observation", "action")
    )
    images = [
        path
        for path, _ in leaves(observations)
        if any(name.endswith(f"{cnn_prefix(path)}cnn.0.weight") for name in weights)
    ]
    for encoder in ("mlp", "auto", "nature"):
        encoding = Encoding(images_for(encoder), use_action_masks=False, round_actions=False)
        layout = Layout(observations, actions, encoding)
        if [part.path for part in layout.observations.images] == images:
            return layout, encoder
    raise UserError("it flattens a part of the observation that would here have a CNN.")


def _activation(options: dict[str, Any], default: type[torch.nn.Module]) -> str:
    name = str(getattr(options.get("activation_fn", default), "__name__", "your own"))
    if name not in (known := [each.__name__ for each in ACTIVATIONS.values()]):
        raise UserError(f"its activation is {name}, and not one of {', '.join(known)}.")
    return name.lower()


def _exploration(
    data: dict[str, Any], options: dict[str, Any], agent: Weights, layout: Layout
) -> dict[str, object]:
    """Return the settings of its Gaussian, and bring `agent` into line with them."""
    settings: dict[str, object] = {"log_std_init": options.get("log_std_init", 0.0)}
    if not data.get("use_sde"):
        return settings
    log_std, actions = agent["log_std"], layout.actions
    if options.get("use_expln"):  # the deviation grows as a logarithm above 1
        log_std = torch.where(log_std > 0, log_std.clamp(min=0).log1p().log1p(), log_std)
    agent["log_std"] = log_std.expand(-1, actions.continuous)  # full_std=False has one column
    if options.get("squash_output"):
        settings["action_distribution"] = "squashed"
        agent |= _bounds(layout)
    interval = data.get("sde_sample_freq", -1)
    return settings | {"exploration": "gsde", "gsde_interval": interval if interval > 0 else None}


def _space(saved: Any) -> Space:
    kind, start = type(saved).__name__, getattr(saved, "start", None)
    if kind == "Dict":  # pairs keep their order, where a dict would be sorted
        return spaces.Dict([(key, _space(each)) for key, each in saved.spaces.items()])
    if kind == "Box":
        return spaces.Box(saved.low, saved.high, dtype=saved.dtype)
    if kind == "MultiBinary":
        return spaces.MultiBinary(saved.n)
    if kind in ("Discrete", "MultiDiscrete") and not np.any(start):
        return spaces.Discrete(saved.n) if kind == "Discrete" else spaces.MultiDiscrete(saved.nvec)
    raise UserError(f"its {kind} space is not one that SB3 reads as briskrl does.")
