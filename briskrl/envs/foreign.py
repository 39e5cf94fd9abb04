"""Adapt vector environments of other libraries to the step contract."""

import sys
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np

from briskrl.envs.contract import Buffers, Ending, EnvFailure, Envs, Indices, plain_info
from briskrl.envs.legacy import convert_space
from briskrl.errors import UserError, notify
from briskrl.seeding import derive_seed
from briskrl.spaces.layout import Encoding, Layout
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.tree import Space

EVERY_ROW = slice(None)


def adapt(env: Any, encoding: Encoding, seed: int) -> Envs:
    """Return any supported kind of vector environment as `Envs`."""
    if isinstance(env, Envs):
        return env
    if not hasattr(env, "num_envs") or not hasattr(env, "step"):
        raise UserError(f"make_vec_envs must return a vector environment, not {env!r}.")
    is_sb3 = any(base.__name__ == "VecEnv" for base in type(env).__mro__)
    return (Sb3Envs if is_sb3 else VectorEnvs)(env, encoding, seed)


class _Foreign(Envs):
    """What the adapters share. Such a source resets by itself, so only `reset` can seed it."""

    def __init__(self, env: Any, encoding: Encoding, seed: int) -> None:
        self.env, self.num_envs = env, int(env.num_envs)
        self.description = type(env).__name__
        with self._blaming("in reset"):
            offers_masks = self._probe(derive_seed(seed, "probe"))
        self.layout = Layout(*self._spaces(), encoding, offers_masks)
        self.buffers = Buffers.allocate(self.layout, self.num_envs)
        if self.layout.masked:
            self.buffers.final["mask"][:] = True

    @abstractmethod
    def _probe(self, seed: int) -> bool:
        """Reset, and tell whether masks come by info or by a method."""

    @abstractmethod
    def _spaces(self) -> tuple[Space, Space]: ...

    @abstractmethod
    def _reset(self, seed: int | None) -> None: ...

    @abstractmethod
    def _step(self, actions: Any) -> list[Ending]: ...

    @contextmanager
    def _blaming(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise EnvFailure.caused_by(error, range(self.num_envs), doing) from error

    def reset(self, indices: Indices = None) -> None:
        seed = int(self.buffers.seeds[0])
        with self._blaming("in reset"):
            self._reset(seed if seed >= 0 else None)

    def step(self, actions: np.ndarray) -> list[Ending]:
        with self._blaming("in step"):
            return self._step(self.layout.actions.decode_batch(actions))

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class Sb3Envs(_Foreign):
    """A Stable-Baselines3 `VecEnv`."""

    def _probe(self, seed: int) -> bool:
        self.env.seed(seed)
        self.env.reset()
        self._has_mask_method = self.env.has_attr("action_masks")
        return bool(self._has_mask_method or MASK_KEY in self._reset_infos()[0])

    def _reset_infos(self) -> Any:
        return self.env.unwrapped.reset_infos

    def _spaces(self) -> tuple[Space, Space]:
        return convert_space(self.env.observation_space), convert_space(self.env.action_space)

    def _reset(self, seed: int | None) -> None:
        if seed is not None:
            self.env.seed(seed)
        self._observe(self.env.reset(), self._reset_infos())
        self._infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]

    def _step(self, actions: Any) -> list[Ending]:
        if isinstance(actions, dict | tuple):  # a VecEnv picks each one's action by its index
            actions = [_map(actions, lambda array, i=i: array[i]) for i in range(self.num_envs)]
        observations, self.buffers.rewards[:], dones, infos = self.env.step(actions)
        endings, newest = [], list(infos)
        for index, info in enumerate(infos):
            seen = self._infos[index]
            seen.update(info)
            if dones[index]:
                final = seen.pop("terminal_observation", None)
                truncated = seen.pop("TimeLimit.truncated", False)
                if truncated:
                    self.layout.observations.write(self.buffers.final, index, final)
                endings.append(Ending(index, not truncated, plain_info(seen)))
                self._infos[index], newest[index] = {}, self._reset_infos()[index]
        self._observe(observations, newest)
        return endings

    def _observe(self, observations: Any, infos: Any) -> None:
        self.layout.observations.write(self.buffers.observations, EVERY_ROW, observations)
        if not self.layout.masked:
            return
        if self.layout.mask_in_observation:
            masks = observations[MASK_KEY]
        elif self._has_mask_method:
            masks = self.env.env_method("action_masks")
        else:
            masks = [info[MASK_KEY] for info in infos]
        self.buffers.observations["mask"][:] = [self.layout.read_mask(mask) for mask in masks]

    def get_attr(self, name: str, indices: Indices = None) -> list[Any]:
        return list(self.env.get_attr(name, self.selected(indices)))

    def set_attr(self, name: str, value: Any, indices: Indices = None) -> None:
        if self.env.has_attr("set_wrapper_attr"):  # SB3's own stops at the outermost wrapper
            self.env_method("set_wrapper_attr", name, value, indices=indices)
        else:
            self.env.set_attr(name, value, self.selected(indices))

    def env_method(
        self, name: str, *args: Any, indices: Indices = None, **kwargs: Any
    ) -> list[Any]:
        return list(self.env.env_method(name, *args, indices=self.selected(indices), **kwargs))


