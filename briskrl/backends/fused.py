"""PPO's back end on the tape."""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np
import torch

from briskrl.agents import Agent
from briskrl.backends.contract import Backend, BackendInfo, Loss, LossSettings
from briskrl.backends.tape import optimizers
from briskrl.backends.tape.helpers import Helpers
from briskrl.backends.tape.recording import Tensors
from briskrl.backends.tape.step import Request, TapeGradientStep
from briskrl.backends.tape.taped import Taped
from briskrl.backends.tape_actor import TapeActor, TapeCritic
from briskrl.rollouts import Batch, Minibatch, RolloutStorage


def _request(minibatch: Minibatch) -> Request:
    rows, sequences, real, moments = minibatch
    arrays = {"rows": rows}
    if real is not None:
        arrays["real"] = real
    if moments is not None:
        arrays["moments"] = np.array(moments, np.float32)
    return (sequences, len(rows), real is None or (len(real),), moments is None), arrays


def _batch(rollouts: RolloutStorage, form: Hashable, tensors: Tensors) -> Batch:
    assert isinstance(form, tuple)
    batch = rollouts.batch(tensors["rows"], form[0], tensors.get("real"))
    return batch._replace(moments=tuple(tensors["moments"]) if "moments" in tensors else None)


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
        agent, loss, partial(_batch, rollouts), optimizer, max_grad_norm, helpers, has_own_update
    )
    first = next(RolloutStorage.minibatches(rollouts, minibatch_size, np.random.default_rng(0)))
    first = first._replace(rows=first.rows % rollouts.num_envs)
    info = describe(actor.tape, [step.tape_for(_request(first), settings)], optimizer)
    return Backend(
        info, actor, TapeCritic(agent, rollouts, helpers, actor.defers_critic), step, _request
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
