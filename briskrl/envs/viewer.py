"""Show an episode by playing its seed and actions again.

It runs as `python -m briskrl.envs.viewer`, with pickles on its standard input and output.
"""

import math
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from briskrl.envs.adapters.old_gym import five_values
from briskrl.envs.contract import EnvFailure, blaming
from briskrl.envs.games.env import GameAsEnv
from briskrl.envs.variants import EnvSlot, Variant, build_env
from briskrl.errors import UserError
from briskrl.spaces.actions import ActionLayout
from briskrl.spaces.values import as_array, as_flag, as_number

_LEAST_SIDE = 128  # pixels


def show(
    variant: Variant,
    layout: ActionLayout,
    seed: int,
    actions: np.ndarray,
    video: Path | None,
    agent: str | None = None,
) -> float:
    """Draw the episode into a video, or if that is None, in a window. Return its return.

    Args:
        agent: whose return, in a game.
    """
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
        if isinstance(slot.env, GameAsEnv) and agent is not None:
            return slot.env.returns[slot.env.game.agents.index(agent)]
        keeper = slot.scorekeeper
    return (keeper.pop() or keeper.so_far).return_ if keeper else sum(rewards)


def _frames(
    slot: EnvSlot, seed: int, actions: Iterable[object], rewards: list[float]
) -> Iterator[object]:
    env = slot.env
    draws_itself = env.render_mode == "human"  # in each step
    slot.reset(seed)
    yield None if draws_itself else env.render()
    for action in actions:
        _, reward, terminated, truncated, _ = five_values(env.step(action))
        rewards.append(as_number(reward, "the reward"))
        yield None if draws_itself else env.render()
        if not (as_flag(terminated, "terminated") or as_flag(truncated, "truncated")):
            continue
        if slot.scorekeeper is None or slot.scorekeeper.has_score or truncated:
            return
        slot.reset(None)  # a life is lost


def as_picture(frame: object) -> np.ndarray:
    """Return RGB bytes, large enough to be seen, with the even sides that H.264 needs."""
    image = as_array(frame)
    if image.ndim == 3 and image.shape[2] not in (1, 3, 4) and image.shape[0] in (1, 3, 4):
        image = np.moveaxis(image, 0, -1)
    image = image[..., None] if image.ndim == 2 else image
    if image.ndim != 3 or image.shape[2] not in (1, 3, 4) or image.dtype.kind not in "biuf":
        raise UserError("its render() gives no RGB image with render_mode='rgb_array'.")
    image = image[..., :3] if image.shape[2] > 1 else image.repeat(3, axis=2)
    if image.dtype != np.uint8 or image.max() == 1:
        image = np.nan_to_num(image.astype(float), posinf=0, neginf=0)
        low, high = float(image.min()), float(image.max())
        if -0.1 < low <= high < 2:  # [0, 1], perhaps with some overshoot
            image = 255 * image
        elif not 0 <= low <= high <= 255:
            image = 255 * (image - low) / (high - low or 1)
        image = np.rint(image).clip(0, 255).astype(np.uint8)
    zoom = max(1, math.ceil(_LEAST_SIDE / max(image.shape[:2])))
    image = image.repeat(zoom, axis=0).repeat(zoom, axis=1)
    return np.pad(image, [(0, len(image) % 2), (0, image.shape[1] % 2), (0, 0)], "edge")


def _write(video: Path, frames: Iterator[object], rate: float) -> None:
    import imageio_ffmpeg  # an extra

    video.parent.mkdir(exist_ok=True)
    partial = video.with_name(f".{video.name}")
    with ExitStack() as stack:
        writer = None
        for frame in map(as_picture, frames):
            if writer is None:
                size = frame.shape[1::-1]
                options = {"fps": rate, "macro_block_size": 2, "ffmpeg_log_level": "error"}
                writer = imageio_ffmpeg.write_frames(
                    partial, size, output_params=["-threads", "1"], **options
                )
                stack.enter_context(closing(writer)).send(None)
            if frame.shape[1::-1] != size:  # a video has one size
                columns, rows = (
                    np.arange(n) * old // n for n, old in zip(size, frame.shape[1::-1], strict=True)
                )
                frame = frame[np.ix_(rows, columns)]
            writer.send(np.ascontiguousarray(frame))
    partial.replace(video)


def _read_requests(requests: "queue.SimpleQueue[bytes]") -> None:
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)  # the parent has closed the pipe, or is gone


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent ends it
        signal.signal(number, lambda *_: None)
    if hasattr(os, "nice"):
        os.nice(19)
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever the environment prints
    requests = queue.SimpleQueue[bytes]()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    while True:
        request = requests.get()
        try:
            answer: float | str = show(*pickle.loads(request))
        except Exception as error:
            answer = EnvFailure.caused_by(error, [0], "while being drawn").cause
        pickle.dump(answer, answers)


if __name__ == "__main__":
    main()
