"""One tiny task behind the interfaces of Isaac Lab 3, ManiSkill 3, MuJoCo Playground and rsl_rl.

An episode shows its count of steps and pays 1 for each. Even environments terminate after 2 steps,
and odd ones are truncated after 3.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

ONE = spaces.Box(-np.inf, np.inf, (1,))


class Batch:
    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.counts = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.is_even = torch.arange(num_envs, device=device) % 2 == 0

    def advance(self, actions):
        assert actions.shape == (self.num_envs, 1) and actions.device == self.counts.device
        self.counts += 1
        return self.is_even & (self.counts >= 2), self.counts >= 3

    def seen(self):
        return self.counts[:, None].float()

    def pay(self):
        return torch.ones(self.num_envs, device=self.device)


class Isaac(Batch, gym.Env):
    """It resets by itself, gives no last observation, and reuses its tensors and its info."""

    __module__ = "isaaclab.envs.direct_rl_env"
    single_observation_space, single_action_space = spaces.Dict(policy=ONE, critic=ONE), ONE
    alive = 0

    def __init__(self, cfg, render_mode=None):
        assert not Isaac.alive, "a second simulation, which may bring the first down"
        Isaac.alive += 1
        super().__init__(cfg["num_envs"], cfg["device"])
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(ONE, self.num_envs)
        self.episode_length_buf = self.counts
        self.groups = {"policy": self.seen(), "critic": self.seen()}
        self.extras = {"log": {"Metrics/height": torch.full((), 2.5, device=self.device)}}

    def observe(self):
        self.groups["policy"].copy_(self.seen())
        self.groups["critic"].copy_(self.is_even[:, None])
        return self.groups

    def reset(self, seed=None, options=None):
        self.counts.zero_()
        return self.observe(), self.extras

    def step(self, actions):
        terminated, truncated = self.advance(actions)
        self.extras["log"]["Episode_Termination/time_out"] = 7
        self.counts *= ~(terminated | truncated)
        return self.observe(), self.pay(), terminated, truncated, self.extras

    def close(self):
        Isaac.alive = 0


class ManiSkill(Batch, gym.Env):
    """It neither resets nor truncates, and its success lasts for one step."""

    single_observation_space = single_action_space = ONE

    def __init__(self, num_envs=1, device="cpu"):
        super().__init__(num_envs, device)
        self.observation_space = self.action_space = batch_space(ONE, num_envs)
        self.elapsed_steps = self.counts

    def info(self):
        return {"elapsed_steps": self.counts, "success": self.is_even & (self.counts == 2)}

    def reset(self, seed=None, options=None):
        self.counts[(options or {}).get("env_idx", slice(None))] = 0
        return self.seen(), self.info()

    def step(self, actions):
        self.advance(actions)
        success = self.info()["success"]
        return self.seen(), self.pay(), success, torch.zeros_like(success), self.info()


class ManiSkillTimeLimit(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)

    def step(self, actions):
        observations, rewards, terminated, _, info = self.env.step(actions)
        return observations, rewards, terminated, self.unwrapped.elapsed_steps >= 3, info


class ManiSkillVector(gym.vector.VectorEnv):
    """It gives `final_observation` and `final_info` only in steps that end an episode."""

    def __init__(self, env, auto_reset=True):
        self._env, self.auto_reset, self.num_envs = env, auto_reset, env.unwrapped.num_envs
        self.single_observation_space = self.single_action_space = ONE
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    @property
    def unwrapped(self):
        return self._env.unwrapped

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed, options=options)

    def step(self, actions):
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        ended = terminated | truncated
        if self.auto_reset and ended.any():
            finals = {"final_observation": observations, "_final_info": ended}
            finals["final_info"] = {key: value.clone() for key, value in info.items()}
            observations, info = self.reset(options={"env_idx": ended.nonzero().flatten()})
            info |= finals
        return observations, rewards, terminated, truncated, info


gym.register("TestIsaac-v0", Isaac, disable_env_checker=True)
gym.register(
    "TestManiSkill-v0",
    ManiSkill,
    disable_env_checker=True,
    additional_wrappers=(ManiSkillTimeLimit.wrapper_spec(),),
)


class VecEnv(Batch):
    """rsl_rl's, from version 3: no spaces, no `reset`, and four values from `step`."""

    num_actions, max_episode_length = 1, 3

    def __init__(self, num_envs, device="cpu"):
        super().__init__(num_envs, device)
        self.episode_length_buf = self.counts

    def groups(self):
        return {"policy": self.seen(), "critic": self.is_even[:, None].float()}

    def get_observations(self):
        return self.groups()

    def step(self, actions):
        terminated, truncated = self.advance(actions)
        extras = {"time_outs": truncated, "final_obs": self.groups(), "log": {"/height": 2.5}}
        self.counts *= ~(terminated | truncated)
        return self.groups(), self.pay(), (terminated | truncated).long(), extras


class Playground(VecEnv):
    """Its flags are floats, `reset` gives no info, and `get_observations` resets."""

    def groups(self):
        return {"state": self.seen(), "privileged_state": self.is_even[:, None].float()}

    def reset(self):
        self.counts.zero_()
        return self.groups()

    def get_observations(self):
        return self.reset()

    def step(self, actions):
        groups, rewards, dones, extras = super().step(actions)
        critic = {"critic": groups["privileged_state"]}
        extras = {"time_outs": extras["time_outs"].float(), "observations": critic, "log": {}}
        return groups, rewards, dones.float(), extras


class VecEnv2(VecEnv):
    """Version 2 gives the policy's tensor, and the critic's in the extras."""

    def get_observations(self):
        return self.seen(), {"observations": self.groups()}

    def step(self, actions):
        _, rewards, dones, extras = super().step(actions)
        observations, groups = self.get_observations()
        return observations, rewards, dones, groups | {"time_outs": extras["time_outs"]}


class LeggedGym(VecEnv):
    """Version 1 gives five values."""

    def get_observations(self):
        return self.seen()

    def get_privileged_observations(self):
        return self.groups()["critic"]

    def step(self, actions):
        groups, rewards, dones, extras = super().step(actions)
        return *groups.values(), rewards, dones, {"time_outs": extras["time_outs"]}


class Plain(Batch):
    """Gymnasium's interface, with no base class."""

    single_observation_space = single_action_space = ONE

    def reset(self, seed=None):
        self.counts.zero_()
        return self.seen(), {}

    def step(self, actions):
        terminated, truncated = self.advance(actions)
        info = {"final_obs": self.seen(), "success": self.counts == 1}
        self.counts *= ~(terminated | truncated)
        return self.seen(), self.pay(), terminated, truncated, info


class NextStep(Plain, gym.vector.VectorEnv):
    """It spends a step on each reset, as Gymnasium's JAX environments do."""

    def reset(self, seed=None):
        self.ended = torch.zeros_like(self.is_even)
        return super().reset()

    def step(self, actions):
        terminated, truncated = (flags & ~self.ended for flags in self.advance(actions))
        self.counts *= ~self.ended
        self.ended = terminated | truncated
        return self.seen(), self.pay(), terminated, truncated, {}


class NeverResets(Plain):
    def step(self, actions):
        terminated, truncated = self.advance(actions)
        return self.seen(), self.pay(), terminated, truncated, {}
