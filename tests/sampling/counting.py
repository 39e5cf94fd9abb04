"""A task whose steps have known costs. Workers import this module, so it imports little."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

COUNT, CHOICE = spaces.Box(0, 9, (1,)), spaces.Discrete(2)
AT_RESET = 99.0


def cost_from(count):
    """Return the cost of the step from this count. That from 1 gives none."""
    return (10.0 + count) * (count != 1)


class Counting(gym.Env):
    """It shows its count of steps, ends after 3 or 4, and has one info that it reuses."""

    observation_space, action_space = COUNT, CHOICE

    def __init__(self):
        self.info = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.length = 0, self.np_random.integers(3, 5)
        self.info["cost"] = AT_RESET
        return np.zeros(1, np.float32), self.info

    def step(self, action):
        self.info = {"cost": cost} if (cost := cost_from(self.count)) else {}
        self.count += 1
        is_over = bool(self.count == self.length)
        flags = is_over and self.length == 3, is_over and self.length == 4
        return np.full(1, self.count, np.float32), float(action), *map(bool, flags), self.info
