"""Adapt Stable-Baselines3's vector environments."""

from typing import Any

from briskrl.envs.adapters.batched import BatchedEnvs, map_nested
from briskrl.envs.adapters.old_gym import convert_space
from briskrl.envs.contract import Ending, Indices
from briskrl.envs.identity import vector_layers
from briskrl.envs.infos import merger, note_step_infos, plain_info, warn_of_late_mask
from briskrl.episodes import Info
from briskrl.errors import notify_once
from briskrl.spaces.layout import Encoding
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.tree import Space
from briskrl.spaces.values import as_array


class Sb3Envs(BatchedEnvs):
    """A Stable-Baselines3 `VecEnv`."""

    def __init__(
        self, env: Any, encoding: Encoding, seed: int, bootstraps_every_ending: bool = False
    ) -> None:
        super().__init__(env, encoding, seed)
        self.identity = self.identity._replace(bootstraps_every_ending=bootstraps_every_ending)

    def _probe(self, seed: int) -> bool:
        self._seed(seed)
        self.env.reset()
        self._has_mask_method = self._has_attr("action_masks")
        self._is_monitored = self._has_attr("episode_returns") and self._has_attr("rewards")
        self._look_inside(self._has_attr, self._is_monitored)
        return bool(self._has_mask_method or MASK_KEY in self._reset_infos()[0])

    # SuperSuit's lacks `seed`, `has_attr` and `reset_infos`, or they fail.

    def _seed(self, seed: int) -> None:
        try:
            self.env.seed(seed)
        except (AttributeError, NotImplementedError, TypeError):
            notify_once(f"{self.description} cannot be seeded, so this run does not repeat.")

    def _has_attr(self, name: str) -> bool:
        try:
            return bool(self.env.has_attr(name))
        except (AttributeError, NotImplementedError, TypeError):
            return False

    def _reset_infos(self) -> Any:
        infos = getattr(vector_layers(self.env)[-1], "reset_infos", None)
        return infos or [{}] * self.num_envs

    def _monitors_game(self, index: int) -> bool:
        return self._is_monitored and bool(self.env.get_attr("rewards", [index])[0])

    def _spaces(self) -> tuple[Space, Space]:
        return convert_space(self.env.observation_space), convert_space(self.env.action_space)

    def _reset(self, seed: int | None) -> None:
        if seed is not None:
            self._seed(seed)
        self._observe(self.env.reset(), self._reset_infos())
        self._infos: list[Info] = [{} for _ in range(self.num_envs)]

    def _step(self, actions: Any) -> list[Ending]:
        if isinstance(actions, dict | tuple):  # a VecEnv picks each one's action by its index
            actions = [
                map_nested(actions, lambda array, i=i: array[i]) for i in range(self.num_envs)
            ]
        observations, rewards, dones, infos = self.env.step(actions)
        self.buffers.rewards[:], dones = as_array(rewards).ravel(), as_array(dones).ravel()
        self._scores.add_step()
        endings, newest, encoding = [], list(infos), self.layout.encoding
        merge = merger(encoding.success_rule)
        for index, info in enumerate(infos):
            seen = self._infos[index]
            merge(seen, info)
            if self.buffers.extras:
                note_step_infos(self.buffers.extras, index, seen, info)
            if dones[index]:
                final = seen.pop("terminal_observation", None)
                truncated = seen.pop("TimeLimit.truncated", False)
                truncated = truncated or self.identity.bootstraps_every_ending
                if final is None and truncated:
                    notify_once("the VecEnv gives no terminal_observation: using the one before.")
                self._write_final(index, final, terminated=not truncated or final is None)
                warn_of_late_mask(self.layout, seen)
                kept = plain_info(seen, encoding.keeps_large_infos)
                endings.append(Ending(index, not truncated, kept))
                self._infos[index], newest[index] = {}, self._reset_infos()[index]
        self._observe(observations, newest)
        return endings

    def _observe(self, observations: Any, infos: Any) -> None:
        self._write(observations)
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
        self._note_change(f"whatever set_attr({name!r}, ...) has changed")
        if self._has_attr("set_wrapper_attr"):  # SB3's own stops at the outermost wrapper
            self.env.env_method("set_wrapper_attr", name, value, indices=self.selected(indices))
        else:
            self.env.set_attr(name, value, self.selected(indices))

    def _env_method(
        self, indices: list[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Any]:
        return list(self.env.env_method(name, *args, indices=indices, **kwargs))
