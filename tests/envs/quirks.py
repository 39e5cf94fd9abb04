"""Environments that behave as real ones do. Workers import this module, so it needs no torch."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.tasks import Task, vector


class LatePay(Task):
    """Pays nothing for a long time, and then 10 for action 1 or 8 for action 0."""

    terminates = True

    def __init__(self, length=400):
        self.length = length

    def observe(self):
        return vector(self.steps == self.length - 1)

    def pay(self, action):
        return 8.0 + 2 * action if self.steps == self.length - 1 else 0.0


class Target(Task):
    """One step, whose best action lies three quarters of the way up the bounds."""

    terminates, length = True, 1

    def __init__(self, low, high):
        self.action_space = spaces.Box(low, high, (1,))
        self.best = low + 0.75 * (high - low)

    def pay(self, action):
        return -abs(float(action[0]) - self.best)


class Cue(Task):
    """One step, which pays `prize` for naming which of two observations it shows."""

    terminates, length = True, 1
    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, low=0.0, high=1.0, prize=1.0):
        self.values, self.prize = (low, high), prize

    def begin(self):
        self.cue = int(self.np_random.integers(2))

    def observe(self):
        return np.array([self.values[self.cue]])

    def pay(self, action):
        return self.prize * (action == self.cue)


class Days(Task):
    """Each reset takes the next of ten days, and day d pays d."""

    terminates, length, day = True, 1, -1

    def __init__(self):
        pass

    def begin(self):
        self.day = (self.day + 1) % 10

    def pay(self, action):
        return float(self.day)


class OnlyOne(Task):
    is_open = False

    def __init__(self):
        if OnlyOne.is_open:
            raise RuntimeError("the licence is in use")
        OnlyOne.is_open, self.length = True, 50

    def close(self):
        OnlyOne.is_open = False


class OneWorld(gym.Env):
    """Every instance drives the same clock, and an episode ends when that shows 50."""

    observation_space, action_space, clock = spaces.Box(0, 99, (1,)), spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        OneWorld.clock = 0
        return vector(0), {}

    def step(self, action):
        OneWorld.clock += 1
        return vector(OneWorld.clock), 1.0, OneWorld.clock >= 50, False, {}


class Lives(Task):
    """A game of 12 steps that pay 5, in which a life is lost at every fourth."""

    terminates = True

    def __init__(self):
        self.length = 12

    def pay(self, action):
        return 5.0


class EndsAtEachLife(gym.Wrapper):
    was_real_done = True

    def reset(self, **keywords):
        return self.env.reset(**keywords) if self.was_real_done else (vector(0), {})

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.was_real_done = terminated
        return observation, np.sign(reward), self.unwrapped.steps % 4 == 0, truncated, info


def monitored_lives():
    return EndsAtEachLife(gym.wrappers.RecordEpisodeStatistics(Lives()))


class Spelt(Task):
    """Passes what it returns through functions, by the names of the values."""

    terminates = True

    def __init__(self, **spellings):
        self.length, self.spellings = 3, spellings

    def spell(self, **values):
        return tuple(self.spellings.get(name, lambda x: x)(each) for name, each in values.items())

    def observe(self):
        return vector(self.steps)

    def reset(self, **keywords):
        observation, info = super().reset(**keywords)
        return self.spell(observation=observation, info=info)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return self.spell(
            observation=observation, reward=reward, flag=terminated, truncated=truncated, info=info
        )


class OldStyle(gym.Env):
    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def reset(self):
        self.steps, self.length = 0, self.np_random.integers(3, 6)
        return vector(0)

    def step(self, action):
        self.steps += 1
        return vector(self.steps), 1.0, self.steps == self.length, {}


class HalfOld(OldStyle):
    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        return super().reset()


class Midway(Task):
    """Succeeds at step 2 of 3 only."""

    def __init__(self):
        self.length = 3

    def info(self):
        return {"success": self.steps == 2}


class Residue(Task):
    """Starts each episode where a counter that no reset clears has got to."""

    total = 0

    def observe(self):
        return vector(self.total % 7)

    def pay(self, action):
        self.total += 1
        return float(action)
