"""The score that is reported, where wrappers change the rewards or end episodes within a game."""

from itertools import takewhile
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from briskrl.envs.wrapping import GymEnv, kinds_of, layers
from briskrl.episodes import Info, Score
from briskrl.spaces.values import as_flag, as_number

# Wrappers beneath which the true score is: monitors, and those that alter rewards or episodes.
_ABOVE_THE_GAME = {"Monitor", "RecordEpisodeStatistics", "NormalizeReward"}
_ABOVE_THE_GAME |= {"ClipRewardEnv", "EpisodicLifeEnv", "AtariProtocol"}


class Scorekeeper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds up the rewards of a game, which lasts until it ends here or is reset here."""

    def __init__(self, env: GymEnv) -> None:
        super().__init__(env)
        self._total, self._steps = 0.0, 0
        self._finished: Score | None = None

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.env.spec

    def reset(self, **keywords: Any) -> tuple[Any, Info]:
        self.end_game()
        return self.env.reset(**keywords)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        result = self.env.step(action)
        reward, terminated, truncated = result[1:4]
        self._total += as_number(reward, "the reward")
        self._steps += 1
        if (terminated or truncated) and (
            as_flag(terminated, "terminated") or as_flag(truncated, "truncated")
        ):
            self.end_game()
        return result

    @property
    def has_score(self) -> bool:
        return self._finished is not None

    @property
    def so_far(self) -> Score:
        return Score(self._total, self._steps)

    def end_game(self) -> None:
        if self._steps and self._finished is None:
            self._finished = self.so_far
        self._total, self._steps = 0.0, 0

    def pop(self) -> Score | None:
        """Return the score of the game that has ended since the last call, if one has."""
        finished, self._finished = self._finished, None
        return finished


def keep_score(env: object) -> Scorekeeper | None:
    """Put a scorekeeper beneath the innermost wrapper of `_ABOVE_THE_GAME`, if there is one."""
    # Beneath these two a reward is not one number.
    above = takewhile(
        lambda x: not kinds_of(x) & {"WeightedRewards", "AgentsInSpaces"}, layers(env)
    )
    for layer in reversed(list(above)):
        if isinstance(layer, Scorekeeper):
            return layer
        if kinds_of(layer) & _ABOVE_THE_GAME and isinstance(layer, gymnasium.Wrapper):
            layer.env = keeper = Scorekeeper(layer.env)
            return keeper
    return None


def score_in(info: Info) -> Score | None:
    """Read `info["episode"]`, as monitors write it in the last step of a game."""
    record = info.get("episode")
    if not (isinstance(record, dict) and "r" in record and "l" in record):
        return None
    total, steps = (as_number(record[key], f'info["episode"]["{key}"]') for key in "rl")
    return Score(total, int(steps), is_rounded=True)
