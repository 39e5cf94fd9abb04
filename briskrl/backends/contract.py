"""What PPO asks of a backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from briskrl.agents import Agent
from briskrl.backends.requests import Request, request_for
from briskrl.interfaces import Actor, GradientStep
from briskrl.rollouts import Batch, Minibatch


@dataclass
class LossSettings:
    """The settings of the loss, as the schedules have left them for this update."""

    clip_param: float
    clip_value: bool | float
    entropy_coef: float
    value_loss_coef: float
    normalize_advantage: bool
    advantage_noise: float = 0.0

    @property
    def value_limit(self) -> float | None:
        """How far a value may move from the collected one, if that is limited."""
        return self.clip_param if self.clip_value is True else self.clip_value or None


Loss = Callable[[Agent, Batch, LossSettings], tuple[Tensor, dict[str, Tensor]]]
FinalObservations = Mapping[str, Tensor | np.ndarray]


class BackendInfo(NamedTuple):
    """For the start-up line and the summary."""

    name: str
    reason: str
    threads: int


class Critic(Protocol):
    """Goes over a rollout with the present weights, after its actor."""

    def recompute(self) -> None:
        """Do again what the actor stored beside the actions, as if these weights had acted."""

    def compute_values(self, finals: FinalObservations, rows: np.ndarray) -> None:
        """Complete `values` and `log_probs`, and the given rows of `final_values`."""


@dataclass(frozen=True)
class Backend:
    """An actor, a critic and a gradient step on one agent and one storage.

    Its methods are those that an override of `PPO.update` may call.
    """

    info: BackendInfo
    actor: Actor
    critic: Critic
    step: GradientStep[Request, LossSettings]

    @property
    def gradient(self) -> Tensor:
        return self.step.gradient

    def gradients(self, minibatch: Minibatch, settings: LossSettings) -> float | Tensor | None:
        """Fill `gradient`, and return the minibatch's `approx_kl`, if the loss has one."""
        self.step.backward(request_for(minibatch), settings)
        return self.step.latest("approx_kl")

    def apply(self) -> None:
        self.step.apply()

    def statistics(self) -> dict[str, float]:
        return self.step.pop_statistics()
