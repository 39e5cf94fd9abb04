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
            positions, rows, envs = positions[is_step], rows[is_step], envs[is_step]

        def read(name: str) -> np.ndarray:
            field = ring.get(name, rows)
            if hindsight and name == "vector":
                return np.concatenate([field, hindsight.as_goals(field)])
            return field

        merge_observations(agent, read, self._group)
        if scale := agent.reward_normalizer:
            returns = self._discounted(
                rows, ring.rows(positions + 1, envs), envs, scale.spans_time_limits
            )
            scale.merge(returns.to(scale.mean), self._group)
        self._seen[:] = ring.heads

    def _discounted(
        self, rows: np.ndarray, next_rows: np.ndarray, envs: np.ndarray, spans_time_limits: bool
    ) -> torch.Tensor:
        ring, gamma, sums = self._buffer.ring, self._buffer.reader.gamma, []
        columns = (
            ring.get("rewards", rows),
            ring.get("starts", rows),
            ring.get("is_terminal", next_rows),
        )
        steps = zip(envs.tolist(), *(each.tolist() for each in columns), strict=True)
        for env, reward, is_first, terminates in steps:
            if is_first and not spans_time_limits:
                self._returns[env] = 0
            sums.append(reward + gamma * self._returns[env])
            self._returns[env] = 0 if terminates else sums[-1]
        return torch.tensor(sums, dtype=torch.float64)

    def state_dict(self) -> State:
        return {"seen": self._seen, "returns": self._returns}

    def load_state_dict(self, state: State) -> None:
        self._seen[:], self._returns[:] = state["seen"], state["returns"]
