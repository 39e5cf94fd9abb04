"""An off-policy learner's actor, gradient steps and target updates: on the tape if possible."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from briskrl.agents import Agent
from briskrl.backends.choose import BackendOptions, obstacle_to_tape, threads_for_tape, uses_graphs
from briskrl.backends.contract import BackendInfo
from briskrl.backends.gradients import AnyLoss, Owns
from briskrl.backends.requests import Request
from briskrl.backends.tape.modes import Modes
from briskrl.backends.torch_actor import TorchActor
from briskrl.backends.torch_step import TorchGradientStep
from briskrl.devices import to_device
from briskrl.interfaces import Actor, GradientStep
from briskrl.rollouts import RolloutStorage

if TYPE_CHECKING:
    from briskrl.backends.graphs.actor import GraphedActor
    from briskrl.backends.graphs.step import GraphedGradientStep
    from briskrl.backends.tape.taped import Taped
    from briskrl.backends.tape_actor import TapeActor

Arrays = Mapping[str, np.ndarray]
Step = GradientStep[Request, Any]
MakeBatch = Callable[[Mapping[str, Tensor]], object]
Pairs = list[tuple[Tensor, Tensor]]


class Steps:
    """Builds them all on one back end: the tape, CUDA graphs or PyTorch.

    A change in Python state, other than a loss's plain numbers, shows only after `expect_changes`.
    """

    def __init__(
        self,
        agent: Agent,
        optimizer: torch.optim.Optimizer,
        rollouts: RolloutStorage,
        options: BackendOptions,
    ) -> None:
        self._agent, self._optimizer, self._options = agent, optimizer, options
        self.modes = Modes(agent)
        self._obstacle = obstacle_to_tape(agent, optimizer, rollouts, options)
        self._tape_actor = None if self._obstacle else self._record_actor(rollouts)
        self._graphed_actor: GraphedActor | None = None
        defers_critic = not agent.state_size
        if uses_graphs(options, rollouts):
            from briskrl.backends.graphs import actor

            self._graphed_actor = actor.GraphedActor(agent, rollouts, options.bf16, defers_critic)
        self.actor: Actor = (
            self._tape_actor
            or self._graphed_actor
            or TorchActor(agent, rollouts, options.bf16, defers_critic)
        )
        self._graphed_steps: list[GraphedGradientStep] = []
        self._tapes: list[Taped] = []
        self._average: Callable[[float], None] | None = None
        self._averaged: list[int] | None = None  # the addresses that it was made for
        self._may_have_changed = True

    def _record_actor(self, rollouts: RolloutStorage) -> "TapeActor | None":
        # A run in PyTorch need not load LLVM.
        from briskrl.backends.tape.helpers import Helpers
        from briskrl.backends.tape_actor import TapeActor

        self._helpers = Helpers(threads_for_tape(self._options))
        actor = TapeActor(self._agent, rollouts, self._helpers, only_acts=True)
        self._obstacle = actor.tape.obstacle
        return None if self._obstacle else actor

    def gradient_step(
        self,
        loss: AnyLoss,
        make_batch: MakeBatch,
        example: Arrays,
        settings: object,
        owns: Owns | None,
        device: torch.device,
    ) -> Step:
        """Build a step on this loss.

        Args:
            make_batch: from a request's arrays, as tensors on `device`.
            example: such arrays, on which the step is recorded.
        """
        agent, optimizer, options = self._agent, self._optimizer, self._options
        if self._graphed_actor:
            from briskrl.backends.graphs.step import GraphedGradientStep

            graphed = GraphedGradientStep(
                agent,
                loss,
                partial(_of_any_form, make_batch),
                optimizer,
                options.max_grad_norm,
                options.bf16,
                owns=owns,
                batch_device=device,
            )
            graphed.capture_ahead(((), example), settings)
            self._graphed_steps.append(graphed)
            return graphed
        if self._tape_actor is None:
            return _TorchStep(agent, loss, optimizer, options, owns, make_batch, device)
        from briskrl.backends.tape.step import TapeGradientStep

        step = TapeGradientStep(
            agent,
            loss,
            partial(_of_any_form, make_batch),
            optimizer,
            options.max_grad_norm,
            self._helpers,
            checks_each_batch=False,
            owns=owns,
        )
        self._tapes.append(step.tape_for(((), example), settings))
        return step

    def average(self, targets: nn.ModuleDict, tau: float) -> None:
        """Move each target towards the agent's network of its name. Buffers are copied."""
        if self._may_have_changed:
            self._follow_networks(targets)
        assert self._average is not None
        self._average(tau)

    def _follow_networks(self, targets: nn.ModuleDict) -> None:
        averaged: Pairs = []
        copied: Pairs = []
        for name, target in targets.items():
            source = self._agent.get_submodule(name)
            averaged += zip(target.parameters(), source.parameters(), strict=True)
            copied += zip(target.buffers(), source.buffers(), strict=True)
        addresses = [tensor.data_ptr() for pair in averaged + copied for tensor in pair]
        self._may_have_changed = False
        if addresses == self._averaged:
            return
        self._averaged, self._average = addresses, partial(_average, averaged, copied)
        is_plain = all(
            target.dtype == torch.float32 and target.is_contiguous() and source.is_contiguous()
            for target, source in averaged + copied
        )
        if self._tape_actor and is_plain:
            from briskrl.backends.tape.averaging import AveragingTape

            self._average = AveragingTape(averaged, copied)

    def expect_changes(self) -> None:
        """Call it when the user's code is about to run. A gradient step needs `pop_statistics`."""
        self._may_have_changed = True
        if self._tape_actor:
            self._tape_actor.expect_changes()

    def info(self) -> BackendInfo:
        if self._graphed_actor:
            from briskrl.backends.graphs import backend

            return backend.describe(self._graphed_actor, self._graphed_steps)
        if self._tape_actor is None:
            return BackendInfo("torch", str(self._obstacle), torch.get_num_threads())
        from briskrl.backends.fused import describe

        return describe(self._tape_actor.tape, self._tapes, self._optimizer)


class _TorchStep(TorchGradientStep[Agent, Any, Any]):
    def __init__(
        self,
        agent: Agent,
        loss: AnyLoss,
        optimizer: torch.optim.Optimizer,
        options: BackendOptions,
        owns: Owns | None,
        make_batch: MakeBatch,
        device: torch.device,
    ) -> None:
        super().__init__(
            agent, loss, optimizer, options.max_grad_norm, options.bf16, options.compile, owns=owns
        )
        self._make_batch, self._batch_device = make_batch, device

    def backward(self, batch: Request, settings: object) -> None:
        tensors = {name: to_device(each, self._batch_device) for name, each in batch[1].items()}
        super().backward(self._make_batch(tensors), settings)


def _of_any_form(make_batch: MakeBatch, form: Hashable, tensors: Mapping[str, Tensor]) -> object:
    return make_batch(tensors)


@torch.no_grad()
def _average(averaged: Pairs, copied: Pairs, tau: float) -> None:
    for target, source in averaged:
        target.mul_(1 - tau).add_(source, alpha=tau)
    for target, source in copied:
        target.copy_(source)
