"""The travelling salesman: an observation that is a set, and an action that picks from it.

python trainer.py experiment=salesman
"""

import gymnasium
import numpy as np
from gymnasium import spaces


class Salesman(gymnasium.Env):
    """Visit some random cities in the unit square, and return. Each step costs its distance.

    All is seen from the present city: the way home, and the way to each city that is left.
    """

    def __init__(self, fewest=5, most=20):
        self.fewest, self.most = fewest, most
        way = spaces.Box(-2, 2, (3,))  # east, north, and the distance
        self.observation_space = spaces.Dict(cities=spaces.Sequence(way, stack=True), home=way)
        self.action_space = spaces.Discrete(most - 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(self.fewest, self.most + 1)
        self.cities = self.np_random.random((count, 2), np.float32)  # the first is home
        self.here = self.cities[0]
        return self.observe(), {}

    def step(self, action):
        reward = -self.ways[1 + action, 2]
        self.here = self.cities[1 + action]
        self.cities = np.concatenate([self.cities[: 1 + action], self.cities[2 + action :]])
        observation, is_over = self.observe(), len(self.cities) == 1
        if is_over:
            reward -= self.ways[0, 2]
        return observation, float(reward), is_over, False, {}

    def observe(self):
        self.ways = np.empty((len(self.cities), 3), np.float32)
        self.ways[:, :2] = self.cities - self.here
        self.ways[:, 2] = np.hypot(self.ways[:, 0], self.ways[:, 1])
        return {"cities": self.ways[1:], "home": self.ways[0]}


def nearest_neighbour(observation):
    """The usual baseline: always go to the nearest city that is left."""
    return int(observation["cities"][:, 2].argmin())
