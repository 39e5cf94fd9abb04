"""Tiny environments with known answers. Workers import this module, so it must not import torch."""

import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def vector(*values):
    return np.array(values, np.float32)


class Task(gym.Env):
    """Shows 0 and pays 1, and is truncated after `length` steps. Subclasses change a part."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)
    terminates = False

    def __init__(self, length=5):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.begin()
        return self.observe(), self.info()

    def step(self, action):
        reward = self.pay(action)
        self.steps += 1
        over = self.steps >= self.length
        ends = over and self.terminates, over and not self.terminates
        return self.observe(), reward, *ends, self.info()

    def begin(self):
        pass

    def observe(self):
        return vector(0)

    def pay(self, action):
        return 1.0

    def info(self):
        return {}


class TwoStates(Task):
    """A (0) pays 0, shows B (1) and is truncated. B pays 1 and terminates."""

    def begin(self):
        self.length, self.terminates = 1, bool(self.np_random.integers(2))

    def observe(self):
        return vector(self.terminates or self.steps)

    def pay(self, action):
        return float(self.terminates)


class NameIt(Task):
    """Shows 999 or 1001, and pays for naming which."""

    terminates = True

    def begin(self):
        self.length, self.answer = 1, int(self.np_random.integers(2))

    def observe(self):
        return vector(999 + 2 * self.answer)

    def pay(self, action):
        return float(action == self.answer)


class Remember(NameIt):
    """Shows the answer once, and asks for it five steps later."""

    def begin(self):
        super().begin()
        self.length = 6

    def observe(self):
        return vector(0 if self.steps else 2 * self.answer - 1)

    def pay(self, action):
        return float(self.steps == 5 and action == self.answer)


class ShortOrLong(Task):
    terminates = True

    def begin(self):
        self.length = int(self.np_random.choice([1, 100]))


class Counting(Task):
    """Shows how many steps it has taken."""

    def observe(self):
        return vector(self.steps)


class GlobalNoise(Task):
    """Draws from NumPy's global generator, as older environments do."""

    def observe(self):
        return vector(np.random.rand())


