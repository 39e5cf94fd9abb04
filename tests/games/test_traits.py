"""What is found out about a game by playing it, and what many agents cost."""

import tracemalloc

import numpy as np
import pyspiel
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

from briskrl import load_policy
from briskrl.envs.games.env import GameAsEnv, GameOptions


class Crowd(ParallelEnv):
    """A few steps, each paid by `pay`, from the actions, a random number and whether it is last."""

    def __init__(self, count, pay):
        self.possible_agents, self.pay = [f"agent_{n}" for n in range(count)], pay
        self.box, self.choice = spaces.Box(0, 9, (4,)), spaces.Discrete(2)

    def observation_space(self, agent):
        return self.box

    def action_space(self, agent):
        return self.choice

    def reset(self, seed=None, options=None):
        self.random, self.agents = np.random.default_rng(seed), list(self.possible_agents)
        self.left = self.random.integers(2, 9)
        return dict.fromkeys(self.agents, np.zeros(4, np.float32)), {}

    def step(self, actions):
        self.left -= 1
        agents, is_over = self.agents, self.left == 0
        paid = self.pay(np.array(list(actions.values())), self.random.random(), is_over)
        self.agents = [] if is_over else agents
        seen = dict.fromkeys(agents, np.full(4, self.left, np.float32))
        flags = dict.fromkeys(agents, is_over), dict.fromkeys(agents, False)
        return seen, dict(zip(agents, paid, strict=True)), *flags, {}


def winner(actions, luck, is_over):
    return is_over * (np.arange(len(actions)) == int(luck * len(actions)))


@pytest.mark.parametrize(
    ("count", "pay", "is_competitive"),
    [
        (2, lambda *step: winner(*step) + 0.05, True),
        (2, lambda *step: winner(*step) + 5.0, True),
        (2, lambda *step: winner(*step) - 0.05 * step[0], True),
        (4, lambda *step: winner(*step) - 0.01, True),
        (4, lambda _, luck, __: (luck > 0.7) * np.array([10, 10, 10, -10]), True),
        (2, lambda *step: winner(*step) * (step[1] % 0.5 < 0.225), True),  # often a draw
        (2, lambda actions, *_: actions * 1.0, False),
        (9, lambda actions, *_: actions * 1.0, False),
        (3, lambda actions, *_: actions.sum() - 0.5 * actions, False),
        (2, lambda *_: [-1.0, -1.0], False),
    ],
)
def test_a_game_is_competitive_if_its_players_gain_at_each_others_expense(
    count, pay, is_competitive
):
    assert GameAsEnv(Crowd(count, pay), GameOptions()).traits().is_competitive == is_competitive


def test_a_seed_decides_a_game_that_samples_its_own_chance():
    first, second = (GameAsEnv(pyspiel.load_game("negotiation"), GameOptions()) for _ in range(2))
    seen = [first.reset(seed=seed)[0].tobytes() for seed in (1, 2, 1)]
    assert seen[0] != seen[1] == second.reset(seed=2)[0].tobytes() and seen[0] == seen[2]


@pytest.mark.slow
def test_memory_is_linear_in_the_agents(fit):
    def peak(count):
        tracemalloc.start()
        try:
            sizes = {"num_envs": 1, "rollout_steps": 8, "num_frames": 1, "num_minibatches": 1}
            run = fit(env=lambda: Crowd(count, winner), backend="torch", hidden_size=4, **sizes)
            return tracemalloc.get_traced_memory()[1], run["dir"]
        finally:
            tracemalloc.stop()

    peak(2)
    (few, _), (many, folder) = peak(70), peak(280)
    assert many < 5 * few
    policy = load_policy(folder)
    assert len({policy.value(np.zeros(4), agent=f"agent_{n}") for n in (0, 1, 256)}) == 3
