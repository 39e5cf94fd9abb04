"""Read a Stable-Baselines3 PPO model as a checkpoint, running none of its pickles' code."""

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
from briskrl.networks.layers import ACTIVATIONS
from briskrl.spaces.layout import Encoding, Layout
from briskrl.spaces.tree import Space
from briskrl.state import State
from briskrl.storage.sb3_weights import CNN, Weights, convert

_NUMPY = {"dtype", "ndarray", "_reconstruct", "_frombuffer", "scalar"}
_NUMPY_CORE = "core" if np.__version__.startswith("1.") else "_core"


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
            return super().find_class(home.replace("_core", _NUMPY_CORE), name)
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
        options = _entry(data, "policy_kwargs")
        layout = _layout(data, options, has_cnn=f"{CNN}cnn.0.weight" in weights)
        activation = _activation(options)
        agent, widths = convert(weights, layout)
        exploration = _exploration(data, options, agent, layout)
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
        **exploration,
        "encoder": "nature" if layout.observations.images else "mlp",
        "hidden_size": widths["actor"],
        "critic_hidden_size": widths["critic"],
        "activation": activation,
        "normalize_obs": "obs_normalizer.mean" in agent,
        "normalize_reward": "reward_normalizer.mean" in agent,
        "use_action_masks": False,
        "curriculum_kind": "none",
    }
    if "obs_normalizer.clip" in agent:
        settings["obs_clip"] = agent["obs_normalizer.clip"].item()
    return _transposed(layout) | {
        "settings": settings,
        "provenance": {"own_options": []},
        "probes": None,
        "is_sb3": True,
        "agent": agent,
        "agent_class": "Agent",
        "layout": layout.state_dict(),
        "signature": layout.signature(),
        "curriculum": None,
    }


def _layout(data: dict[str, Any], options: dict[str, Any], has_cnn: bool) -> Layout:
    kind = getattr(_entry(data, "policy_class"), "__name__", "a class of your own")
    if kind not in ("ActorCriticPolicy", "ActorCriticCnnPolicy"):
        raise UserError(f"its policy is {kind}, and only PPO's MlpPolicy and CnnPolicy are read.")
    extractor = getattr(options.get("features_extractor_class"), "__name__", None)
    if extractor not in (None, "FlattenExtractor", "NatureCNN"):
        raise UserError(f"its features_extractor_class is {extractor}, which is not read.")
    if has_cnn and not options.get("share_features_extractor", True):
        raise UserError("its actor and its critic have a CNN each, and here they share one.")
    observations, actions = (_space(_entry(data, f"{k}_space")) for k in ("observation", "action"))
    if observations.dtype == np.uint8 and len(observations.shape or ()) == 3:
        if not has_cnn:
            raise UserError("it is an MlpPolicy on images, which SB3 scales and transposes.")
        if not options.get("normalize_images", True):
            raise UserError("it has normalize_images=False, and here bytes are always scaled.")
    return Layout(observations, actions, Encoding("all" if has_cnn else "none", (), False))


def _activation(options: dict[str, Any]) -> str:
    name = str(getattr(options.get("activation_fn", torch.nn.Tanh), "__name__", "your own"))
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
        agent["action_bounds.centre"] = torch.tensor(actions.centre)
        agent["action_bounds.reach"] = torch.tensor(actions.reach)
    interval = data.get("sde_sample_freq", -1)
    return settings | {"exploration": "gsde", "gsde_interval": interval if interval > 0 else None}


def _transposed(layout: Layout) -> State:
    """SB3 saves its images' space with the channels first, wherever the environment has them."""
    space = layout.observation_space
    if not (layout.observations.images and isinstance(space, spaces.Box)):
        return {}
    low, high = (np.moveaxis(each, 0, -1) for each in (space.low, space.high))
    transposed = spaces.Box(low, high, dtype=space.low.dtype.type)
    return {
        "transposed_signature": Layout(transposed, layout.action_space, layout.encoding).signature()
    }


def _space(saved: Any) -> Space:
    kind, start = type(saved).__name__, getattr(saved, "start", None)
    if kind == "Box":
        return spaces.Box(saved.low, saved.high, dtype=saved.dtype)
    if kind == "MultiBinary":
        return spaces.MultiBinary(saved.n)
    if kind in ("Discrete", "MultiDiscrete") and not np.any(start):
        return spaces.Discrete(saved.n) if kind == "Discrete" else spaces.MultiDiscrete(saved.nvec)
    raise UserError(f"its {kind} space is not one that SB3 reads as briskrl does.")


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
