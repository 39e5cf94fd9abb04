"""Tiny games with known answers."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Ledger:
    """Agents join late, sit out and leave early at random, and anyone may be paid at any step.

    An observation is (game, step, seat), and names a move. `moves` says what became of each.
    """

    moves: ClassVar[dict] = {}
    possible_agents: ClassVar = ["a_0", "a_1", "a_2"]
    metadata: ClassVar = {"name": "ledger"}

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (3,))

    def action_space(self, agent):
        return spaces.Discrete(3, start=5)

    def state(self):
        return np.array([self.game, self.steps], np.float32)

    def begin(self, seed):
        self.generator = np.random.default_rng(seed)
        self.game, self.steps, self.last = int(self.generator.integers(2**24)), 0, {}
        self.agents, self.waiting = self.possible_agents[:2], self.possible_agents[2:]

    def seen(self, agent):
        return np.array([self.game, self.steps, int(agent[-1])], np.float32)

    def info(self, agent):
        return {"action_mask": np.arange(3) != (self.steps + int(agent[-1])) % 3}

    def note(self, agent, action):
        assert self.info(agent)["action_mask"][action - 5]
        name = tuple(self.seen(agent).tolist())
        if agent in self.last:
            self.last[agent]["next"] = name
        move = {"action": action - 5, "reward": 0, "end": None, "is_first": agent not in self.last}
        self.last[agent] = self.moves[name] = move

    def pay(self, agent):
        reward = int(self.generator.integers(4))
        if agent in self.last:
            self.last[agent]["reward"] += reward
        return reward

    def draw_ends(self):
        kinds = {each: self.generator.choice([0, 1, 2], p=[0.8, 0.1, 0.1]) for each in self.agents}
        for agent in self.last.keys() & {each for each in kinds if kinds[each]}:
            end = "terminated" if kinds[agent] == 1 else "truncated"
            self.last[agent] |= {"end": end, "next": tuple(self.seen(agent).tolist())}
        return ({each: kind == wanted for each, kind in kinds.items()} for wanted in (1, 2))


class TurnLedger(Ledger, AECEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self.select()

    def select(self):
        self.infos = {each: self.info(each) for each in self.agents}
        self.agent_selection = self.agents[self.generator.integers(len(self.agents))]

    def observe(self, agent):
        return self.seen(agent)

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self.note(agent, action)
        self.steps += 1
        self._cumulative_rewards[agent] = 0
        if self.waiting and self.generator.random() < 0.4:
            self.agents.append(self.waiting.pop())
            self._cumulative_rewards[self.agents[-1]] = 0
        self.rewards = {each: self.pay(each) for each in self.agents}
        self._accumulate_rewards()
        self.terminations, self.truncations = self.draw_ends()
        self.infos = {each: self.info(each) for each in self.agents}
        going = [x for x in self.agents if not (self.terminations[x] or self.truncations[x])]
        self.agent_selection = going[self.generator.integers(len(going))] if going else agent
        self._deads_step_first()


class ParallelLedger(Ledger, ParallelEnv):
    """It also pays agents that have left."""

    def reset(self, seed=None, options=None):
        self.begin(seed)
        return self.shown(self.agents)

    def shown(self, agents):
        return {each: self.seen(each) for each in agents}, {x: self.info(x) for x in agents}

    def step(self, actions):
        for agent, action in actions.items():
            self.note(agent, action)
        self.steps += 1
        rewards = {each: self.pay(each) for each in self.possible_agents}
        terminations, truncations = self.draw_ends()
        leaving = [each for each in self.agents if terminations[each] or truncations[each]]
        self.agents = [each for each in self.agents if each not in leaving]
        if self.agents and self.waiting and self.generator.random() < 0.4:
            self.agents.append(self.waiting.pop())
        present = [each for each in self.agents if self.generator.random() < 0.7]
        observations, infos = self.shown(present + leaving)
        return observations, rewards, terminations, truncations, infos


class Nim(AECEnv):
    """Take one or two. Whoever takes the last wins, so a multiple of 3 is lost for the mover."""

    possible_agents: ClassVar = ["first", "second"]
    metadata: ClassVar = {"name": "nim"}

    def __init__(self, pile=7, render_mode=None):
        self.start, self.render_mode = pile, render_mode

    def set_curriculum(self, pile):
        self.start = pile

    def observation_space(self, agent):
        return spaces.Dict(pile=spaces.Discrete(12), action_mask=spaces.MultiBinary(2))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.pile, self.agents, self.agent_selection = self.start, ["first", "second"], "first"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self.infos = {each: {} for each in self.agents}

    def observe(self, agent):
        is_mover = agent == self.agent_selection
        return {
            "pile": self.pile,
            "action_mask": np.int8([self.pile > 0, self.pile > 1]) * is_mover,
        }

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        self.pile -= int(action) + 1
        assert self.pile >= 0
        self.agent_selection = other = "second" if agent == "first" else "first"
        if not self.pile:
            self._cumulative_rewards = self.rewards = {agent: 1, other: -1}
            self.rewards, self.terminations = dict(self.rewards), dict.fromkeys(self.agents, True)

    def render(self):
        return np.full((8, 8, 3), 20 * self.pile, np.uint8)


def perfect_nim(observation):
    return max(0, observation["pile"] % 3 - 1)


class Signal(ParallelEnv):
    """Two steps: the speaker sees a bit and says something; the listener hears it, and guesses."""

    possible_agents: ClassVar = ["speaker_0", "listener_0"]

    def observation_space(self, agent):
        return spaces.Discrete(2) if agent == "speaker_0" else spaces.Box(0, 1, (3,))

    def action_space(self, agent):
        return spaces.Discrete(3) if agent == "speaker_0" else spaces.Box(-1, 1, (1,))

    def state(self):
        return np.float32([self.bit])

    def reset(self, seed=None, options=None):
        self.bit, self.agents = int(np.random.default_rng(seed).integers(2)), ["speaker_0"]
        return {"speaker_0": self.bit}, {}

    def step(self, actions):
        if "speaker_0" in actions:  # it then leaves the list, with no flag
            self.agents = ["listener_0"]
            return {"listener_0": np.float32(np.arange(3) == actions["speaker_0"])}, {}, {}, {}, {}
        is_right = (actions["listener_0"][0] > 0) == self.bit
        self.agents, everyone = [], self.possible_agents
        infos = {each: {"success": is_right} for each in everyone}
        return (
            {},
            dict.fromkeys(everyone, float(is_right)),
            dict.fromkeys(everyone, True),
            {},
            infos,
        )


class Recall(AECEnv):
    """Each of two agents sees a bit of its own at its first turn, and repeats it at its second."""

    possible_agents: ClassVar = [0, 1]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.bits, self.turn = np.random.default_rng(seed).integers(2, size=2), 0
        self.agents, self.agent_selection, self.infos = [0, 1], 0, {0: {}, 1: {}}
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")

    def observe(self, agent):
        return np.float32([(2 * self.bits[agent] - 1) * (self.turn < 2)])

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent] = float(self.turn >= 2 and action == self.bits[agent])
        self.turn, self.agent_selection = self.turn + 1, 1 - agent
        self.terminations = dict.fromkeys(self.agents, self.turn == 4)
