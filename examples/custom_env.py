"""An environment of your own needs no wrapper and no registration.

python trainer.py env=examples.custom_env:Maze env_kwargs.size=7
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])


class Maze(gym.Env):
    """Walk to the goal. Moves off the board are masked. A curriculum can bring the goal near."""

    def __init__(self, size: int = 5) -> None:
        self.size, self.reach = size, size
        place = spaces.MultiDiscrete([size, size])
        self.observation_space = spaces.Dict(position=place, way=spaces.Box(-size, size, (2,)))
        self.action_space = spaces.Discrete(len(MOVES))

    def set_curriculum(self, reach: int) -> None:
        self.reach = reach

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)  # draw only from self.np_random, and a run resumes exactly
        self.position = self.goal = self.np_random.integers(self.size, size=2)
        while (self.goal == self.position).all():
            offset = self.np_random.integers(-self.reach, self.reach + 1, size=2)
            self.goal = (self.position + offset).clip(0, self.size - 1)
        self.steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self.position = self.position + MOVES[action]
        self.steps += 1
        arrived = bool((self.position == self.goal).all())
        return (
            self._observe(),
            float(arrived),
            arrived,
            self.steps >= 2 * self.size,
            {"success": arrived},
        )

    def action_masks(self) -> np.ndarray:
        following = self.position + MOVES
        return ((following >= 0) & (following < self.size)).all(axis=1)

    def _observe(self) -> dict:
        return {"position": self.position, "way": (self.goal - self.position).astype(np.float32)}
