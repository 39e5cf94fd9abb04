"""Tiny environments and reward models, and datasets written without briskrl."""

from collections import Counter

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from briskrl import RewardModel
from tests.tasks import Ending


class Everything(gym.Env):
    """Has a leaf of each kind, and a mask. A seed and the actions decide an episode."""

    def __init__(self, mask_in="info"):
        self.mask_in = mask_in
        leaves = {
            "box": spaces.Box(-1, 1, (2, 2), np.float32),
            "scalar": spaces.Box(0, 9, (), np.int32),
            "image": spaces.Box(0, 255, (32, 32, 3), np.uint8),
            "nested": spaces.Tuple([spaces.Discrete(5000, start=-3), spaces.MultiBinary(3)]),
            "digits": spaces.MultiDiscrete([3, 4], start=[1, -1]),
            "words": spaces.Text(8, charset="ab "),
        }
        if mask_in == "observation":
            leaves["action_mask"] = spaces.MultiBinary(3)
        self.observation_space = spaces.Dict(leaves)
        push = spaces.Box(-0.5, 0.5, (2,), np.float32)
        self.action_space = spaces.Dict(choice=spaces.Discrete(3, start=1), push=push)

    def show(self):
        self.observation_space.seed(int(self.np_random.integers(1000)))
        observation = self.observation_space.sample()
        mask = np.roll(np.int8([1, 1, 0]), self.np_random.integers(3))
        if self.mask_in == "observation":
            return observation | {"action_mask": mask}, {}
        return observation, {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.terminates = self.np_random.integers(1, 5), self.np_random.random() < 0.7
        return self.show()

    def step(self, action):
        assert self.action_space.contains(action)
        self.left -= 1
        observation, info = self.show()
        ends = not self.left and self.terminates, not (self.left or self.terminates)
        return observation, float(action["choice"] + action["push"][0]), *map(bool, ends), info


class Ledge(gym.Env):
    """Shows noise, and pays 1 a step for 30 steps. Action 0 of 8 ends the episode."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(8)

    def show(self):
        return self.np_random.uniform(-1, 1, 1).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        self.steps += 1
        return self.show(), 1.0, bool(action == 0), self.steps == 30, {}


class Paid(Ending):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1.0, *rest


class Walk(gym.Env):
    """Takes three steps of -1 or 1. Success is to end on the side that `side` shows."""

    terminates = True

    observation_space = spaces.Dict(
        place=spaces.Box(-3, 3, (1,)), side=spaces.Discrete(2), steps=spaces.Discrete(4)
    )
    action_space = spaces.Discrete(2)

    def show(self):
        return {"place": np.float32([self.place]), "side": self.side, "steps": self.steps}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps, self.side = 0, 0, int(self.np_random.integers(2))
        return self.show(), {}

    def step(self, action):
        self.place, self.steps = self.place + 2 * int(action) - 1, self.steps + 1
        info = {"success": self.place == 6 * self.side - 3}
        is_over = self.steps == 3
        return self.show(), 0.0, is_over and self.terminates, is_over, info


class TimedWalk(Walk):
    terminates = False


class Chain(gym.Env):
    """Pays only for 19 right choices in a row. Any wrong one leads back to the start."""

    observation_space, action_space = spaces.Discrete(20), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.steps = 0
        return 0, {}

    def step(self, action):
        self.place = self.place + 1 if action == self.place**2 % 7 % 3 else 0
        self.steps += 1
        return self.place, float(self.place == 19), self.place == 19, self.steps == 24, {}


class Formula(RewardModel):
    """Its reward depends on every part of a step, and on how often it has been updated."""

    def __init__(self, factor=1.0):
        super().__init__()
        self.factor, self.seen = factor, []
        self.register_buffer("updates", torch.zeros(()))

    def forward(self, experience):
        before, after = experience.observations["vector"], experience.next_observations["vector"]
        terms = before[:, 0] + 10 * after[:, 0] + 100 * experience.actions[:, 0]
        return self.factor * (terms + 1000 * experience.terminated + self.updates)

    def update(self, experience):
        self.updates += 1
        self.seen.append(experience.size)


class PlainCounts(RewardModel):
    """As one would first write it: with a dict, a helper, and an optimiser that it steps."""

    def __init__(self):
        super().__init__()
        self.counts, self.total, self.line = Counter(), 0, torch.nn.Linear(1, 1)
        self.moments = gym.wrappers.utils.RunningMeanStd()
        self.own = torch.optim.Adam(self.line.parameters(), 0.1)

    def cells(self, experience):
        return experience.next_observations["vector"][:, 0].mul(20).round().tolist()

    def forward(self, experience):
        shares = [self.counts[cell] / (1 + self.total) for cell in self.cells(experience)]
        return self.line(torch.tensor(shares)[:, None])[:, 0] + float(self.moments.mean)

    def update(self, experience):
        self.counts.update(self.cells(experience))
        self.total += experience.size
        self.moments.update(experience.actions[:, 0].numpy())
        self.own.zero_grad()
        (self(experience) - self.generator.random()).square().mean().backward()
        self.own.step()


def demonstrate(path, env, choose, episodes=10, leave_out=()):
    """Save episodes with a row for each step. `choose` gets all observations of the episode."""
    names = "observations", "actions", "next_observations", "rewards", "terminations", "truncations"
    rows = []
    for seed in range(episodes):
        seen, is_over = [env.reset(seed=seed)[0]], False
        while not is_over:
            action = choose(seen)
            observation, reward, terminated, truncated, _ = env.step(action)
            rows.append((seen[-1], action, observation, reward, terminated, truncated))
            seen, is_over = [*seen, observation], terminated or truncated
    arrays = {}
    for name, column in zip(names, zip(*rows, strict=True), strict=True):
        if name not in leave_out and isinstance(column[0], dict):
            arrays |= {f"{name}/{key}": [each[key] for each in column] for key in column[0]}
        elif name not in leave_out:
            arrays[name] = column
    np.savez(path, **arrays)
    return {"path": str(path)}
