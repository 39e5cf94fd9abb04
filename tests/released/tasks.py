"""The environment of the saved runs and of the known values. What it does must never change."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cues(gym.Env):
    """Shows a cue at each step, and pays for repeating it.

    The seed and the level fix an episode's length and success, so rounding cannot change those.
    The observation counts the hits, so an episode comes back only if its actions do.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self, level=1, shortest=3):
        self.level, self.shortest = level, shortest

    def set_curriculum(self, level):
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = self.shortest + self.level + int(self.np_random.integers(4))
        self.succeeds, self.hits = bool(self.np_random.random() < 0.7), ""
        return self.observe(), {}

    def step(self, action):
        is_hit = int(action) == self.cue
        self.hits += str(int(is_hit))
        over = len(self.hits) == self.length
        info = {"success": self.succeeds, "hits": self.hits, "misses": self.hits.count("0")}
        ends = over and self.succeeds, over and not self.succeeds
        return self.observe(), float(is_hit), *ends, info if over else {}

    def observe(self):
        self.cue = int(self.np_random.integers(2))
        return np.array([self.cue, self.hits.count("1"), len(self.hits)], np.float32)
