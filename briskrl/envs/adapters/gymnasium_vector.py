"""Adapt Gymnasium's vector environments, and those that follow their interface."""

import copy
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import gymnasium
import numpy as np

from briskrl.envs.adapters.batch_infos import LastValues
from briskrl.envs.adapters.batched import BatchedEnvs, map_nested
from briskrl.envs.adapters.old_gym import convert_space
from briskrl.envs.adapters.reset_watch import ResetWatch
from briskrl.envs.contract import Ending, Indices
from briskrl.envs.identity import counts_steps, vector_layers
from briskrl.envs.infos import warn_of_late_mask
from briskrl.episodes import Info
from briskrl.errors import UserError, notify_once
from briskrl.spaces.layout import Encoding, Layout
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.tree import Space
from briskrl.spaces.values import ONE_REWARD_EACH, as_array, is_tensor

if TYPE_CHECKING:
    from torch import Tensor

NO_FINAL = 'the environment gives no info["final_obs"]: using the observation before it.'
_MONITOR_KEYS = {"episode", "_episode"}  # a vector wrapper adds them beside `final_info`


class VectorEnvs(BatchedEnvs):
    """Gymnasium's vector interface, in any autoreset mode, with arrays or with torch tensors."""

    @property
    def _unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def _probe(self, seed: int) -> bool:
        env = self.env
        observations, info = self.reset_source(seed)
        devices: list[Any] = []
        map_nested(
            observations, lambda array: devices.append(array.device) if is_tensor(array) else None
        )
        self._device = devices[0] if devices else None
        # ALE's instances share one `metadata`, so an attribute of the instance comes first.
        mode = getattr(self._unwrapped, "autoreset_mode", None)
        mode = mode or getattr(env, "metadata", {}).get("autoreset_mode")
        self._mode = str(getattr(mode, "value", mode)).replace("_", "").lower()
        self.reset_watch = ResetWatch(self.num_envs)
        self.reset_watch.is_satisfied = self._mode != "none" or not self.has_reset(None)
        self.is_alone = getattr(env, "is_alone", False)
        self._resets_by_index = counts_steps(env)
        self._mask_method = getattr(env, "action_masks", None)
        inner = self._unwrapped
        if hasattr(inner, "call") and all(inner.call("has_wrapper_attr", "action_masks")):
            self._mask_method = lambda: inner.call("action_masks")
        is_elsewhere = isinstance(inner, gymnasium.vector.AsyncVectorEnv)
        self._is_monitored = is_elsewhere and all(inner.call("has_wrapper_attr", "episode_lengths"))
        if is_elsewhere:
            self._look_inside(lambda x: any(inner.call("has_wrapper_attr", x)), self._is_monitored)
        if not is_elsewhere and self._scores.reads_only_infos and self._mode != "disabled":
            self.device = self._device
        return MASK_KEY in info or self._mask_method is not None

    def _lay_out(self, encoding: Encoding, offers_masks: bool) -> Layout:
        space, _ = self._spaces()
        is_grouped = self._device is not None and isinstance(space, gymnasium.spaces.Dict)
        groups = list(getattr(space, "spaces", ())) if is_grouped else []
        hidden = [name for name in encoding.critic_groups if name in groups]
        if encoding.critic_only_keys or len(hidden) == len(groups):
            hidden = []
        keys = encoding.critic_only_keys or hidden
        layout = super()._lay_out(replace(encoding, critic_only_keys=keys), offers_masks)
        self.hides_groups = bool(hidden)
        if layout.observations.texts:
            self.device = None
        return layout

    @property
    def step_counters(self) -> "Tensor | None":
        counters = getattr(self._unwrapped, "episode_length_buf", None)
        return counters if self.device else None

    def around(self, env: Any) -> Self:
        """Return an adapter like this one, for a copy of its source."""
        twin = copy.copy(self)
        twin.env = env
        twin._mask_method = getattr(env, "action_masks", self._mask_method)
        return twin

    def _monitors_game(self, index: int) -> bool:
        return self._is_monitored and bool(np.any(self.get_attr("episode_lengths", index)))

    # A subclass may override these.

    def reset_source(self, seed: int | None) -> Any:
        with _without_gradients():
            return self.env.reset(seed=seed)

    def step_source(self, actions: object) -> Any:
        if self._device is None:
            return self.env.step(actions)
        with _without_gradients():
            return self.env.step(actions)

    def _raw_rewards(self, info: Info) -> np.ndarray | None:
        return None

    def _games_going_on(self, info: Info, truncated: np.ndarray) -> np.ndarray:
        return np.zeros(self.num_envs, bool)

    def _spaces(self) -> tuple[Space, Space]:
        prefix = "single_" if hasattr(self.env, "single_action_space") else ""
        return (
            convert_space(getattr(self.env, f"{prefix}observation_space")),
            convert_space(getattr(self.env, f"{prefix}action_space")),
        )

    def _reset(self, seed: int | None) -> None:
        result = self.reset_source(seed)
        keeps_success = self.layout.encoding.success_rule == "any"
        self._infos = LastValues(self.num_envs, keeps_success, bool(self.device))
        self._filling = np.zeros(self.num_envs, bool)
        self.reset_watch.restart()
        observations, info = _to_host(result)
        self._observe(observations, info, np.ones(self.num_envs, bool))

    def _step(self, actions: Any) -> list[Ending]:
        if self._device is not None:
            torch = sys.modules["torch"]
            actions = map_nested(actions, lambda array: torch.as_tensor(array, device=self._device))
        observations, *outcome, info = _to_host(self.step_source(actions))
        self.buffers.rewards[:], terminated, truncated = map(self._one_each, outcome)
        terminated, truncated = terminated.astype(bool), truncated.astype(bool)
        filled = self._filling
        ended, going_on = (terminated | truncated) & ~filled, self._games_going_on(info, truncated)
        self._scores.add_step(~filled, self._raw_rewards(info))
        self._filling = np.zeros(self.num_envs, bool)
        self.checked(info)
        has_final_info = isinstance(info.get("final_info"), dict)
        self._infos.update(info, ~filled & ~(ended & has_final_info))
        if has_final_info:
            self._infos.update({key: info[key] for key in _MONITOR_KEYS & info.keys()}, ended)
            self._infos.update(info["final_info"], ended)
        for key, stored in self.buffers.extras.items():
            stored[:] = 0
            if (values := self.step_info(info, key, ended, self._one_each, np.where)) is not None:
                stored[:] = values = np.where(filled, 0, values).astype(float)
                self._infos.sums[key] = self._infos.sums.get(key, 0) + values

        final = final_in(info)
        self.reset_watch.is_satisfied |= final is not None
        self.reset_watch.see(ended)
        if not ended.any() or self.has_reset(final):
            self._keep_final(final, ended, terminated)
            self._observe(observations, info, np.ones(self.num_envs, bool))
        else:
            self._observe(observations, info, ~ended)
            for index in np.flatnonzero(ended).tolist():
                self.buffers.keep_as_final(index)
                if self.layout.mask_in_observation:
                    self._write_final_mask(index, {MASK_KEY: observations[MASK_KEY][index]})
            self._reset_some(ended, going_on)
        return [
            Ending(index, True, {}, void=True)
            if filled[index]
            else Ending(
                index,
                bool(terminated[index]),
                self._infos.pop(index),
                game_goes_on=bool(going_on[index]),
            )
            for index in np.flatnonzero(ended | filled).tolist()
        ]

    def _one_each(self, value: Any) -> np.ndarray:
        if np.size(value) > self.num_envs:
            raise UserError(
                f"its rewards or flags have the shape {np.shape(value)}. {ONE_REWARD_EACH}"
            )
        return np.reshape(value, self.num_envs) if np.ndim(value) else np.full(self.num_envs, value)

    def step_info(
        self, info: Info, key: str, ended: Any, one_each: Callable[[Any], Any], where: Any
    ) -> Any:
        """Return each environment's number under a key, or None if none has the key.

        Args:
            ended, one_each, where: all for NumPy's arrays, or all for tensors.
        """

        def read(part: Info) -> Any:
            if part.get(key) is None:
                return 0
            try:
                values, mask = one_each(part[key]), part.get(f"_{key}")
                return 1.0 * (values if mask is None else where(one_each(mask) != 0, values, 0))
            except (UserError, TypeError, ValueError, RuntimeError):
                raise UserError(f"info[{key!r}] is not one number for each environment.") from None

        if not isinstance(final := info.get("final_info"), dict):
            final = info
        elif self._resets_by_index:  # as in ManiSkill: every row of the rest is from the reset
            info = final
        if info.get(key) is None and final.get(key) is None:
            return None
        return where(ended, read(final), read(info))

    def checked(self, info: object) -> Info:
        if not isinstance(info, dict):
            raise UserError("its infos are not a dict of arrays. Leave DictInfoToList out.")
        warn_of_late_mask(self.layout, info)
        return info

    def masks_in(self, observations: Any, info: Info) -> Any:
        if self.layout.mask_in_observation:
            return observations[MASK_KEY]
        return self._mask_method() if self._mask_method else info[MASK_KEY]

    def has_reset(self, final: Any) -> bool:
        """Whether the environments that have just ended show their next episode already."""
        if self._mode in ("samestep", "nextstep", "disabled"):
            return self._mode == "samestep"
        # Gymnasium's default is next-step.
        is_gymnasium = isinstance(vector_layers(self.env)[0], gymnasium.vector.VectorEnv)
        return final is not None or not is_gymnasium

    def _keep_final(self, final: Any, rows: np.ndarray, terminated: np.ndarray) -> None:
        """Fill `buffers.final`, from `final` or else from the observations now in the buffers."""
        if final is None and (rows & ~terminated).any():
            notify_once(NO_FINAL)
        for index in np.flatnonzero(rows).tolist():
            if final is not None:
                observation = map_nested(final, lambda array, i=index: array[i])
                self._write_final(index, observation, terminated[index])
            else:
                self.buffers.keep_as_final(index)

    def _reset_some(self, ended: np.ndarray, going_on: np.ndarray) -> None:
        """Reset the ended environments now, if the source can.

        Otherwise their next step is a filler: it only resets them, and is reported as void.
        """
        vector = gymnasium.vector
        if (
            self._mode == "disabled"
            or isinstance(self.env, vector.SyncVectorEnv | vector.AsyncVectorEnv)
            or type(self.env).__module__.startswith("ale_py")
        ):
            observations, info = _to_host(self.env.reset(options={"reset_mask": ended.copy()}))
            self._observe(observations, info, ended)
        else:
            self._await_filler(ended)

    def _await_filler(self, rows: np.ndarray) -> None:
        self._filling = rows
        if self.layout.masked:
            self.buffers.observations["mask"][rows] = True

    def _observe(self, observations: Any, info: Info, acting: np.ndarray) -> None:
        """Write every row's observation, and the masks of the rows that will act on it."""
        self._write(observations)
        if not self.layout.masked:
            return
        masks = _to_host(self.masks_in(observations, info))
        for index in np.flatnonzero(acting):
            self.buffers.observations["mask"][index] = self.layout.read_mask(masks[index])

    def get_attr(self, name: str, indices: Indices = None) -> list[Any]:
        inner = self._unwrapped
        if hasattr(inner, "call"):
            values = inner.call("get_wrapper_attr", name)
            return [values[index] for index in self.selected(indices)]
        return [getattr(inner, name) for _ in self.selected(indices)]

    def set_attr(self, name: str, value: object, indices: Indices = None) -> None:
        self._refuse_indices(indices)
        self._note_change(f"whatever set_attr({name!r}, ...) has changed")
        inner = self._unwrapped
        if hasattr(inner, "set_attr"):
            inner.set_attr(name, [value] * self.num_envs)
        else:
            setattr(inner, name, value)

    def _env_method(
        self, indices: list[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Any]:
        self._refuse_indices(indices)
        inner = self._unwrapped
        if hasattr(inner, "call"):
            return list(inner.call(name, *args, **kwargs))
        return [getattr(inner, name)(*args, **kwargs)] * self.num_envs

    def _refuse_indices(self, indices: Indices) -> None:
        if len(self.selected(indices)) != self.num_envs:
            raise UserError(f"{self.description} can address only all of its environments at once.")


def _without_gradients() -> AbstractContextManager[object]:
    """A simulator with a network inside would otherwise grow one graph through all of its steps."""
    return sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext()


def final_in(info: Info) -> Any:
    return info.get("final_obs", info.get("final_observation"))


def _to_host(value: object) -> Any:
    return map_nested(value, lambda item: as_array(item) if is_tensor(item) else item)
