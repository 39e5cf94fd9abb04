"""Simulators that fail or wait. Workers import this module, so it needs no torch."""

import os
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv


def arm(folder, fault, call="step", at=40, evaluating=False, seconds=0.0):
    """Let environment 1 fail once, at that call. For `seconds`, it then refuses every call."""
    Path(folder, "armed").write_text(f"{fault} {call} {at} {evaluating} {seconds}")


class Flaky(gym.Wrapper):
    """CartPole. With `repeats=False` it ignores its seed, and lists the actions that it is sent."""

    def __init__(self, rank, evaluating, folder, repeats=True):
        self._who, self._folder, self._calls = (rank, str(evaluating)), Path(folder), {}
        self._repeats = repeats
        self._call("build")
        super().__init__(gym.wrappers.TimeLimit(CartPoleEnv(), 30))

    def _call(self, name):
        rank, evaluating = self._who
        armed, down = self._folder / "armed", self._folder / "down"
        self._calls[name] = self._calls.get(name, 0) + 1
        if rank != 1:
            return
        if down.exists() and time.time() < float(down.read_text()):
            raise ConnectionRefusedError("it is down")
        if not armed.exists():
            return
        fault, *when, seconds = armed.read_text().split()
        if when != [name, str(self._calls[name]), evaluating]:
            return
        armed.unlink()
        down.write_text(str(time.time() + float(seconds)))
        if fault == "crash":
            os.kill(os.getpid(), 9)
        if fault == "hang":
            time.sleep(1e6)
        raise RuntimeError("it has a bad day")

    def reset(self, *, seed=None, options=None):
        self._call("reset")
        return self.env.reset(seed=seed if self._repeats else None)

    def step(self, action):
        self._call("step")
        if not self._repeats and self._who[1] == "False":
            with (self._folder / f"steps{self._who[0]}").open("a") as file:
                file.write(".")
        return self.env.step(action)


class Buggy(CartPoleEnv):
    """Environment 1 fails at the fifth step of every episode."""

    def __init__(self, rank, fault):
        super().__init__()
        self._fault = fault if rank == 1 else None

    def reset(self, **arguments):
        self._steps = 0
        return super().reset(**arguments)

    def step(self, action):
        self._steps += 1
        if self._steps == 5 and self._fault:
            os._exit(3) if self._fault == "crash" else [][0]
        return super().step(action)


class Waiting(CartPoleEnv):
    def __init__(self, seconds=0.002):
        super().__init__()
        self._seconds, self.threads = seconds, set()

    def step(self, action):
        self.threads.add(threading.get_ident())
        time.sleep(self._seconds)
        return super().step(action)

    def whereabouts(self):
        return os.getppid(), "torch" in sys.modules


class Wide(gym.Env):
    """Its observations are larger than a socket's buffer, and show its last action."""

    observation_space = gym.spaces.Box(0, 255, (1, 96, 96), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._left = int(self.np_random.integers(2, 6))
        return np.zeros((1, 96, 96), np.uint8), {"action_mask": np.array([1, 1, 0])}

    def step(self, action):
        self._left -= 1
        info = {"action_mask": np.array([1, self._left % 2, 1]), "cost": float(action)}
        frame = np.full((1, 96, 96), 50 * action + self._left, np.uint8)
        return frame, float(action), False, self._left == 0, info
