"""With `reward_weights`, a reward of several objectives becomes their weighted sum."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from briskrl.envs.adapters.old_gym import five_values
from briskrl.envs.wrapping import GymEnv
from briskrl.episodes import Info
from briskrl.errors import UserError
from briskrl.spaces.values import as_array, as_number

RewardWeights = Sequence[float] | Mapping[str, float]


def objective_names(weights: RewardWeights) -> list[str]:
    """Return the keys under which each step's info has them."""
    keys: Iterable[object] = weights if isinstance(weights, Mapping) else range(len(weights))
    return [f"reward_{key}" for key in keys]


class WeightedRewards(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: GymEnv, weights: RewardWeights) -> None:
        super().__init__(env)
        self._given, self._names = weights, objective_names(weights)
        self._weights = list(weights.values() if isinstance(weights, Mapping) else weights)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        observation, reward, terminated, truncated, info = five_values(self.env.step(action))
        parts, info = self._parts(reward), {} if info is None else dict(info)
        info.update(zip(self._names, parts, strict=True))
        if isinstance(record := info.get("episode"), Mapping) and "r" in record:  # a monitor's
            info["episode"] = {**record, "r": self._sum(self._parts(record["r"]))}
        return observation, self._sum(parts), terminated, truncated, info

    def _sum(self, parts: list[float]) -> float:
        return sum(weight * part for weight, part in zip(self._weights, parts, strict=True))

    def _parts(self, reward: Any) -> list[float]:
        given = self._given
        if isinstance(given, Mapping) != isinstance(reward, Mapping):
            wanted = "a mapping with its keys" if isinstance(reward, Mapping) else "a list"
            raise UserError(f"the reward is {reward!r}, so reward_weights must be {wanted}.")
        if isinstance(given, Mapping):
            named = {str(key): value for key, value in reward.items()}
            if named.keys() != set(map(str, given)):
                raise UserError(
                    f"the reward has the keys {', '.join(named)}, but reward_weights has"
                    f" {', '.join(map(str, given))}. Each step must give them all."
                )
            return [as_number(named[str(key)], f"reward[{key!r}]") for key in given]
        parts = as_array(reward)
        if parts.size != len(given) or parts.dtype.kind not in "biuf":
            raise UserError(f"the reward is {reward!r}, for {len(given)} reward_weights.")
        return list(parts.astype(np.float64).ravel().tolist())
