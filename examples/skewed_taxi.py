"""Taxi with a few common start states and many rare ones, on which the failure buffer is measured.

python trainer.py env=examples.skewed_taxi:SkewedTaxi eval_env_kwargs.skew=0 failure_buffer.size=200
"""

import gymnasium as gym
import numpy as np


class SkewedTaxi(gym.Wrapper):
    """Its 300 start states, in a fixed random order, are drawn in proportion to rank ^ -skew."""

    def __init__(self, skew: float = 1.5) -> None:
        super().__init__(gym.make("Taxi-v4", max_episode_steps=40))
        chances = self.unwrapped.initial_state_distrib
        starts = np.random.default_rng(0).permutation(np.flatnonzero(chances))
        chances[starts] = np.arange(1.0, len(starts) + 1) ** -skew
        chances /= chances.sum()

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info | {"success": terminated}
