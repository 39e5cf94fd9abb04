"""PPO's back end on the tape."""

from collections.abc import Sequence
from functools import partial

import torch

from briskrl.agents import Agent
from briskrl.backends.contract import Backend, BackendInfo, Loss, LossSettings
from briskrl.backends.requests import first_request, request_for, requested_batch
from briskrl.backends.tape import optimizers
from briskrl.backends.tape.helpers import Helpers
from briskrl.backends.tape.step import TapeGradientStep
from briskrl.backends.tape.taped import Taped
from briskrl.backends.tape_actor import TapeActor, TapeCritic
from briskrl.rollouts import RolloutStorage


def fused_backend(
    agent: Agent,
    rollouts: RolloutStorage,
    loss: Loss,
    settings: LossSettings,
    minibatch_size: float,
    optimizer: torch.optim.Optimizer | None = None,
    max_grad_norm: float | None = None,
    threads: int = 1,
    has_own_update: bool = False,
) -> Backend | str:
    """Record the agent's steps, on a storage that is still empty. Return why, if it cannot act."""
    helpers = Helpers(threads)
    actor = TapeActor(agent, rollouts, helpers)
    if actor.tape.obstacle:
        return actor.tape.obstacle
    step = TapeGradientStep(
        agent,
        loss,
        partial(requested_batch, rollouts),
        optimizer,
        max_grad_norm,
        helpers,
        has_own_update,
    )
    first = first_request(rollouts, minibatch_size)
    info = describe(actor.tape, [step.tape_for(first, settings)], optimizer)
    return Backend(
        info, actor, TapeCritic(agent, rollouts, helpers, actor.defers_critic), step, request_for
    )


def describe(
    actor: Taped, losses: Sequence[Taped], optimizer: torch.optim.Optimizer | None
) -> BackendInfo:
    """Say how much of acting, and of each gradient step, is on the tape."""
    acting = f"acting on the tape: {actor.describe()}"
    for each in losses:
        if each.obstacle:
            return BackendInfo("torch", f"{each.obstacle}; {acting}", torch.get_num_threads())
    reason = f"learning on the tape: {', then '.join(each.describe() for each in losses)}; {acting}"
    if optimizer and not optimizers.has_kernel(optimizer):
        reason += f"; {type(optimizer).__name__} steps in PyTorch"
    return BackendInfo("fused", reason, max((each.threads for each in losses), default=1))
