"""The base class of every algorithm. examples/reinforce.py adds one."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
import torch

from briskrl.agents import Agent
from briskrl.backends.contract import BackendInfo
from briskrl.backends.torch_actor import TorchActor
from briskrl.interfaces import Actor
from briskrl.rollouts import RolloutStorage
from briskrl.state import State


def split_owed(steps: float) -> tuple[int, float]:
    """Return the whole gradient steps that are due at a rate per frame, and the rest."""
    whole = math.floor(steps + 1e-9)
    return whole, steps - whole


class Learner(ABC):
    """Improves an agent, from one rollout at a time. It does not know how they were collected.

    The run saves the agent and the optimiser. Any other state belongs in `state_dict`.
    """

    checkpoint_key = "learner"
    # What it can do. A feature that needs more is refused before the run starts.
    corrects_lag = False  # it may be given rollouts that older weights played
    averages_over_ranks = False  # it keeps the ranks' weights equal, under torchrun
    computes_advantages = False  # `update` fills `rollouts.advantages`
    sets_mode = False  # it calls the agent's `train` and `eval` itself
    # For rollouts of a few steps: how many frames of them make a round. Signals, schedules,
    # `on_update`, the curriculum and reports come between rounds. If 0, each rollout is a round.
    frames_per_round = 0

    def __init__(
        self, agent: Agent, optimizer: torch.optim.Optimizer, rollouts: RolloutStorage
    ) -> None:
        self.agent, self.optimizer, self.rollouts = agent, optimizer, rollouts
        self._first_rates = np.array([float(group["lr"]) for group in optimizer.param_groups])

    @cached_property
    def actor(self) -> Actor:
        """What the sampler acts with. It is first asked for after the callbacks' `on_start`."""
        return TorchActor(self.agent, self.rollouts)

    @property
    def backend_info(self) -> BackendInfo:
        return BackendInfo("torch", "the learner is your own", torch.get_num_threads())

    def start(self) -> None:  # noqa: B027 (optional)
        """Called as a new run begins, and not on a resume. It is the time to copy the agent.

        Any `load_path` is loaded, the normaliser has its first statistics, and all ranks agree.
        """

    def prepare(self, rollouts: RolloutStorage) -> None:  # noqa: B027 (optional)
        """Complete a rollout that has just been collected, before callbacks see it."""

    @abstractmethod
    def update(self, rollouts: RolloutStorage) -> dict[str, float]:
        """Learn from the rollout, and return the statistics that are logged as `loss/<name>`."""

    def end_round(self) -> dict[str, float]:
        """Return any statistics that it has gathered over the round's updates, as `update` does."""
        return {}

    def present_metrics(self) -> dict[str, float]:
        """Return numbers that describe its present state, under their full names."""
        return {}

    def hyperparameters(self) -> dict[str, float]:
        """Return the present values of those that schedules and `steer.yaml` may set."""
        return {"learning_rate": float(self.optimizer.param_groups[0]["lr"])}

    def set_hyperparameter(self, name: str, value: float) -> None:
        """Set the attribute of that name. Every parameter group's rate keeps its proportion."""
        if name != "learning_rate":
            setattr(self, name, value)
            return
        first, *others = self.optimizer.param_groups
        first["lr"] = value
        if self._first_rates[0]:
            for group, rate in zip(others, self._first_rates[1:], strict=True):
                group["lr"] = value * float(rate / self._first_rates[0])

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:  # noqa: B027 (optional)
        pass
