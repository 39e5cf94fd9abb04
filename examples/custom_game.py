"""A game of your own: a PettingZoo environment, here with the turn-based interface.

python trainer.py env=examples.custom_game:Nim self_play.opponent=examples.custom_game:perfect
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

MOST = 20


class Nim(AECEnv):
    """The players take one, two or three stones in turn. Whoever takes the last wins."""

    def __init__(self):
        self.possible_agents = ["first", "second"]

    def observation_space(self, agent):
        return spaces.Dict(stones=spaces.Discrete(MOST + 1), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.stones = int(np.random.default_rng(seed).integers(5, MOST + 1))
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return {"stones": self.stones, "action_mask": np.int8(np.arange(3) < self.stones)}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        self.stones -= int(action) + 1
        self.agent_selection = other = "second" if agent == "first" else "first"
        if self.stones == 0:
            self.rewards = {agent: 1, other: -1}
            self.terminations = dict.fromkeys(self.agents, True)
        self._cumulative_rewards[agent] = 0
        self._accumulate_rewards()


def perfect(observation):
    """An opponent: leave a multiple of four, if that is possible."""
    return max(0, observation["stones"] % 4 - 1)
