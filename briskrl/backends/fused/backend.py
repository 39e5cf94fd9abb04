"""PPO's back end on the fused kernels, and its gradient step."""

import math

import numpy as np
import torch

from briskrl.agents import Agent
from briskrl.backends.contract import Backend, BackendInfo, LossSettings
from briskrl.backends.fused import steps
from briskrl.backends.fused.actor import FusedActor, FusedCritic
from briskrl.backends.fused.helper_thread import HelperThread
from briskrl.backends.fused.loss import STATISTICS
from briskrl.backends.fused.networks import FusedNetworks, Workspace
from briskrl.backends.fused.optimizers import FusedOptimizer, norm
from briskrl.backends.fused.support import Watchdog
from briskrl.rollouts import Minibatch, RolloutStorage


def fused_backend(
    agent: Agent,
    rollouts: RolloutStorage,
    optimizer: torch.optim.Optimizer | None = None,
    max_grad_norm: float | None = None,
    wants_helper: bool = False,
) -> Backend:
    """With `wants_helper`, a second thread takes the critic's share of an update if it can."""
    networks = FusedNetworks(agent, rollouts)
    is_separable = not (networks.is_recurrent or agent.trunk)
    helper = HelperThread() if wants_helper and is_separable else None
    threads = 2 if helper else torch.get_num_threads()
    return Backend(
        BackendInfo("fused", "built-in networks, loss and optimiser on the CPU", threads),
        FusedActor(networks),
        FusedCritic(networks),
        FusedGradientStep(agent, networks, optimizer, max_grad_norm, helper),
        gather=lambda minibatch: minibatch,  # the kernels read its rows from the storage
    )


class FusedGradientStep:
    """See `GradientStep`. Its loss is PPO's, written by hand."""

    def __init__(
        self,
        agent: Agent,
        networks: FusedNetworks,
        optimizer: torch.optim.Optimizer | None,
        max_grad_norm: float | None,
        helper: HelperThread | None,
    ) -> None:
        self._networks, self._helper = networks, helper
        self._max_grad_norm = max_grad_norm or math.inf
        self._optimizer = FusedOptimizer(optimizer, networks.flat) if optimizer else None
        self._watchdog = Watchdog(agent, optimizer)
        self.gradient = torch.from_numpy(networks.flat.gradient)
        self._history: list[tuple[float, ...]] = []
        self._norms: list[float] = []
        if self._optimizer:
            self._optimizer.warm_up()

    def _follow_changes(self) -> None:
        """A callback may have changed the agent or the optimiser. That is never ignored."""
        self._watchdog.check()
        self._networks.flat.adopt()
        if self._optimizer:
            self._optimizer.adopt()

    def backward(self, minibatch: Minibatch, settings: LossSettings) -> None:
        if not self._history:
            self._follow_changes()
        rows, sequences, real, moments = minibatch
        if not settings.normalize_advantage or len(rows if real is None else real) == 1:
            moments = 0.0, 1.0
        limit = settings.value_limit
        mean, deviation = moments or (math.nan, math.nan)
        options = steps.Options(
            mean,
            deviation,
            float(settings.clip_param),
            float(settings.entropy_coef),
            math.inf if limit is None else float(limit),
            float(settings.value_loss_coef),
        )
        space = self._networks.workspace(len(rows), sequences)
        if sequences:
            statistics = self._learn_with_memory(space, minibatch, options)
        else:
            if self._helper:
                self._helper.attend(space.board, space.serve)
            statistics = space.learn(np.ascontiguousarray(rows, np.int64), options)
        self._history.append(statistics)

    def latest(self, name: str) -> float:
        return self._history[-1][STATISTICS.index(name)]

    def _learn_with_memory(
        self, space: Workspace, minibatch: Minibatch, options: steps.Options
    ) -> steps.Statistics:
        rows, sequences, real, _ = minibatch
        space.refresh()
        outputs = self._networks.forward(space.actor, rows, sequences)
        values = self._networks.forward(space.critic, rows, sequences)
        counted = slice(None) if real is None else real
        scored = outputs[counted], values[counted]
        statistics = steps.differentiate(
            self._networks.frames, space.heads, *scored, rows[counted], options
        )
        if real is not None:
            outputs[:], values[:] = 0, 0
            outputs[real], values[real] = scored
        space.critic.backward()
        space.actor.backward()
        return statistics

    def apply(self) -> None:
        assert self._optimizer is not None
        size = norm(self._networks.flat.gradient)
        self._norms.append(size)
        if math.isfinite(size + sum(self._history[-1])):
            self._optimizer.step(min(1.0, self._max_grad_norm / (size + 1e-6)))

    def pop_statistics(self) -> dict[str, float]:
        if self._helper:
            self._helper.rest()
        series = dict(zip(STATISTICS, zip(*self._history, strict=True), strict=False))
        if self._norms:
            series["grad_norm"] = tuple(self._norms)
        self._history, self._norms = [], []
        return {name: sum(values) / len(values) for name, values in series.items()}
