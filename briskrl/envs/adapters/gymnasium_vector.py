"""Adapt Gymnasium's vector environments, and those that follow their interface."""

import sys
from typing import Any

import gymnasium
import numpy as np

from briskrl.envs.adapters.batched import EVERY_ROW, BatchedEnvs, map_nested
from briskrl.envs.adapters.old_gym import convert_space
from briskrl.envs.contract import Ending, Indices, plain_info
from briskrl.episodes import Info
from briskrl.errors import UserError, notify
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.tree import Space


class VectorEnvs(BatchedEnvs):
    """Gymnasium's vector interface, in any autoreset mode, with arrays or with torch tensors."""

    def _probe(self, seed: int) -> bool:
        env = self.env
        self._is_envpool = hasattr(env, "all_env_ids")  # seeded when made, and only then
        observations, info = env.reset() if self._is_envpool else env.reset(seed=seed)
        devices: list[Any] = []
        map_nested(
            observations, lambda array: devices.append(array.device) if _is_tensor(array) else None
        )
        self._device = devices[0] if devices else None
        # ALE's instances share one `metadata`, so an attribute of the instance comes first.
        mode = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
        mode = mode or getattr(env, "metadata", {}).get("autoreset_mode")
        self._mode = str(getattr(mode, "value", mode)).replace("_", "").lower()
        self._warned = False
        self._mask_method = getattr(env, "action_masks", None)
        inner = getattr(env, "unwrapped", env)
        if hasattr(inner, "call") and all(inner.call("has_wrapper_attr", "action_masks")):
            self._mask_method = lambda: inner.call("action_masks")
        return MASK_KEY in info or self._mask_method is not None

    def _spaces(self) -> tuple[Space, Space]:
        prefix = "single_" if hasattr(self.env, "single_action_space") else ""
        return (
            convert_space(getattr(self.env, f"{prefix}observation_space")),
            convert_space(getattr(self.env, f"{prefix}action_space")),
        )

    def _reset(self, seed: int | None) -> None:
        result = self.env.reset() if self._is_envpool else self.env.reset(seed=seed)
        self._infos = _LastValues(self.num_envs)
        self._filling = np.zeros(self.num_envs, bool)
        observations, info = _to_host(result)
        self._observe(observations, info, np.ones(self.num_envs, bool))

    def _step(self, actions: Any) -> list[Ending]:
        if self._device is not None:
            torch = sys.modules["torch"]
            actions = map_nested(actions, lambda array: torch.as_tensor(array, device=self._device))
        observations, rewards, terminated, truncated, info = _to_host(self.env.step(actions))
        self.buffers.rewards[:] = np.reshape(rewards, self.num_envs)
        terminated = np.reshape(terminated, self.num_envs).astype(bool)
        filled = self._filling
        ended = (terminated | np.reshape(truncated, self.num_envs).astype(bool)) & ~filled
        self._filling = np.zeros(self.num_envs, bool)
        has_final_info = isinstance(info.get("final_info"), dict)
        self._infos.update(info, ~filled & ~(ended & has_final_info))
        if has_final_info:
            self._infos.update(info["final_info"], ended)

        final = info.get("final_obs", info.get("final_observation"))
        if not ended.any() or self._has_reset(final):
            self._keep_final(final, ended, terminated)
            self._observe(observations, info, np.ones(self.num_envs, bool))
        else:
            self._observe(observations, info, ~ended)
            for index in np.flatnonzero(ended).tolist():
                self.buffers.keep_as_final(index)
            self._reset_some(ended)
        return [
            Ending(index, True, {}, void=True)
            if filled[index]
            else Ending(index, bool(terminated[index]), self._infos.pop(index))
            for index in np.flatnonzero(ended | filled).tolist()
        ]

    def _has_reset(self, final: Any) -> bool:
        """Whether the environments that have just ended show their next episode already."""
        if self._mode in ("samestep", "nextstep", "disabled"):
            return self._mode == "samestep"
        is_gymnasium = isinstance(self.env, gymnasium.vector.VectorEnv)  # its default is next-step
        return final is not None or not is_gymnasium

    def _keep_final(self, final: Any, rows: np.ndarray, terminated: np.ndarray) -> None:
        """Fill `buffers.final`, from `final` or else from the observations now in the buffers."""
        if final is None and (rows & ~terminated).any() and not self._warned:
            self._warned = True
            notify('the environment gives no info["final_obs"]: using the observation before it.')
        for index in np.flatnonzero(rows).tolist():
            if final is not None:
                observation = map_nested(final, lambda array, i=index: array[i])
                self._write_final(index, observation, terminated[index])
            else:
                self.buffers.keep_as_final(index)

    def _reset_some(self, ended: np.ndarray) -> None:
        """Reset now where the source can. Elsewhere its next step is a filler, and will be void."""
        vector = gymnasium.vector
        if self._is_envpool:
            observations, _ = self.env.reset(np.flatnonzero(ended).astype(np.int32))
            for row, index in enumerate(np.flatnonzero(ended).tolist()):
                observation = map_nested(observations, lambda array, row=row: array[row])
                self.layout.observations.write(self.buffers.observations, index, observation)
        elif (
            self._mode == "disabled"
            or isinstance(self.env, vector.SyncVectorEnv | vector.AsyncVectorEnv)
            or type(self.env).__module__.startswith("ale_py")
        ):
            observations, info = _to_host(self.env.reset(options={"reset_mask": ended.copy()}))
            self._observe(observations, info, ended)
        else:
            self._filling = ended
            if self.layout.masked:
                self.buffers.observations["mask"][ended] = True

    def _observe(self, observations: Any, info: Info, acting: np.ndarray) -> None:
        """Write every row's observation, and the masks of the rows that will act on it."""
        self.layout.observations.write(self.buffers.observations, EVERY_ROW, observations)
        if not self.layout.masked:
            return
        if self.layout.mask_in_observation:
            masks = observations[MASK_KEY]
        else:
            masks = _to_host(self._mask_method()) if self._mask_method else info[MASK_KEY]
        for index in np.flatnonzero(acting):
            self.buffers.observations["mask"][index] = self.layout.read_mask(masks[index])

    def get_attr(self, name: str, indices: Indices = None) -> list[Any]:
        inner = getattr(self.env, "unwrapped", self.env)
        if hasattr(inner, "call"):
            values = inner.call("get_wrapper_attr", name)
            return [values[index] for index in self.selected(indices)]
        return [getattr(inner, name) for _ in self.selected(indices)]

    def set_attr(self, name: str, value: object, indices: Indices = None) -> None:
        self._refuse_indices(indices)
        inner = getattr(self.env, "unwrapped", self.env)
        if hasattr(inner, "set_attr"):
            inner.set_attr(name, [value] * self.num_envs)
        else:
            setattr(inner, name, value)

    def env_method(
        self, name: str, *args: Any, indices: Indices = None, **kwargs: Any
    ) -> list[Any]:
        self._refuse_indices(indices)
        inner = getattr(self.env, "unwrapped", self.env)
        if hasattr(inner, "call"):
            return list(inner.call(name, *args, **kwargs))
        return [getattr(inner, name)(*args, **kwargs)] * self.num_envs

    def _refuse_indices(self, indices: Indices) -> None:
        if len(self.selected(indices)) != self.num_envs:
            raise UserError(f"{self.description} can address only all of its environments at once.")


class _LastValues:
    """Each environment's last value of each key, from Gymnasium's batched infos."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._values: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def update(self, info: Info, rows: np.ndarray) -> None:
        for key, values in info.items():
            is_batch = isinstance(values, np.ndarray) and values.shape == (self._count,)
            if is_batch and not key.startswith(("_", "final_")):
                if key not in self._values:
                    self._values[key] = np.empty(self._count, object), np.zeros(self._count, bool)
                last, present = self._values[key]
                fresh = rows & info.get(f"_{key}", True)
                last[fresh], present[fresh] = values[fresh], True

    def pop(self, index: int) -> Info:
        found = {}
        for key, (last, present) in self._values.items():
            if present[index]:
                found[key], present[index] = plain_info(last[index]), False
        return found


def _is_tensor(value: object) -> bool:
    return hasattr(value, "detach") and hasattr(value, "cpu")


def _to_host(value: object) -> Any:
    return map_nested(value, lambda item: item.detach().cpu().numpy() if _is_tensor(item) else item)
