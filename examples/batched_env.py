"""Thousands of environments as one batch of tensors, on any device, as a GPU simulator is.

    python trainer.py experiment=batched
    python trainer.py experiment=batched env_kwargs.device=cuda

Nothing in `step` reads a value, so the host never waits for the device.
"""

import numpy as np
import torch
from gymnasium import spaces


class Pucks:
    """Push a puck to the origin and keep it there. Only the critic is told its mass."""

    single_observation_space = spaces.Dict(
        policy=spaces.Box(-np.inf, np.inf, (4,)), critic=spaces.Box(0.5, 2, (1,))
    )
    single_action_space = spaces.Box(-1, 1, (2,))
    max_episode_length = 50

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device

    def reset(self, seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        self.state, self.mass = self.draw()
        # With this counter, stagger_steps can spread the episodes' ends.
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        return self.observe(), {}

    def draw(self):
        numbers = torch.rand(self.num_envs, 3, device=self.device)
        position = 2 * numbers[:, :2] - 1
        return torch.cat([position, torch.zeros_like(position)], dim=1), 0.5 + 1.5 * numbers[:, 2:]

    def observe(self):
        return {"policy": self.state, "critic": self.mass}

    def step(self, forces):
        velocity = 0.9 * self.state[:, 2:] + 0.2 * forces / self.mass
        position = self.state[:, :2] + 0.1 * velocity
        self.state = torch.cat([position, velocity], dim=1)
        self.episode_length_buf += 1

        distance = position.norm(dim=1)
        terminated, truncated = distance > 2, self.episode_length_buf >= self.max_episode_length
        info = {"final_obs": self.observe(), "success": distance < 0.1}

        # New episodes are drawn for all, and taken where one has ended.
        ended, (state, mass) = terminated | truncated, self.draw()
        self.state = torch.where(ended[:, None], state, self.state)
        self.mass = torch.where(ended[:, None], mass, self.mass)
        self.episode_length_buf *= ~ended
        return self.observe(), (-2 * distance).exp(), terminated, truncated, info
