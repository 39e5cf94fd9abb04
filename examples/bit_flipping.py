"""A goal environment (Andrychowicz et al. 2017): flip one bit at a time, until they match a goal.

python trainer.py experiment=dqn_bit_flipping
"""

import gymnasium as gym
import numpy as np


class BitFlipping(gym.Env):
    def __init__(self, bits: int = 15) -> None:
        self.bits = bits
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = gym.spaces.Dict({k: gym.spaces.MultiBinary(bits) for k in keys})
        self.action_space = gym.spaces.Discrete(bits)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        if (self.state == self.goal).all():
            self.state[0] ^= 1
        self.steps = 0
        return self.observe(), {}

    def observe(self) -> dict[str, np.ndarray]:
        state = self.state.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": self.goal}

    def step(self, action: int) -> tuple:
        self.state[action] ^= 1
        self.steps += 1
        success = bool(self.compute_terminated(self.state, self.goal, {}))
        return self.observe(), success - 1.0, success, self.steps == self.bits, {"success": success}

    # Hindsight calls these two with batches of goals.

    def compute_terminated(self, achieved: np.ndarray, desired: np.ndarray, info: object):
        return (achieved == desired).all(axis=-1)

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: object):
        return self.compute_terminated(achieved, desired, info) - 1.0
