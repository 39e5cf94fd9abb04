"""Show an episode by playing its seed and actions again. This runs in a process of its own."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from briskrl.envs.shard import blaming, build_env
from briskrl.envs.variants import EnvSlot, Variant
from briskrl.errors import UserError
from briskrl.spaces.actions import ActionLayout


def show(
    variant: Variant, layout: ActionLayout, seed: int, actions: np.ndarray, video: Path | None
) -> float:
    """Draw the episode into a video, or if that is None, in a window. Return its return."""
    if video:
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    rewards: list[float] = []
    built = build_env(variant, 0, seed)
    with blaming(0, "while being drawn"), closing(EnvSlot(0, seed, variant, built)) as slot:
        slot.switch(variant)
        frames = _frames(slot, seed, layout.decode(actions), rewards)
        if video:
            _write(video, frames, slot.env.metadata.get("render_fps") or 30)
        else:
            for _ in frames:
                pass
    return sum(rewards)


def _frames(
    slot: EnvSlot, seed: int, actions: Iterable[object], rewards: list[float]
) -> Iterator[Any]:
    env = slot.env
    draws_itself = env.render_mode == "human"  # in each step
    slot.reset(seed)
    yield None if draws_itself else env.render()
    for action in actions:
        _, reward, terminated, truncated, _ = env.step(action)
        rewards.append(float(np.asarray(reward).sum()))
        yield None if draws_itself else env.render()
        if terminated or truncated:
            return


def _write(video: Path, frames: Iterator[Any], rate: float) -> None:
    import imageio_ffmpeg  # an extra

    video.parent.mkdir(exist_ok=True)
    partial = video.with_name(f".{video.name}")
    with ExitStack() as stack:
        writer = None
        for frame in frames:
            if np.ndim(frame) != 3 or np.shape(frame)[2] != 3:
                raise UserError("its render() gives no RGB image with render_mode='rgb_array'.")
            frame = np.asarray(frame)[: len(frame) // 2 * 2, : len(frame[0]) // 2 * 2]  # for H.264
            if writer is None:
                size = frame.shape[1::-1]
                options = {"fps": rate, "macro_block_size": 2, "ffmpeg_log_level": "error"}
                writer = imageio_ffmpeg.write_frames(
                    partial, size, output_params=["-threads", "1"], **options
                )
                stack.enter_context(closing(writer)).send(None)
            writer.send(np.ascontiguousarray(frame, np.uint8))
    partial.replace(video)
