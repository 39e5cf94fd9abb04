"""An episode is its seed and its actions. That record resumes it, replays it and reports it."""

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from briskrl.seeding import training_seed

SUCCESS_KEYS = ("success", "is_success")


class Ticket(NamedTuple):
    """What an environment needs in order to start an episode."""

    seed: int | None


@dataclass
class Episode:
    """A finished episode. `info` holds each key's last value in it."""

    seed: int | None
    return_: float
    length: int
    success: bool | None
    info: dict[str, Any]
    finished: bool = True  # false if evaluation stopped it at `eval_steps`

    def __getitem__(self, name: str) -> Any:
        """Allow `episode["return"]`, which cannot be written as an attribute."""
        return getattr(self, "return_" if name == "return" else name)


def success_of(info: dict[str, Any]) -> bool | None:
    for key in SUCCESS_KEYS:
        if info.get(key) is not None:
            return bool(np.all(info[key]))
    return None


class Dealer:
    """Deals each environment the ticket for its next episode.

    Args:
        seeded: whether every episode gets a seed, or only an environment's first.
    """

    def __init__(self, run_seed: int, rank: int, num_envs: int, seeded: bool) -> None:
        self.run_seed, self.rank, self.seeded = run_seed, rank, seeded
        self._dealt = [0] * num_envs

    def deal(self, env: int, first: bool = False) -> Ticket:
        self._dealt[env] += 1
        if not (self.seeded or first):
            return Ticket(None)
        return Ticket(training_seed(self.run_seed, self.rank, env, self._dealt[env]))

    def state_dict(self) -> dict[str, Any]:
        return {"dealt": self._dealt}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._dealt = state["dealt"]


class ActionHistory:
    """The latest rollouts' actions, as far back as the episodes in progress reach."""

    LONGEST = 100_000  # steps of one episode that a resume will repeat

    def __init__(self) -> None:
        self._rollouts: deque[np.ndarray] = deque()
        self._steps = 0

    def add(self, actions: np.ndarray, lengths: np.ndarray) -> None:
        """Append (steps, envs, width), given each episode's length at the end of them."""
        self._rollouts.append(actions.copy())
        self._steps += len(actions)
        needed = lengths[lengths <= self.LONGEST].max(initial=0)
        while len(self._rollouts) > 1 and self._steps - len(self._rollouts[0]) >= needed:
            self._steps -= len(self._rollouts.popleft())

    def recent(self, lengths: np.ndarray) -> np.ndarray | None:
        """Return (steps, envs, width), with enough steps for each episode that is not too long."""
        if not self._rollouts:
            return None
        needed = lengths[lengths <= self.LONGEST].max(initial=0)
        return np.concatenate(self._rollouts)[max(0, self._steps - needed) :]
