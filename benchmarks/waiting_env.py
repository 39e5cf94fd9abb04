"""A simulator that answers after a while. Workers import this module, so it needs no torch."""

import time

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

SECONDS = 0.005


class WaitingCartPole(gymnasium.Wrapper):
    def __init__(self, seconds: float = SECONDS) -> None:
        super().__init__(gymnasium.wrappers.TimeLimit(CartPoleEnv(), 500))
        self._seconds = seconds

    def step(self, action):
        time.sleep(self._seconds)
        return self.env.step(action)
