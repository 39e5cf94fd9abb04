"""A sampler that fills the rollout from a dataset, and steps no environment."""

import numpy as np
import torch

from briskrl.datasets.dataset import Dataset
from briskrl.episodes import Episode
from briskrl.interfaces import Actor
from briskrl.rollouts import RolloutStorage
from briskrl.state import State


class DatasetSampler:
    """See `Sampler`. Each step is drawn on its own; with memory, each column goes through episodes.

    Args:
        rows: the dataset's steps that it may draw, in order.
    """

    def __init__(
        self,
        dataset: Dataset,
        rows: np.ndarray,
        rollouts: RolloutStorage,
        generator: np.random.Generator,
    ) -> None:
        self._dataset, self._rows = dataset, rows
        self._rollouts, self._generator = rollouts, generator
        self.ended_at: dict[tuple[int, int], Episode] = {}
        rollouts.extras.withhold("a dataset has no infos")
        self.env_seconds = 0.0
        self.metrics: dict[str, float] = {}
        # The stretches of neighbouring rows, and what each column has left of its own.
        breaks = np.flatnonzero(np.diff(rows) != 1) + 1
        self._firsts, self._ends = rows[np.r_[0, breaks]], rows[np.r_[breaks - 1, -1]] + 1
        self._left = np.zeros((rollouts.num_envs, 2), np.int64)

    def collect(self, actor: Actor) -> list[Episode]:
        rollouts, dataset = self._rollouts, self._dataset
        shape = rollouts.steps + 1, rollouts.num_envs
        if rollouts.states.numel():
            rollouts.states[0] = rollouts.states[-1]
            rows = np.stack([self._follow(column) for column in range(shape[1])], axis=1)
            starts = np.isin(rows, self._firsts)
        else:
            rows, starts = self._generator.choice(self._rows, shape), np.ones(shape, bool)
        for name, field in dataset.observations.items():
            rollouts.observations[name].copy_(torch.from_numpy(field[rows]))
        rollouts.starts.copy_(torch.from_numpy(starts))
        for stored, column in (
            (rollouts.actions, dataset.actions),
            (rollouts.rewards, dataset.rewards),
        ):
            if column is not None:
                stored.copy_(torch.from_numpy(column[rows[:-1]]))
        cut = np.flatnonzero(starts[1:])
        after = {name: x[rows[:-1].ravel()[cut] + 1] for name, x in dataset.observations.items()}
        rollouts.store_last_observations(cut, after)
        return []

    def _follow(self, column: int) -> np.ndarray:
        """Return a column's next rows, and one more, with which the following rollout begins."""
        (row, end), wanted = self._left[column].tolist(), self._rollouts.steps + 1
        rows: list[int] = []
        while len(rows) < wanted:
            if row == end:
                is_first = not end
                chosen = self._generator.integers(len(self._firsts))
                row, end = self._firsts.item(chosen), self._ends.item(chosen)
                if is_first:  # shorten it, or columns with equally long episodes would stay in step
                    end = int(self._generator.integers(row, end)) + 1
            count = min(end - row, wanted - len(rows))
            rows += range(row, row + count)
            row += count
        self._left[column] = row - 1, end
        return np.array(rows)

    def actions_of(self, episode: Episode) -> None:
        pass

    def start(self) -> None:
        """No environment plays, so there is nothing to start, restart, redraw or close."""

    restart = redraw_tasks = close = start

    def state_dict(self) -> State:
        return {
            "generator": self._generator.bit_generator.state,
            "left": self._left,
            "states": self._rollouts.states[-1],
        }

    def load_state_dict(self, state: State) -> None:
        self._generator.bit_generator.state = state["generator"]
        self._left[:] = state["left"]
        self._rollouts.states[-1] = state["states"]
