"""The parts that the training loop joins. The fourth, `Learner`, is a base class in learner.py.

Workers import this module, so it must not import torch.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol, TypeVar, runtime_checkable

import numpy as np

from briskrl.episodes import Episode
from briskrl.spaces.parts import Fields
from briskrl.state import Stateful

if TYPE_CHECKING:
    from torch import Tensor

BatchType = TypeVar("BatchType", contravariant=True)
SettingsType = TypeVar("SettingsType", contravariant=True)

# From a step's number to its actions, one row per environment; None if they are not finite.
Act = Callable[[int], np.ndarray | None]


def acting_arrays(observations: Fields, **arrays: np.ndarray) -> dict[str, np.ndarray]:
    """Name what a portable actor reads and fills. All are (steps, envs, ...), as in a rollout.

    It reads `states`, `starts` and `noise`, and fills `actions`, `log_probs` and perhaps `values`.
    """
    fields = {f"observations/{name}": field for name, field in observations.items()}
    return fields | arrays | {"next_states": arrays["states"][1:]}


class PortableActor(Protocol):
    """A copy of an actor that pickles and needs no torch, for a fixed number of environments."""

    def weights(self) -> np.ndarray:
        """Return the bytes of the present weights, in the process that made it."""

    def acting_on(self, arrays: Mapping[str, np.ndarray]) -> Act:
        """Return what fills a step of the `acting_arrays`, once weights have been loaded."""

    def load(self, weights: np.ndarray) -> None: ...


class Actor(Protocol):
    """Turns one step's observations in a rollout's storage into actions. It knows no loss."""

    def begin(self, noise: np.ndarray) -> None:
        """Prepare for a rollout, whose actions are drawn from this noise."""

    def act(self, step: int, envs: slice | None = None) -> np.ndarray | None:
        """Store and return the step's actions, or return None if they are not finite."""


@runtime_checkable
class DeviceActor(Actor, Protocol):
    """An actor that may be able to leave its actions on the device. `begin` then takes a tensor."""

    @property
    def stays_on_device(self) -> bool: ...

    def store_actions(self, step: int, envs: slice | None = None) -> None:
        """Do what `act` does, without waiting for the result."""


@runtime_checkable
class MobileActor(Actor, Protocol):
    """An actor of which copies may be able to act in workers."""

    version: int  # changes when the copies so far no longer follow the agent

    @property
    def is_portable(self) -> bool: ...

    def follow_changes(self) -> None:
        """Bring `version`, and the copies' weights, up to date. `begin` does so too."""

    def portable(self, num_envs: int) -> PortableActor | None:
        """Return a copy, if there can be one."""

    def can_split(self, num_envs: int) -> bool:
        """Tell whether a copy for so many environments gives them the bits of the whole."""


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

    def restart(self) -> None:
        """Begin fresh episodes, after an evaluation pass has used the same environments."""

    def redraw_tasks(self) -> None:
        """Follow a change in the scheduler's tasks, from each environment's next reset."""

    def actions_of(self, episode: Episode) -> np.ndarray | None:
        """Return the actions of an episode that `collect` has just returned, if they are kept."""

    def close(self) -> None: ...


class GradientStep(Protocol[BatchType, SettingsType]):
    """One loss and its optimiser. It does not know which algorithm it serves."""

    @property
    def gradient(self) -> "Tensor":
        """Of every parameter, in one flat tensor."""

    def backward(self, batch: BatchType, settings: SettingsType) -> None:
        """Fill `gradient` with that of the batch's loss."""

    def latest(self, name: str) -> "float | Tensor | None":
        """Return one of the last batch's statistics, if it had that one."""

    def apply(self) -> None:
        """Clip the gradient and step the optimiser, unless the gradient is not finite."""

    def pop_statistics(self) -> dict[str, float]:
        """Return the means of the loss's statistics and of the gradient's norm, and start anew."""
