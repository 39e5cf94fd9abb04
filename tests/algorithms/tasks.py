"""Tiny environments with known values. Workers import this, so it must not import torch."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.tasks import Task, vector


class Endless(Task):
    """Pays 1 for ever, and is cut after 3 steps: every value is 1 / (1 - gamma)."""

    def __init__(self, continuous=False, terminates=False):
        self.length, self.terminates = 3, terminates
        if continuous:
            self.action_space = spaces.Box(-1, 1, (1,))

    def observe(self):
        return vector(self.steps if self.terminates else 0)


class Target(Task):
    """One step, which pays for hitting 300 or 700 between the bounds 100 and 900."""

    action_space = spaces.Box(100, 900, (1,))
    terminates = True

    def begin(self):
        self.length, self.side = 1, int(self.np_random.integers(2))

    def observe(self):
        return vector(self.side)

    def pay(self, action):
        assert self.action_space.contains(action)
        return -abs(float(action[0]) - 300 - 400 * self.side) / 100


class Locked(Task):
    """From the first state, action 0 leads to the second, where only it is legal, and time is up.

    Action 1 pays 5 in the first state and terminates. What the network believes of action 1 in the
    second state is never corrected, so a target must not read it.
    """

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.is_locked = bool(self.np_random.integers(2))
        return self.observe(), self.info()

    def step(self, action):
        assert not (self.is_locked and action), "an illegal action"
        if self.is_locked or action:
            return self.observe(), 5.0 * action, True, False, self.info()
        self.is_locked = True
        return self.observe(), 0.0, False, True, self.info()

    def observe(self):
        return vector(self.is_locked / 10)

    def info(self):
        return {"action_mask": np.array([1, not self.is_locked], np.int8)}


class Flash(Task):
    """A picture is bright or dark at the first step only. The second step pays for naming which."""

    observation_space = spaces.Box(0, 255, (4, 4, 1), np.uint8)
    terminates = True

    def begin(self):
        self.length, self.answer = 2, int(self.np_random.integers(2))

    def observe(self):
        return np.full((4, 4, 1), 0 if self.steps else 200 * self.answer, np.uint8)

    def pay(self, action):
        return float(self.steps == 1 and action == self.answer)
