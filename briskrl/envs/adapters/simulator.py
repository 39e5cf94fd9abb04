"""Give Gymnasium's vector interface to a batched simulator, such as Isaac Lab's or ManiSkill's."""

from typing import Any

import gymnasium
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from briskrl.envs.adapters.batched import map_nested
from briskrl.envs.identity import counts_steps
from briskrl.envs.wrapping import layers, owner_of
from briskrl.episodes import Info
from briskrl.errors import UserError

Step = tuple[Any, Any, Any, Any, Info]


class SimulatorFacade:
    """Shows what `gymnasium.make`'s wrappers hide, and resets the episodes that it leaves ended.

    Attributes:
        is_alone: whether a process can hold only one.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.unwrapped = env, getattr(env, "unwrapped", env)
        for name in ("num_envs", "single_observation_space", "single_action_space", "action_masks"):
            if (owner := owner_of(env, name)) is not None:
                setattr(self, name, getattr(owner, name))
        self.metadata = dict(getattr(env, "metadata", {}))
        modules = {kind.__module__.partition(".")[0] for kind in type(self.unwrapped).__mro__}
        self.is_alone = not modules.isdisjoint({"isaaclab", "omni", "isaacgym"})
        if any(isinstance(layer, gymnasium.wrappers.TimeLimit) for layer in layers(env)):
            raise UserError(
                "Gymnasium's TimeLimit counts one episode for the whole batch. Leave"
                " max_episode_steps out, and let the simulator truncate each of its own."
            )
        isaacs_config = getattr(self.unwrapped, "cfg", None)
        self._has_finite_horizon = getattr(isaacs_config, "is_finite_horizon", False)
        # ManiSkill's tasks never reset by themselves, whatever their shared metadata says.
        self._may_need_resets = counts_steps(env)
        if self._may_need_resets:
            self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP

    def reset(self, **arguments: object) -> Any:
        return self.env.reset(**arguments)

    def step(self, actions: object) -> Step:
        result: Step = self.env.step(actions)
        if self._has_finite_horizon:  # the time limit is a part of the task
            observations, rewards, terminated, truncated, info = result
            result = observations, rewards, terminated | truncated, truncated, info
        return self._with_resets(*result) if self._may_need_resets else result

    def _with_resets(
        self, observations: object, rewards: Tensor, terminated: Any, truncated: Any, info: Info
    ) -> Step:
        """A partial reset takes indices, so this waits for the device at each step."""
        steps = self.unwrapped.elapsed_steps.clone()
        ended = torch.as_tensor(terminated | truncated, device=steps.device).reshape(-1)
        indices = ended.nonzero().flatten()
        if len(indices) and not steps[indices].any():
            self._may_need_resets = False
        if not len(indices) or not self._may_need_resets:
            return observations, rewards, terminated, truncated, info
        # The reset may overwrite the simulator's tensors.
        final, final_info = _copied((observations, info))
        rewards, terminated, truncated = _copied((rewards, terminated, truncated))
        try:
            observations, info = self.env.reset(options={"env_idx": indices})
        except TypeError as error:
            raise UserError(_CANNOT_RESET) from error
        if not torch.equal(
            self.unwrapped.elapsed_steps.flatten(), steps.flatten().masked_fill(ended, 0)
        ):
            raise UserError(_CANNOT_RESET)
        info = info | {"final_obs": final, "final_info": final_info}
        return observations, rewards, terminated, truncated, info

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


_CANNOT_RESET = (
    'it does not reset an episode that has ended, and reset(options={"env_idx": indices}) does not'
    " reset those alone. Do one or the other."
)


def _copied(value: object) -> Any:
    return map_nested(value, lambda item: item.clone() if isinstance(item, Tensor) else item)
