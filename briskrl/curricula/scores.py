"""Score episodes by their mean absolute advantage, for Prioritized Level Replay."""

from collections.abc import Mapping

import numpy as np

from briskrl.episodes import Episode
from briskrl.rollouts import RolloutStorage


class EpisodeScores:
    def __init__(self, num_envs: int) -> None:
        self.totals = np.zeros(num_envs)  # of |advantage|, in each episode in progress

    def add(self, rollouts: RolloutStorage, ended_at: Mapping[tuple[int, int], Episode]) -> None:
        """Take a rollout after its update, and score the episodes that ended in it."""
        sizes, starts = rollouts.advantages.abs().cpu().numpy(), rollouts.starts.cpu().numpy()
        for column, env in enumerate(rollouts.env_ids):
            if starts[0, column]:
                self.totals[env] = 0
            first = 0
            for step in np.flatnonzero(starts[1:, column]).tolist():
                if episode := ended_at.get((step, column)):
                    total = self.totals[env] + sizes[first : step + 1, column].sum()
                    episode.score = float(total / episode.length)
                self.totals[env], first = 0, step + 1
            self.totals[env] += sizes[first:, column].sum()
