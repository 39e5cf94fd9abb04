"""Give Gymnasium's vector interface to a `VecEnv` of rsl_rl's, in any of its versions."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor
from torch.utils._pytree import tree_leaves

from briskrl.envs.adapters.batched import map_nested
from briskrl.envs.adapters.simulator import Step
from briskrl.episodes import Info
from briskrl.errors import UserError

Groups = dict[str, Any]  # tensors, or further groups


class RslRlFacade:
    """It has no spaces, so they follow from its observations and `num_actions`."""

    is_alone = True

    def __init__(self, env: Any) -> None:
        self.env, self.unwrapped, self.num_envs = env, getattr(env, "unwrapped", env), env.num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self._has_stepped = False
        groups = self._observe()
        self._device = tree_leaves(groups)[0].device
        self.single_observation_space = _space_of(groups)
        unbounded = spaces.Box(-np.inf, np.inf, (env.num_actions,))
        own = getattr(self.unwrapped, "single_action_space", None)
        self.single_action_space = (
            own if getattr(own, "shape", ()) == unbounded.shape else unbounded
        )

    def _observe(self) -> Groups:
        found = self.env.get_observations()
        if isinstance(found, tuple):  # version 2
            return _groups(*found)
        privileged = getattr(self.env, "get_privileged_observations", lambda: None)()
        return _groups(found, {"observations": {"critic": privileged}})

    def reset(self, seed: int | None = None) -> tuple[Groups, Info]:
        if seed is not None:
            torch.manual_seed(seed)
        if hasattr(self.env, "reset"):
            self.env.reset()
        elif self._has_stepped or self.env.episode_length_buf.any():
            return self._time_out(), {}
        return self._observe(), {}

    def _time_out(self) -> Groups:
        """The interface has no `reset`, but a step past the time limit does its work."""
        self.env.episode_length_buf[:] = self.env.max_episode_length
        nothing = torch.zeros(self.num_envs, self.env.num_actions, device=self._device)
        groups, _, terminated, truncated, _ = self.step(nothing)
        if not (terminated | truncated).all():
            raise UserError(
                "it has no reset(), and goes on when episode_length_buf is max_episode_length."
                " Give it a reset() that restarts every episode."
            )
        self._has_stepped = False
        return dict(groups)

    def step(self, actions: Tensor) -> Step:
        self._has_stepped = True
        observations, *privileged, rewards, dones, extras = self.env.step(actions)
        others = {"observations": {"critic": privileged[0]}} if privileged else extras  # version 1
        ended = dones.reshape(-1).bool()
        truncated = torch.zeros_like(ended)
        if "time_outs" in extras:
            truncated = ended & extras["time_outs"].reshape(-1).bool()
        info = {k: v for k, v in extras.items() if k not in ("observations", "time_outs", "images")}
        if info.get("final_obs") is not None:
            info["final_obs"] = _groups(info["final_obs"], {})
        return _groups(observations, others), rewards, ended & ~truncated, truncated, info

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def _groups(observations: Any, extras: Info) -> Groups:
    """Take a TensorDict; or before version 3, the policy's tensor, with the critic's beside it."""
    if not isinstance(observations, Tensor):
        return dict(map_nested(observations, lambda tensor: tensor))
    critic = extras.get("observations", {}).get("critic")
    return {"policy": observations} | ({} if critic is None else {"critic": critic})


def _space_of(group: Any) -> spaces.Box | spaces.Dict:
    if not isinstance(group, Tensor):
        return spaces.Dict({name: _space_of(each) for name, each in group.items()})
    if group.dtype == torch.uint8:
        return spaces.Box(0, 255, tuple(group.shape[1:]), np.uint8)
    return spaces.Box(-np.inf, np.inf, tuple(group.shape[1:]))