class VectorEnvs(_Foreign):
    """Gymnasium's vector interface, in any autoreset mode, with arrays or with torch tensors."""

    def _probe(self, seed: int) -> bool:
        env = self.env
        self._is_envpool = hasattr(env, "all_env_ids")  # seeded when made, and only then
        observations, info = env.reset() if self._is_envpool else env.reset(seed=seed)
        devices: list[Any] = []
        _map(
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
            actions = _map(actions, lambda array: torch.as_tensor(array, device=self._device))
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
            self._keep_final(final, ended & ~terminated)
            self._observe(observations, info, np.ones(self.num_envs, bool))
        else:
            self._observe(observations, info, ~ended)
            self._keep_final(None, ended, is_current=True)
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

    def _keep_final(self, final: Any, rows: np.ndarray, is_current: bool = False) -> None:
        """Fill `buffers.final`, from `final` or else from the observations now in the buffers."""
        if final is None and rows.any() and not is_current and not self._warned:
            self._warned = True
            notify('the environment gives no info["final_obs"]: using the observation before it.')
        for index in np.flatnonzero(rows).tolist():
            if final is not None:
                observation = _map(final, lambda array, i=index: array[i])
                self.layout.observations.write(self.buffers.final, index, observation)
                continue
            for name, array in self.buffers.observations.items():
                if name != "mask":
                    self.buffers.final[name][index] = array[index]

    def _reset_some(self, ended: np.ndarray) -> None:
        """Reset now where the source can. Elsewhere its next step is a filler, and will be void."""
        vector = gymnasium.vector
        if self._is_envpool:
            observations, _ = self.env.reset(np.flatnonzero(ended).astype(np.int32))
            for row, index in enumerate(np.flatnonzero(ended).tolist()):
                observation = _map(observations, lambda array, row=row: array[row])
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

    def _observe(self, observations: Any, info: dict[str, Any], acting: np.ndarray) -> None:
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

    def set_attr(self, name: str, value: Any, indices: Indices = None) -> None:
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

    def update(self, info: dict[str, Any], rows: np.ndarray) -> None:
        for key, values in info.items():
            is_batch = isinstance(values, np.ndarray) and values.shape == (self._count,)
            if is_batch and not key.startswith(("_", "final_")):
                if key not in self._values:
                    self._values[key] = np.empty(self._count, object), np.zeros(self._count, bool)
                last, present = self._values[key]
                fresh = rows & info.get(f"_{key}", True)
                last[fresh], present[fresh] = values[fresh], True

    def pop(self, index: int) -> dict[str, Any]:
        found = {}
        for key, (last, present) in self._values.items():
            if present[index]:
                found[key], present[index] = plain_info(last[index]), False
        return found


def _map(value: Any, function: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map(item, function) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_map(item, function) for item in value)
    return function(value)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach") and hasattr(value, "cpu")


def _to_host(value: Any) -> Any:
    return _map(value, lambda item: item.detach().cpu().numpy() if _is_tensor(item) else item)
