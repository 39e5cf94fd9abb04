"""A cost for running too fast, which `constraints` keeps under a limit.

python trainer.py experiment=speed_limit
"""

import gymnasium


class SpeedLimit(gymnasium.Wrapper):
    """Each step of a MuJoCo body above this speed costs 1. The default is Safety-Gymnasium's."""

    def __init__(self, env, speed=3.2096):
        super().__init__(env)
        self.speed = speed

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(info["x_velocity"] > self.speed)}
