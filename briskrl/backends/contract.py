"""What a back end does, and what it needs of the agent and the storage."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import Fields

Moments = tuple[float, float]  # the advantages' mean and deviation over all ranks' minibatches
Array = Any  # a tensor or a NumPy array


def numpy_if_cpu(array: Array) -> Array:
    """Return a CPU tensor's NumPy view, whose calls cost a fifth of torch's; else the array."""
    return array.numpy() if isinstance(array, Tensor) and array.is_cpu else array


class Minibatch(NamedTuple):
    """Which steps of a rollout to learn from."""

    rows: np.ndarray  # step * num_envs + env
    sequences: int = 0  # with memory, `rows` is (steps, sequences), flattened
    real: np.ndarray | None = None  # the positions in `rows` that count, if some steps are void
    moments: Moments | None = None


class Batch(NamedTuple):
    """A minibatch's tensors, as they were when collected."""

    observations: dict[str, Tensor]
    state: Tensor
    starts: Tensor
    actions: Tensor
    real: Tensor | slice  # picks the steps that count. The fields below hold only those
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor
    moments: Moments | None = None


@dataclass
class LossSettings:
    """The settings of the loss, as the schedules have left them for this update."""

    clip_param: float
    clip_value: bool | float
    entropy_coef: float
    value_loss_coef: float
    normalize_advantage: bool

    @property
    def value_limit(self) -> float | None:
        """How far a value may move from the collected one, if that is limited."""
        return self.clip_param if self.clip_value is True else self.clip_value or None


Loss = Callable[[Any, Batch, LossSettings], tuple[Tensor, dict[str, Tensor]]]


class Learner(Protocol):
    """See `ppo.PPO`."""

    settings: LossSettings

    def loss(
        self, agent: Any, batch: Batch, settings: LossSettings
    ) -> tuple[Tensor, dict[str, Tensor]]: ...


class Storage(Protocol):
    """See `rollouts.RolloutStorage`."""

    steps: int
    num_envs: int
    layout: Layout
    device: torch.device
    observations: dict[str, Tensor]
    states: Tensor
    starts: Tensor
    values: Tensor
    actions: Tensor
    log_probs: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    final_values: Tensor
    advantages: Tensor
    returns: Tensor
    carried: Tensor
    log_rhos: Tensor | None
    void: np.ndarray

    def resized(self, steps: int, num_envs: int) -> "Storage": ...

    def batch(self, rows: Tensor, sequences: int, real: Tensor | None) -> Batch: ...


class Backend(Protocol):
    """Runs one agent on one storage."""

    name: str
    threads: int
    gradient: Tensor  # every parameter's gradient, in one flat tensor
    acts_by_row: bool  # if so, its `portable_actor` gives any share of a step the same bits

    def begin(self, noise: np.ndarray) -> None:
        """Prepare to collect a rollout, whose actions are drawn from this noise."""

    def act(self, step: int) -> np.ndarray | None:
        """Store and return the step's actions, or return None if they are not finite."""

    def revisit(self) -> None:
        """In place of `begin` and `act`: go over stored actions with the present weights."""

    def evaluate(self, finals: Fields, rows: np.ndarray) -> None:
        """Complete the rollout's values, and those of the final observations of the given rows."""

    def gradients(self, minibatch: Minibatch, settings: LossSettings) -> float | Tensor:
        """Fill `gradient`, and return the minibatch's approximate KL divergence."""

    def apply(self) -> None:
        """Clip the gradient and step the optimiser, unless the gradient is not finite."""

    def statistics(self) -> dict[str, float]:
        """Return the means of the loss's statistics and of the gradient's norm, and start anew."""
