"""The parts that the training loop joins. The fourth, `Learner`, is a base class in learner.py.

Workers import this module, so it must not import torch.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from briskrl.episodes import Episode
from briskrl.spaces.observations import Fields
from briskrl.state import Stateful

if TYPE_CHECKING:
    from torch import Tensor

BatchType = TypeVar("BatchType", contravariant=True)
SettingsType = TypeVar("SettingsType", contravariant=True)

# From a step's number to its actions, one row per environment; None if they are not finite.
Act = Callable[[int], np.ndarray | None]


class PortableActor(Protocol):
    """A copy of an actor that pickles and needs no torch, for a fixed number of environments."""

    def weights(self) -> np.ndarray:
        """Return the present weights, in the process that made it."""

    def load(self, weights: np.ndarray) -> None: ...

    def acting_on(
        self, observations: Fields, noise: np.ndarray, actions: np.ndarray, log_probs: np.ndarray
    ) -> Act:
        """Return what fills a step of `actions` and `log_probs`. All are (steps, envs, ...)."""


class Actor(Protocol):
    """Turns one step's observations in a rollout's storage into actions. It knows no loss."""

    is_split_invariant: bool  # its portable copies give any share of a step the bits of the whole

    def begin(self, noise: np.ndarray) -> None:
        """Prepare for a rollout, whose actions are drawn from this noise."""

    def act(self, step: int, envs: slice | None = None) -> np.ndarray | None:
        """Store and return the step's actions, or return None if they are not finite."""

    def portable(self, num_envs: int) -> PortableActor | None:
        """Return a copy that can act in a worker, if there can be one."""


class Sampler(Stateful, Protocol):
    """Steps the environments and fills the rollout. It knows no values, advantages or discount.

    Attributes:
        ended_at: the last rollout's episodes, by the step and the column at which each ended.
        env_seconds: the time that the last rollout spent waiting for the environments.
        metrics: any numbers of the sampler's own about that rollout.
    """

    @property
    def ended_at(self) -> Mapping[tuple[int, int], Episode]: ...

    env_seconds: float
    metrics: dict[str, float]

    def start(self) -> None:
        """Begin the first episodes, or bring back those of the state that was loaded."""

    def collect(self, actor: Actor) -> list[Episode]:
        """Fill the rollout, and return the episodes that have ended."""

    def redraw_tasks(self) -> None:
        """Follow a change in the scheduler's tasks, from each environment's next reset."""

    def actions_of(self, episode: Episode) -> np.ndarray | None:
        """Return the actions of an episode that `collect` has just returned, if they are kept."""

    def close(self) -> None: ...


class GradientStep(Protocol[BatchType, SettingsType]):
    """One loss and its optimiser. It does not know which algorithm it serves."""

    gradient: "Tensor"  # of every parameter, in one flat tensor

    def backward(self, batch: BatchType, settings: SettingsType) -> None:
        """Fill `gradient` with that of the batch's loss."""

    def latest(self, name: str) -> "float | Tensor":
        """Return one of the last batch's statistics."""

    def apply(self) -> None:
        """Clip the gradient and step the optimiser, unless the gradient is not finite."""

    def pop_statistics(self) -> dict[str, float]:
        """Return the means of the loss's statistics and of the gradient's norm, and start anew."""
