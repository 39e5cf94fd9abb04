"""Fill a replay buffer with a million Atari-sized frames, save it, and continue from it.

`python -m benchmarks.replay_size FOLDER` needs 8 GB of memory and of disk. Nothing is learnt.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

_FRAMES = 1_100_000  # so that the ring wraps


class Screen(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._picture, self._steps = self.np_random.integers(256, size=(84, 84), dtype=np.uint8), 0
        return self._picture, {}

    def step(self, action: np.int64) -> tuple:
        self._steps += 1
        return self._picture + np.uint8(self._steps % 256), 0.0, False, self._steps == 1000, {}


def run(folder: str, frames: str) -> None:
    from briskrl import train

    summary = train(
        algorithm="dqn",
        env="benchmarks.replay_size:Screen",
        frame_stack=4,
        encoder="benchmarks.replay_size:corner",
        num_envs=16,
        num_workers=0,
        replay_buffer={"size": 10**6, "start": 10**7},
        num_frames=int(frames),
        log_interval=10**7,
        eval_interval=None,
        use_wandb=False,
        html_report=False,
        log_dir=folder,
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    disk = sum(each.stat().st_size for each in Path(folder).rglob("*.npz"))
    print(f"peak memory {peak / 1e9:.2f} GB, disk {disk / 1e9:.2f} GB,", end=" ")
    print(f"saving so far {summary['time/save']:.1f} s")


def corner() -> object:
    """An encoder that costs nothing."""
    from torch import nn

    return nn.Sequential(nn.MaxPool2d(1, stride=42), nn.Flatten())


if __name__ == "__main__":
    if len(sys.argv) > 2:
        run(*sys.argv[1:])
    else:
        for budget in (_FRAMES, _FRAMES + 1000):
            started = time.perf_counter()
            command = [sys.executable, "-m", "benchmarks.replay_size", sys.argv[1], str(budget)]
            subprocess.run(command, check=True)
            print(f"the process took {time.perf_counter() - started:.0f} s")
