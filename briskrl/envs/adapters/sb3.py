"""Adapt Stable-Baselines3's vector environments."""

from typing import Any

from briskrl.envs.adapters.batched import EVERY_ROW, BatchedEnvs, map_nested
from briskrl.envs.adapters.old_gym import convert_space
from briskrl.envs.contract import Ending, Indices, plain_info
from briskrl.episodes import Info
from briskrl.errors import notify
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.tree import Space


class Sb3Envs(BatchedEnvs):
    """A Stable-Baselines3 `VecEnv`."""

    def _probe(self, seed: int) -> bool:
        if "VecNormalize" in self.identity.wrappers:
            notify(
                "under VecNormalize, returns are reported in its units, and its statistics are not"
                " saved with the policy. Use normalize_obs and normalize_reward in its place."
            )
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
        self._infos: list[Info] = [{} for _ in range(self.num_envs)]

    def _step(self, actions: Any) -> list[Ending]:
        if isinstance(actions, dict | tuple):  # a VecEnv picks each one's action by its index
            actions = [
                map_nested(actions, lambda array, i=i: array[i]) for i in range(self.num_envs)
            ]
        observations, self.buffers.rewards[:], dones, infos = self.env.step(actions)
        endings, newest = [], list(infos)
        for index, info in enumerate(infos):
            seen = self._infos[index]
            seen.update(info)
            if dones[index]:
                final = seen.pop("terminal_observation", None)
                truncated = seen.pop("TimeLimit.truncated", False)
                self._write_final(index, final, terminated=not truncated)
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

    def set_attr(self, name: str, value: object, indices: Indices = None) -> None:
        if self.env.has_attr("set_wrapper_attr"):  # SB3's own stops at the outermost wrapper
            self.env_method("set_wrapper_attr", name, value, indices=indices)
        else:
            self.env.set_attr(name, value, self.selected(indices))

    def env_method(
        self, name: str, *args: Any, indices: Indices = None, **kwargs: Any
    ) -> list[Any]:
        return list(self.env.env_method(name, *args, indices=self.selected(indices), **kwargs))