class Strict(Task):
    """Shows samples of any space, refuses an action outside its own, and keeps the others."""

    def __init__(self, observation_space=None, action_space=None, length=5):
        self.observation_space = observation_space or self.observation_space
        self.action_space = action_space or self.action_space
        self.length, self.kept = length, []

    def begin(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))

    def observe(self):
        return self.observation_space.sample()

    def pay(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.kept.append((action, repr(action)))
        return float(self.np_random.random())


class Masked(Task):
    """Has a new mask at each step, given in one of three ways, and refuses illegal actions."""

    def __init__(self, by="info", choices=1400, empty_at=None):
        self.by, self.length, self.empty_at = by, 5, empty_at
        self.action_space = spaces.Discrete(choices)
        if by == "key":
            parts = {"x": self.observation_space, "action_mask": spaces.MultiBinary(choices)}
            self.observation_space = spaces.Dict(parts)
        if by == "method":
            self.action_masks = lambda: self.mask

    def observe(self):
        self.mask = np.zeros(self.action_space.n, np.int8)
        self.mask[self.np_random.integers(self.action_space.n, size=2)] = (
            self.steps != self.empty_at
        )
        return {"x": vector(0), "action_mask": self.mask} if self.by == "key" else vector(0)

    def pay(self, action):
        assert self.mask[action], "illegal action"
        return float(action % 2)

    def info(self):
        return {"action_mask": self.mask} if self.by == "info" else {}


class OddInfos(Task):
    """Every other episode has `sometimes` in one step's info."""

    def begin(self):
        self.is_marked = bool(self.np_random.integers(2))

    def pay(self, action):
        return float(self.is_marked)

    def info(self):
        info = {"text": "hi", "array": np.ones(3), "nothing": None, "handle": sys.stdout}
        info |= {"steps": np.int64(self.steps), "nan": np.nan, "nested": {"x": 2}}
        return info | ({"sometimes": 7} if self.is_marked and self.steps == 2 else {})


class Faulty(Counting):
    """Environment 1 goes wrong on its `at`-th step of training; only once, if given a `marker`."""

    def __init__(self, fault, rank, evaluating, at=100, marker=None):
        self.fault, self.length, self.total, self.marker = fault, 7, 0, marker
        self.at = at if rank == 1 and not evaluating else None
        if fault == "exit in constructor":
            sys.exit()

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.total += 1
        if self.total != self.at or (self.marker and Path(self.marker).exists()):
            return observation, reward, *rest
        if self.marker:
            Path(self.marker).touch()
        if self.fault == "raise":
            raise ValueError("the simulator is on fire")
        if self.fault == "exit":
            sys.exit(0)
        if self.fault == "crash":
            os.kill(os.getpid(), 9)
        if self.fault == "hang":
            time.sleep(1e6)
        wrong = {"nan observation": vector(np.nan), "inf observation": vector(np.inf)}
        observation = (wrong | {"shape": vector(1, 2)}).get(self.fault, observation)
        return observation, np.nan if self.fault == "nan reward" else reward, *rest


class Seasons(Task):
    """Keeps a count of episodes, on which each episode depends, and offers it as its state."""

    episodes = 0

    def begin(self):
        self.episodes += 1
        self.length = 5 + self.episodes % 4

    def observe(self):
        return vector(self.episodes % 10 + self.steps / 10)

    def state_dict(self):
        return {"episodes": self.episodes}

    def load_state_dict(self, state):
        self.episodes = state["episodes"]


class Sleepy(Counting):
    def __init__(self, seconds):
        self.seconds, self.length = seconds, 7

    def pay(self, action):
        time.sleep(self.seconds)
        return float(action)


class Whereabouts(Task):
    """Tells which process it is in."""

    def process(self):
        return os.getpid(), "torch" in sys.modules, os.sched_getaffinity(0)


class Level(Task):
    """Pays its level at each step, however that was set, and succeeds at levels up to `able`."""

    def __init__(self, level=0, able=99, length=4):
        self.level = level
        self.able, self.length = able, length

    def set_curriculum(self, level):
        self.level = level

    def reset(self, *, seed=None, options=None):
        self.level = (options or {}).get("level", self.level)
        return super().reset(seed=seed)

    def pay(self, action):
        return float(self.level)

    def info(self):
        return {"is_success": self.level <= self.able}


class Lottery(Task):
    """A seed fixes the whole episode and whether it is hard. Only the hard ones can fail."""

    def __init__(self, hard=0.1, solved=0.0):
        self.hard, self.solved, self.length = hard, solved, 2
        self.luck = np.random.default_rng(0)

    def begin(self):
        self.is_hard, self.trace = self.np_random.random() < self.hard, []

    def observe(self):
        self.trace.append(self.np_random.random())
        return vector(self.trace[-1])

    def info(self):
        is_lucky = self.solved and self.luck.random() < self.solved
        return {"success": not self.is_hard or is_lucky, "trace": self.trace}

    def pay(self, action):
        return float(not self.is_hard)


class Film(Task):
    """Draws a frame whose brightness is its number."""

    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": 10}

    def __init__(self, render_mode=None, log=None):
        self.render_mode, self.length, self.log = render_mode, 5, log

    def pay(self, action):
        if self.render_mode == "human":
            with open(self.log, "a") as file:
                file.write(f"{os.getpid()}\n")
        return float(action) + self.np_random.random()

    def render(self):
        return np.full((31, 45, 3), 40 * self.steps, np.uint8)


class Three(Counting):
    """Three steps, shown as 0, 1 and 2, and a final observation of 3."""

    def __init__(self):
        self.length = 3

    def info(self):
        return {"steps": self.steps} | ({"early": 1.5} if self.steps == 1 else {})


class Costly(Three):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"cost": 0.0 if result[2] or result[3] else 2.5}


class Aim(gym.Env):
    """One step, which costs the squared distance from 4.5."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(3, 5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return vector(self.np_random.uniform(-1, 1)), {}

    def step(self, action):
        return vector(0), -(float(action[0] - 4.5) ** 2), True, False, {}


class Alternate(gym.Env):
    """Shows nothing for six steps, and pays for each action that differs from the one before."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return vector(0), {}

    def step(self, action):
        self.actions.append(action)
        return vector(0), float(len({*self.actions[-2:]}) == 2), len(self.actions) == 6, False, {}


class Errand(gym.Env):
    """Pays for the action that its mission names. Two missions differ only in their order."""

    MISSIONS = ("put red on blue", "put blue on red", "wait here.")
    observation_space = spaces.Dict(mission=spaces.Text(20), view=spaces.Box(-1, 1, (1,)))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = self.np_random.integers(3)
        self.observation = {"mission": self.MISSIONS[self.answer], "view": vector(0)}
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action == self.answer), True, False, {}


class Ending(gym.Env):
    """Counts its steps. Action 1 terminates it, and the third step truncates it."""

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return vector(0), {}

    def step(self, action):
        self.steps += 1
        return vector(self.steps), 0.0, bool(action), self.steps == 3, {}


def wrapped(**kwargs):
    return gym.Wrapper(Level(**kwargs))


def wants_tuples(sizes):
    assert sizes == [(1, (2, 3)), [4]]
    return Task()
