"""The Atari protocol of Mnih et al. (2015), as SB3 and CleanRL follow it."""

from typing import Any

import gymnasium
import numpy as np

from briskrl.envs.wrapping import GymEnv
from briskrl.episodes import Info
from briskrl.errors import UserError


class AtariProtocol(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives the sign of each reward, ends an episode at each lost life, and starts it with FIRE.

    Attributes:
        was_real_done: whether the next reset starts a new game. SB3's wrapper has the same.
    """

    def __init__(self, env: GymEnv) -> None:
        super().__init__(env)
        game: Any = env.unwrapped
        if not hasattr(game, "ale"):
            raise UserError(f"atari_protocol is for ALE's games, and not for {game}.")
        meanings = game.get_action_meanings()
        # FIRE, and then the action after it, which some games need in order to start.
        has_fire = isinstance(env.action_space, gymnasium.spaces.Discrete) and "FIRE" in meanings
        self._opening: tuple[int, ...] = (1, 2) if has_fire else ()
        self._ale, self._lives, self.was_real_done = game.ale, 0, True

    def reset(self, **keywords: Any) -> tuple[Any, Info]:
        if self.was_real_done:
            observation, info = self.env.reset(**keywords)
            actions = self._opening
        else:  # only a life was lost, so a no-op takes the place of the reset
            actions = (0, *self._opening)
        for action in actions:
            observation, _, terminated, truncated, info = self.env.step(action)
            if terminated or truncated:
                observation, info = self.env.reset(**keywords)
        self._lives, self.was_real_done = self._ale.lives(), True
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        lives, before = self._ale.lives(), self._lives
        # Some games run on for a few frames with no life left, and then end by themselves.
        has_lost_life = 0 < lives < before and not (terminated or truncated)
        self._lives, self.was_real_done = lives, not has_lost_life
        return (
            observation,
            float(np.sign(float(reward))),
            terminated or has_lost_life,
            truncated,
            info,
        )
