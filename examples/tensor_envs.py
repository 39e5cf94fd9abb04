"""Gymnasium's CartPole-v1 and Pendulum-v1 as batches of tensors, in plain PyTorch.

    python trainer.py env=examples.tensor_envs:CartPoles
    python trainer.py env=examples.tensor_envs:Pendulums

On the CPU, the fused backend records `step`, so that no line of this file runs during a rollout.
"""

import math

import numpy as np
import torch
from gymnasium import spaces


class Batch:
    """Counts the steps, and starts a new episode in the step that ends one."""

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.generator = torch.Generator(device)

    def reset(self, seed=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state = self.draw()
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        return self.observe(), {}

    def between_minus_one_and_one(self, columns):
        return (
            2 * torch.rand(self.num_envs, columns, generator=self.generator, device=self.device) - 1
        )

    def step(self, actions):
        rewards, terminated = self.move(actions)
        self.episode_length_buf += 1
        truncated = self.episode_length_buf >= self.max_episode_length
        info = {"final_obs": self.observe()}

        ended = terminated | truncated
        self.state = torch.where(ended[:, None], self.draw(), self.state)
        self.episode_length_buf[ended] = 0
        return self.observe(), rewards, terminated, truncated, info


class CartPoles(Batch):
    """Balance a pole on a cart (Barto, Sutton and Anderson 1983), with Gymnasium's constants."""

    single_observation_space = spaces.Box(-np.inf, np.inf, (4,))
    single_action_space = spaces.Discrete(2)
    max_episode_length = 500
    gravity, pole_mass, total_mass, half_length, force, seconds = 9.8, 0.1, 1.1, 0.5, 10.0, 0.02

    def draw(self):
        return 0.05 * self.between_minus_one_and_one(4)

    def observe(self):
        return self.state

    def move(self, actions):
        _, speed, angle, spin = self.state.unbind(dim=1)
        sin, cos, moment = angle.sin(), angle.cos(), self.pole_mass * self.half_length
        push = (self.force * (2 * actions - 1) + moment * spin**2 * sin) / self.total_mass
        inertia = self.half_length * (4 / 3 - self.pole_mass / self.total_mass * cos**2)
        turning = (self.gravity * sin - cos * push) / inertia
        acceleration = push - moment / self.total_mass * turning * cos
        rates = torch.stack([speed, acceleration, spin, turning], dim=1)
        self.state = self.state + self.seconds * rates

        has_failed = (self.state[:, 0].abs() > 2.4) | (self.state[:, 2].abs() > math.radians(12))
        return torch.ones_like(speed), has_failed


class Pendulums(Batch):
    """Swing a pendulum up and hold it there, with Gymnasium's constants."""

    single_observation_space = spaces.Box(np.float32([-1, -1, -8]), np.float32([1, 1, 8]))
    single_action_space = spaces.Box(-2, 2, (1,))
    max_episode_length = 200
    gravity, seconds = 10.0, 0.05

    def draw(self):
        angle, spin = self.between_minus_one_and_one(2).unbind(dim=1)
        return torch.stack([math.pi * angle, spin], dim=1)

    def observe(self):
        angle, spin = self.state.unbind(dim=1)
        return torch.stack([angle.cos(), angle.sin(), spin], dim=1)

    def move(self, actions):
        (angle, spin), torque = self.state.unbind(dim=1), actions[:, 0]
        from_upright = (angle + math.pi) % (2 * math.pi) - math.pi
        costs = from_upright**2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = (spin + self.seconds * (1.5 * self.gravity * angle.sin() + 3 * torque)).clamp(-8, 8)
        self.state = torch.stack([angle + self.seconds * spin, spin], dim=1)
        return -costs, torch.zeros_like(costs, dtype=torch.bool)
