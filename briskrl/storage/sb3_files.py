"""Read a Stable-Baselines3 PPO `MlpPolicy` as a checkpoint, running none of its pickles' code."""

import base64
import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from briskrl.errors import UserError
from briskrl.spaces.layout import Encoding, Layout
from briskrl.spaces.tree import Space
from briskrl.state import State

Weights = dict[str, torch.Tensor]
_NUMPY = {"dtype", "ndarray", "_reconstruct", "_frombuffer", "scalar"}
_LAYERS = {"mlp_extractor.policy_net": "actor", "mlp_extractor.value_net": "critic"}
_HEADS = {"action_net": "actor", "value_net": "critic"}


class _Inert:
    """Stands for any class or function that a pickle names, and only keeps what it is given."""

    def __init__(self, *_: object, **__: Any) -> None:
        pass

    def __call__(self, *_: object, **__: Any) -> "_Inert":
        return _Inert()

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})

    def __setitem__(self, *_: object) -> None:
        pass

    def extend(self, _: object) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        home = module.replace(".core.", "._core.")
        if name in _NUMPY and home in ("numpy", "numpy._core.multiarray", "numpy._core.numeric"):
            return super().find_class(home, name)
        return type(name, (_Inert,), {})


def _entry(data: dict[str, Any], key: str) -> Any:
    value = data[key]
    if isinstance(value, dict) and ":serialized:" in value:
        return _Unpickler(io.BytesIO(base64.b64decode(value[":serialized:"]))).load()
    return value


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
            weights = torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
        layout, activation = _describe(data)
        agent, widths = _convert(weights, layout)
    except UserError as error:
        raise UserError(f"Cannot load {path}: {error}") from None
    except Exception as error:
        raise UserError(f"{path} is damaged, or is not an SB3 model ({error!r}).") from None
    if data.get("_last_original_obs") is not None and not vec_normalize:
        raise UserError(
            f"{path} was trained under VecNormalize, and would act wrongly without it. Give its"
            " file as vec_normalize_path."
        )
    agent |= _normalizers(vec_normalize, layout) if vec_normalize else {}
    settings = {
        "encoder": "mlp",
        "hidden_size": widths["actor"],
        "critic_hidden_size": widths["critic"],
        "activation": activation,
        "normalize_obs": "obs_normalizer.mean" in agent,
        "normalize_reward": "reward_normalizer.mean" in agent,
        "use_action_masks": False,
        "curriculum_kind": "none",
    }
    return {
        "settings": settings,
        "agent": agent,
        "agent_class": "Agent",
        "layout": layout.state_dict(),
        "signature": layout.signature(),
        "curriculum": None,
    }


def _describe(data: dict[str, Any]) -> tuple[Layout, str]:
    policy, options = _entry(data, "policy_class"), _entry(data, "policy_kwargs")
    kind = getattr(policy, "__name__", "a class of your own")
    if kind != "ActorCriticPolicy":
        raise UserError(f"its policy is {kind}, and only PPO's MlpPolicy is read.")
    if data.get("use_sde") or "features_extractor_class" in options:
        raise UserError("use_sde and features_extractor_class have no counterpart here.")
    activation = getattr(options.get("activation_fn", torch.nn.Tanh), "__name__", "your own")
    if activation not in ("Tanh", "ReLU", "ELU"):
        raise UserError(f"its activation is {activation}, and not Tanh, ReLU or ELU.")
    observations, actions = (_space(_entry(data, f"{k}_space")) for k in ("observation", "action"))
    if observations.dtype == np.uint8 and len(observations.shape or ()) == 3:
        raise UserError("its observations are images, which SB3 scales and transposes.")
    return Layout(observations, actions, Encoding("none", (), False)), activation.lower()


def _space(saved: Any) -> Space:
    kind, start = type(saved).__name__, getattr(saved, "start", None)
    if kind == "Box":
        return spaces.Box(saved.low, saved.high, dtype=saved.dtype)
    if kind == "MultiBinary":
        return spaces.MultiBinary(saved.n)
    if kind in ("Discrete", "MultiDiscrete") and not np.any(start):
        return spaces.Discrete(saved.n) if kind == "Discrete" else spaces.MultiDiscrete(saved.nvec)
    raise UserError(f"its {kind} space is not one that an MlpPolicy reads as briskrl does.")


def _convert(weights: Weights, layout: Layout) -> tuple[Weights, dict[str, list[int]]]:
    agent = {"log_std": weights["log_std"]} if "log_std" in weights else {}
    widths: dict[str, list[int]] = {"actor": [], "critic": []}
    for name, tensor in weights.items():
        prefix, number, kind = ["", "", *name.rsplit(".", 2)][-3:]
        if prefix in _LAYERS:
            agent[f"{_LAYERS[prefix]}.{number}.{kind}"] = tensor
            if kind == "bias":
                widths[_LAYERS[prefix]].append(len(tensor))
        elif name != "log_std" and (prefix or number not in _HEADS):
            raise UserError(f"its {name} is not a part of a plain MlpPolicy.")
    for head, role in _HEADS.items():
        for kind in ("weight", "bias"):
            tensor = weights[f"{head}.{kind}"]
            if role == "actor" and isinstance(layout.action_space, spaces.MultiBinary):
                # One logit for a bit equals the two logits 0 and that one.
                tensor = torch.stack([torch.zeros_like(tensor), tensor], dim=1).flatten(0, 1)
            agent[f"{role}.{2 * len(widths[role])}.{kind}"] = tensor
    return agent, widths


def _normalizers(path: Path, layout: Layout) -> Weights:
    def moments(name: str, running: Any, shape: tuple[int, ...]) -> dict[str, Any]:
        mean, variance = (np.reshape(each, shape) for each in (running.mean, running.var))
        return {f"{name}.count": running.count, f"{name}.mean": mean, f"{name}.variance": variance}

    state: dict[str, Any] = {}
    try:
        saved = _Unpickler(io.BytesIO(path.read_bytes())).load()
        if saved.norm_obs:
            state |= moments("obs_normalizer", saved.obs_rms, (layout.observations.vector_size,))
            state["obs_normalizer.shift"] = state["obs_normalizer.mean"]
            state["obs_normalizer.scale"] = (
                state["obs_normalizer.variance"] + saved.epsilon
            ) ** -0.5
            state["obs_normalizer.clip"] = [saved.clip_obs]
        if saved.norm_reward:
            state |= moments("reward_normalizer", saved.ret_rms, ())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception:
        raise UserError(f"{path} is not a VecNormalize for {layout.observation_space}.") from None
    return {name: torch.tensor(np.array(value, np.float64)) for name, value in state.items()}
