"""CartPole with rare hard cases, on which the failure buffer is measured.

python trainer.py env=examples.rare_cases:make failure_buffer.size=200 success_return=200
"""

import gymnasium as gym
import numpy as np


class SometimesReversed(gym.Wrapper):
    """In a `share` of episodes the controls are swapped. A fifth observation says so."""

    def __init__(self, env: gym.Env, share: float) -> None:
        super().__init__(env)
        self.share = share
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (5,), np.float64)

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        self.is_reversed = self.np_random.random() < self.share
        return np.append(observation, float(self.is_reversed)), info

    def step(self, action):
        observation, *rest = self.env.step(1 - action if self.is_reversed else action)
        return np.append(observation, float(self.is_reversed)), *rest


def make(share: float = 0.03) -> gym.Env:
    return SometimesReversed(gym.make("CartPole-v1", max_episode_steps=200), share)
