"""Find the statistics of the `VecNormalize` that an SB3 model was trained under, and take them."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from briskrl.errors import UserError, notify_once
from briskrl.spaces.layout import Layout
from briskrl.spaces.parts import Part
from briskrl.spaces.tree import pick
from briskrl.storage.sb3_inputs import Weights
from briskrl.storage.sb3_pickles import read_entry, unpickle
from briskrl.storage.zoo_files import folder_of_config

NONE = "none"  # as `vec_normalize_path`
_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")
_CLIP = 10  # VecNormalize's default
_FROZEN, _NO_CLIP = 1e18, 1e30  # the count and the limit of an input that was not normalised


def find_statistics(
    model: Path, data: dict[str, Any], layout: Layout, is_on_policy: bool
) -> Path | None:
    """Return the file that belongs to the model. Raise if it needs one, and there is none."""
    if data.get("_last_original_obs") is None:  # only a VecNormalize sets it, on-policy
        if is_on_policy:
            return None
        last = original = None
    else:
        last, original = (read_entry(data, key) for key in ("_last_obs", "_last_original_obs"))
    is_sure = is_on_policy or (last is not None and _shows_signs(last, original, layout))
    # CheckpointCallback's name, and the places where the Zoo and the Hub keep it.
    own = [model.with_name(re.sub(r"(_\d+_steps)\.zip$", r"_vecnormalize\1.pkl", model.name))]
    own += [model.with_suffix("") / _NAMES[0]]
    own += [folder / name for folder in filter(None, [folder_of_config(model)]) for name in _NAMES]
    if model.name == "best_model.zip" and len(runs := [*model.parent.glob(f"*/{_NAMES[0]}")]) == 1:
        own += runs
    beside = [each for name in _NAMES if (each := model.with_name(name)).is_file()]
    if found := next((x for x in own if x != model and x.is_file()), None):
        notify_once(f"{model.name} is normalised by the VecNormalize in {found}.")
        return found
    if is_sure or beside:
        hint = f", which may be {beside[0]}" if beside else ""
        raise UserError(
            f"{model} {'was' if is_sure else 'may have been'} trained under VecNormalize, and would"
            f" act wrongly without it. Give its file as vec_normalize_path{hint}. If there was"
            f" none, or the environment has it, give vec_normalize_path={NONE}."
        )
    if isinstance(layout.observation_space, spaces.Box | spaces.Dict):  # it takes no others
        notify_once(f"{model.name} shows no VecNormalize. If it had one, give vec_normalize_path.")
    return None


def _shows_signs(last: Any, original: Any, layout: Layout) -> bool:
    """Off-policy, the original is the last observation's raw form, or else the one before it."""
    for part in layout.observations.parts:
        if not isinstance(part.space, spaces.Box) or part.field != "vector":
            continue
        now, raw = (np.asarray(pick(each, part.path)) for each in (last, original))
        if now.shape != raw.shape or now.dtype != raw.dtype:
            return True
        if _fits(raw, part.space) and not _fits(now, part.space):
            return True
        if np.abs(now).max() <= _CLIP and np.abs(raw).min(axis=0).max() > 3 * _CLIP:
            return True
    return False


def _fits(values: np.ndarray, space: spaces.Box) -> bool:
    """Zeros fit any space: `VecFrameStack` pads with them."""
    values = values.reshape(len(values), -1)
    is_within = (space.low.ravel() <= values) & (values <= space.high.ravel())
    return bool((is_within | (values == 0)).all())


def _running(saved: Any, part: Part) -> Any:
    """Return the part's `RunningMeanStd`, or None if it is not normalised."""
    return saved.obs_rms.get(part.path[0]) if part.path else saved.obs_rms


def _stacked(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Repeat one frame's statistics, as `VecFrameStack` repeats frames."""
    frames = np.prod(shape, dtype=int) // values.size
    if values.shape == shape:
        return values
    joined = (np.concatenate([values] * frames, axis) for axis in (-1, 0))
    return next(each for each in joined if each.shape == shape)


def read_statistics(path: Path, layout: Layout) -> tuple[Weights, dict[str, object]]:
    """Return the normalisers' weights, and the settings that go with them."""
    state: dict[str, Any] = {}
    settings: dict[str, object] = {}
    try:
        saved = unpickle(path.read_bytes())
        if saved.norm_obs:
            state, settings = _of_observations(saved, layout)
        if saved.norm_reward:
            running = saved.ret_rms
            moments = {"count": running.count, "mean": running.mean, "variance": running.var}
            state |= {f"reward_normalizer.{name}": value for name, value in moments.items()}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UserError:
        raise
    except Exception:
        raise UserError(f"{path} is not a VecNormalize for {layout.observation_space}.") from None
    return {name: torch.tensor(np.array(x, np.float64)) for name, x in state.items()}, settings


def _of_observations(saved: Any, layout: Layout) -> tuple[dict[str, Any], dict[str, object]]:
    size, frames, padding = layout.observations.vector_size, 1, {}
    count, clip = np.full(size, _FROZEN), np.full(size, _NO_CLIP)
    mean, variance = np.zeros(size), np.full(size, 1 - saved.epsilon)
    for part in layout.observations.parts:
        if (running := _running(saved, part)) is None:
            continue
        if part.field != "vector":
            raise UserError(f"VecNormalize normalised the {part.name}, and here a CNN's is not.")
        shape = part.space.shape or ()
        mean[part.columns] = _stacked(running.mean, shape).ravel()
        variance[part.columns] = _stacked(running.var, shape).ravel()
        count[part.columns], clip[part.columns] = running.count, saved.clip_obs
        if running.mean.shape != shape:  # the zeros before an episode were normalised ones
            if np.dtype(part.space.dtype).kind != "f":
                raise UserError(
                    f"The model's {part.name} is a Box of integers, so VecFrameStack cut its"
                    " normalised values to whole numbers. That has no counterpart here."
                )
            frames = np.prod(shape, dtype=int).item() // running.mean.size
            padding[part.path] = running.mean.ravel().tolist()
    state = {
        "count": count if np.ptp(count) else count[0],
        "clip": clip if np.ptp(clip) else clip[:1],
        "mean": mean,
        "shift": mean,
        "variance": variance,
        "scale": (variance + saved.epsilon) ** -0.5,
    }
    settings: dict[str, object] = {"obs_clip": float(saved.clip_obs)}
    if padding:
        by_key = {str(path[0]): values for path, values in padding.items() if path}
        settings |= {"frame_stack": frames, "frame_padding": by_key or padding[()]}
    return {f"obs_normalizer.{name}": value for name, value in state.items()}, settings
