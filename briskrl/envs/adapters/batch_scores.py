"""Find the true scores behind a vector environment. `envs/scores.py` is for single ones."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from briskrl.envs.contract import Ending
from briskrl.envs.identity import single_envs, vector_layers
from briskrl.envs.scores import keep_score, score_in
from briskrl.envs.wrapping import kinds_of
from briskrl.episodes import Score
from briskrl.errors import notify_once
from briskrl.spaces.values import as_array

_CHANGE_REWARDS = {"VecNormalize", "NormalizeReward"}


class RawRewards(gymnasium.vector.VectorWrapper):
    """Keeps the last step's rewards, beneath a wrapper that changes them."""

    rewards: np.ndarray

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.rewards = as_array(result[1]).copy()
        return result


class _ClippingALE:
    """Replaces ALE's native vector interface, and clips in Python so that raw rewards are seen."""

    rewards: np.ndarray

    def __init__(self, unclipped: Any) -> None:
        self.reset, self.send, self._receive = unclipped.reset, unclipped.send, unclipped.recv
        self.get_action_set = unclipped.get_action_set

    def recv(self) -> tuple[object, ...]:
        observations, self.rewards, *rest = self._receive()
        return observations, self.rewards.clip(-1, 1), *rest


def _unclip_ale(env: Any) -> _ClippingALE | None:
    if isinstance(env.ale, _ClippingALE):
        return env.ale
    if env.spec is None:
        notify_once(
            "AtariVectorEnv clips rewards unless reward_clipping=False, and its returns are then no"
            " game scores. From gymnasium.make_vec it reports the scores."
        )
        return None
    arguments = {k: v for k, v in env.spec.kwargs.items() if k != "vectorization_mode"}
    if not arguments.pop("reward_clipping", True):
        return None
    arguments |= {"num_envs": env.num_envs, "reward_clipping": False}
    env.ale = replacement = _ClippingALE(type(env)(**arguments).ale)
    return replacement


def _raw_reward_reader(env: object) -> Callable[[], np.ndarray] | None:
    """Return a function for the last step's rewards as they were before any wrapper."""
    for layer in reversed(vector_layers(env)):
        kinds = kinds_of(layer)
        if "AtariVectorEnv" in kinds and (ale := _unclip_ale(layer)):
            return lambda: ale.rewards
        if "VecNormalize" in kinds:
            return layer.get_original_reward
        if kinds & _CHANGE_REWARDS:
            if not isinstance(layer.env, RawRewards):
                layer.env = RawRewards(layer.env)
            return lambda inner=layer.env: inner.rewards  # type: ignore[misc]
    return None


class BatchScores:
    """Completes each ending with its game's score, from the most direct source that there is.

    Args:
        monitors_game: tells whether an environment has a monitor whose game is in progress.
    """

    def __init__(self, env: Any, monitors_game: Callable[[int], bool]) -> None:
        self._keepers = [keep_score(single) for single in single_envs(env)]
        self._read_rewards, self._monitors_game = _raw_reward_reader(env), monitors_game
        # A monitor outside a wrapper that changes the rewards sees them changed.
        kinds = [kinds_of(layer) for layer in vector_layers(env)]
        self._is_monitor_outside = any(
            outer & {"VecMonitor", "RecordEpisodeStatistics"} and inner & _CHANGE_REWARDS
            for position, outer in enumerate(kinds)
            for inner in kinds[position + 1 :]
        )
        self._totals, self._steps = np.zeros(env.num_envs), np.zeros(env.num_envs, np.int64)
        self._is_counting = False

    @property
    def reads_only_infos(self) -> bool:
        return not self._keepers and self._read_rewards is None

    def restart(self) -> None:
        self._totals[:] = self._steps[:] = 0
        for keeper in self._keepers:
            if keeper:
                keeper.pop()

    def add_step(self, real: np.ndarray | bool = True, rewards: np.ndarray | None = None) -> None:
        """Count a step of the `real` rows, with their unchanged rewards if the info has them."""
        if rewards is None and self._read_rewards is not None:
            rewards = self._read_rewards()
        if rewards is not None:
            self._is_counting = True
            self._totals += np.reshape(rewards, -1) * real
            self._steps += real

    def so_far(self, index: int) -> Score | None:
        if self._keepers and (keeper := self._keepers[index]):
            return keeper.so_far
        return (
            Score(self._totals.item(index), self._steps.item(index)) if self._is_counting else None
        )

    def complete(self, ending: Ending) -> Ending:
        """Call it once the environment has been reset, if it can be."""
        index, info = ending.env, ending.info
        if ending.void or ending.game_goes_on:
            return ending
        if self._keepers and (keeper := self._keepers[index]):
            score = keeper.pop()
            return ending._replace(score=score, game_goes_on=score is None)
        score = None if self._is_monitor_outside else score_in(info)
        if score is None and ending.terminated and self._monitors_game(index):
            return ending._replace(game_goes_on=True)
        score = score or self.so_far(index)
        self._totals[index] = self._steps[index] = 0
        return ending._replace(score=score)
