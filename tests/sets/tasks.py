"""Tiny tasks whose observations are sets and graphs. The best return of each is 1."""

import gymnasium
import numpy as np
from gymnasium import spaces

NUMBER = spaces.Box(-10, 10, (1,))
JOB = spaces.Dict(size=spaces.Box(0, 1, (2,)), kind=spaces.Discrete(3, start=1))
MIXED = spaces.Dict(
    clock=spaces.Box(0, 1, (2,)),
    jobs=spaces.Sequence(JOB),
    net=spaces.Graph(spaces.Box(-1, 1, (3,)), spaces.Discrete(2)),
)


class OneStep(gymnasium.Env):
    """`pose` returns an observation and the right action."""

    def __init__(self, fewest=2, most=6):
        self.fewest, self.most = fewest, most

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(self.fewest, self.most + 1)
        self.observation, self.answer = self.pose(self.np_random, count)
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action == self.answer), True, False, {}


class Contains(OneStep):
    """Is the wanted symbol in the set?"""

    observation_space = spaces.Dict(
        symbols=spaces.Sequence(spaces.Discrete(6)), wanted=spaces.Discrete(6)
    )
    action_space = spaces.Discrete(2)

    def pose(self, generator, count):
        symbols, wanted = generator.integers(6, size=count), generator.integers(6)
        return {"symbols": tuple(symbols), "wanted": wanted}, wanted in symbols


class Largest(OneStep):
    """Pick the largest number."""

    observation_space = spaces.Sequence(NUMBER)

    def __init__(self, fewest=2, most=6):
        super().__init__(fewest, most)
        self.action_space = spaces.Discrete(most)

    def pose(self, generator, count):
        numbers = generator.choice(np.linspace(-5, 5, 41, dtype="f4"), (count, 1), replace=False)
        return tuple(numbers), numbers.argmax()


class SecondLargest(Largest):
    """The largest is illegal."""

    def pose(self, generator, count):
        numbers, self.largest = super().pose(generator, count)
        return numbers, np.argsort(np.ravel(numbers))[-2]

    def action_masks(self):
        places = np.arange(self.most)
        return (places < len(self.observation)) & (places != self.largest)

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


class TwoHops(Largest):
    """In a directed ring, pick the node two edges after the marked one. Only the edges tell."""

    observation_space = spaces.Graph(spaces.Discrete(2), None)

    def __init__(self, fewest=5, most=8):
        super().__init__(fewest, most)

    def pose(self, generator, count):
        ring = generator.permutation(count)
        links = generator.permutation(np.stack([ring, np.roll(ring, -1)], axis=1))
        return spaces.GraphInstance((np.arange(count) == ring[0]) * 1, None, links), ring[2]


class Queue(gymnasium.Env):
    """Jobs come and go. In one step of the episode with `flood_seed`, there are 20 more."""

    observation_space = MIXED

    def __init__(self, actions="discrete", flood_seed=-1):
        self.flood_seed = flood_seed
        self.action_space = spaces.Box(-1, 1, (2,)) if actions == "box" else spaces.Discrete(99)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.is_flooded = 0, seed == self.flood_seed
        return self.observe(), {}

    def observe(self):
        draw = self.np_random
        has_flood = self.is_flooded and self.steps == 5
        jobs = [
            {"size": draw.random(2, "f4"), "kind": draw.integers(1, 4)}
            for _ in range(draw.integers(4) + 20 * has_flood)
        ]
        nodes, edges = draw.integers(1, 5), draw.integers(4)
        net = spaces.GraphInstance(
            draw.uniform(-1, 1, (nodes, 3)).astype("f4"),
            draw.integers(2, size=edges) if edges else None,
            draw.integers(nodes, size=(edges, 2)) if edges else None,
        )
        self.jobs = jobs
        return {"clock": draw.random(2, "f4"), "jobs": tuple(jobs), "net": net}

    def step(self, action):
        self.steps += 1
        reward = float(np.sum(action)) / 10 + len(self.jobs)
        return self.observe(), reward, False, self.steps == 11, {}


def observations_of(env, count, seed=0):
    return [env.reset(seed=seed + number)[0] for number in range(count)]
