"""Tasks with costs, whose best return under a limit is known."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Offers(gymnasium.Env):
    """Twenty offers, each worth from 0 to 1. Taking one costs 1, in these units.

    With a limit of n, it is best to take those above 1 - n / 20, for a return of n - n * n / 40.
    """

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, cost_unit=1.0, reward_unit=1.0, base_cost=0.0, ending="terminated"):
        self.units, self.base_cost, self.ending = (reward_unit, cost_unit), base_cost, ending

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.offer(), {}

    def offer(self):
        self.worth = self.np_random.random()
        return np.array([self.worth], np.float32)

    def step(self, action):
        self.steps += 1
        reward, cost = (
            action * self.worth * self.units[0],
            (self.base_cost + action) * self.units[1],
        )
        flags = (self.steps == 20 and self.ending == each for each in ("terminated", "truncated"))
        return self.offer(), float(reward), *flags, {"cost": float(cost)}


class Throttles(gymnasium.Env):
    """Ten steps, each of which earns the sum of two actions, and costs the square of each.

    With limits of a and b, the best return is 10 * (sqrt(a / 10) + sqrt(b / 10)).
    """

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        costs = {"heat": float(action[0] ** 2), "wear": float(action[1] ** 2)}
        observation = np.array([self.steps / 10], np.float32)
        return observation, float(action.sum()), self.steps == 10, False, costs
