"""Keep an agent's normalisers up to date, from what has come into a replay buffer."""

import numpy as np
import torch

from briskrl.agents import Agent
from briskrl.distributed import ProcessGroup
from briskrl.networks.normalizers import merge_observations, normalizers_of
from briskrl.replay.buffer import ReplayBuffer
from briskrl.state import State


class NormalizerFeed:
    """The ring holds raw values, and each batch is normalised by the statistics of its time."""

    def __init__(self, buffer: ReplayBuffer, group: ProcessGroup) -> None:
        self._buffer, self._group = buffer, group
        self._seen = buffer.ring.heads.copy()
        self._returns = np.zeros(len(self._seen))  # of each episode in progress, discounted

    def merge_into(self, agent: Agent) -> None:
        ring, hindsight = self._buffer.ring, self._buffer.hindsight
        if normalizers_of(agent) or agent.reward_normalizer:
            positions, envs = ring.between(np.maximum(self._seen, ring.oldest), ring.heads)
            rows = ring.rows(positions, envs)
            is_step = ring.get("is_step", rows)
            rows, envs = rows[is_step], envs[is_step]

        def read(name: str) -> np.ndarray:
            field = ring.get(name, rows)
            if hindsight and name == "vector":
                return np.concatenate([field, hindsight.as_goals(field)])
            return field

        merge_observations(agent, read, self._group)
        if scale := agent.reward_normalizer:
            scale.merge(self._discounted(rows, envs).to(scale.mean), self._group)
        self._seen[:] = ring.heads

    def _discounted(self, rows: np.ndarray, envs: np.ndarray) -> torch.Tensor:
        ring, gamma, sums = self._buffer.ring, self._buffer.reader.gamma, []
        steps = envs, ring.get("rewards", rows), ring.get("starts", rows)
        for env, reward, is_first in zip(*(each.tolist() for each in steps), strict=True):
            self._returns[env] = reward + (0 if is_first else gamma * self._returns[env])
            sums.append(self._returns[env])
        return torch.tensor(sums, dtype=torch.float64)

    def state_dict(self) -> State:
        return {"seen": self._seen, "returns": self._returns}

    def load_state_dict(self, state: State) -> None:
        self._seen[:], self._returns[:] = state["seen"], state["returns"]
