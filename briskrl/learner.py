"""The base classes of learners. examples/pqn.py and examples/reinforce.py each add one."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from briskrl.agents import Agent
from briskrl.backends.contract import Backend, BackendInfo, Loss
from briskrl.backends.engine import Engine
from briskrl.backends.torch_actor import TorchActor
from briskrl.distributed import ProcessGroup
from briskrl.errors import UserError, require_finite_statistics
from briskrl.interfaces import Actor
from briskrl.networks.normalizers import merge_observations
from briskrl.policies import Parts
from briskrl.rollouts import Batch, RolloutStorage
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
    takes_decay = False  # `schedule.learning_rate=auto` may decay its rate, if its algorithm's does
    sets_mode = False  # it calls the agent's `train` and `eval` itself
    # For rollouts of a few steps: how many frames of them make a round. Signals, schedules,
    # `on_update`, the curriculum and reports come between rounds. If 0, each rollout is a round.
    frames_per_round = 0
    engine: Engine | None = None  # `Parts.engine`, if it acts and learns through that
    replay_buffer: object = None  # one of briskrl's is saved beside the checkpoints

    def __init__(
        self, agent: Agent, optimizer: torch.optim.Optimizer, rollouts: RolloutStorage
    ) -> None:
        self.agent, self.optimizer, self.rollouts = agent, optimizer, rollouts
        self._first_rates = np.array([float(group["lr"]) for group in optimizer.param_groups])

    @cached_property
    def actor(self) -> Actor:
        """What the sampler acts with. It is first asked for after the callbacks' `on_start`."""
        if isinstance(self.engine, Engine):
            return self.engine.actor(self.rollouts, only_acts=True)
        return TorchActor(self.agent, self.rollouts)

    @property
    def backend_info(self) -> BackendInfo:
        if isinstance(self.engine, Engine):
            assert self.actor is not None  # which records what can be recorded
            return self.engine.info()
        reason = "the learner does not use parts.engine, as a MinibatchLearner would"
        return BackendInfo("torch", reason, torch.get_num_threads())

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


class MinibatchLearner(Learner):
    """Descends its `loss` on minibatches of the latest rollout, on the fused backend if it can.

    Args:
        settings: None, or an object whose attributes `loss` reads.
    """

    averages_over_ranks = sets_mode = True
    engine: Engine

    def __init__(self, parts: Parts, settings: Any, minibatch_size: float) -> None:
        super().__init__(parts.agent, parts.optimizer, parts.rollouts)
        self.engine, self.group, self._generator = parts.engine, parts.group, parts.generator
        self.settings: Any = settings or SimpleNamespace()
        self.minibatch_size = minibatch_size
        # No cached properties, since a new attribute would have the loss recorded again.
        self._backend: Backend | None = None
        self._actor: Actor | None = None
        if not hasattr(self.settings, "__dict__"):
            raise UserError(f"settings must be an object such as a dataclass, not {settings!r}.")

    @abstractmethod
    def loss(self, agent: Any, batch: Batch, settings: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss of one minibatch, and the statistics that are logged as `loss/<name>`."""

    @property
    def backend(self) -> Backend:
        """Built at its first use, since a callback's `on_start` may yet change the agent."""
        if self._backend is None:
            parts = self.rollouts, self._whole_loss(), self.settings, self.minibatch_size
            self._backend = self.engine.on_policy(*parts)
        return self._backend

    def _whole_loss(self) -> Loss:
        return self.loss

    @property
    def actor(self) -> Actor:
        return self._actor or self.backend.actor

    @actor.setter
    def actor(self, actor: Actor) -> None:
        self._actor = actor

    @property
    def backend_info(self) -> BackendInfo:
        return self.backend.info

    def prepare(self, rollouts: RolloutStorage) -> None:
        """Fill `values` and `final_values` with the agent's."""
        self.backend.critic.compute_values(rollouts.final_observations, rollouts.final_rows)

    def compute_targets(self, gamma: float, gae_lambda: float) -> None:
        """Fill the rollout's `advantages` and `returns`, by GAE."""
        rewards = scaled_rewards(self.agent, self.rollouts, gamma, self.group)
        self.rollouts.compute_targets(rewards, gamma, gae_lambda, (1.0, 1.0))

    def run_epochs(self, epochs: int) -> dict[str, float]:
        """Take a gradient step on each minibatch, and return the mean statistics."""
        rollouts, backend = self.rollouts, self.backend
        minibatches = chain.from_iterable(
            rollouts.minibatches(self.minibatch_size, self._generator) for _ in range(epochs)
        )
        for minibatch in self.group.align(minibatches, rollouts.advantages):
            backend.gradients(minibatch, self.settings)
            self.group.all_reduce(backend.gradient)
            backend.apply()
        statistics = require_finite_statistics(backend.statistics())
        update_normalizer(self.agent, rollouts, self.group)
        return statistics

    def state_dict(self) -> State:
        return {"generator": self._generator.bit_generator.state}

    def load_state_dict(self, state: State) -> None:
        self._generator.bit_generator.state = state["generator"]


def scaled_rewards(
    agent: Agent, rollouts: RolloutStorage, gamma: float, group: ProcessGroup
) -> Tensor:
    """Add the rollout to any reward normaliser, and return its rewards on the critic's scale."""
    if (normalizer := agent.reward_normalizer) is None:
        return rollouts.rewards
    normalizer.merge(rollouts.real(rollouts.discounted_rewards(gamma)), group)
    return normalizer.forward(rollouts.rewards)


def update_normalizer(agent: Agent, rollouts: RolloutStorage, group: ProcessGroup) -> None:
    """Call it after the update, so that a rollout is learnt from with the inputs that played it."""
    merge_observations(agent, lambda name: rollouts.real(rollouts.observations[name]), group)
