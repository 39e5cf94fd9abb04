"""PPO's back end in PyTorch."""

import torch

from briskrl.agents import Agent
from briskrl.backends.contract import Backend, BackendInfo, Loss
from briskrl.backends.torch_actor import TorchActor, TorchCritic, can_defer_critic
from briskrl.backends.torch_step import TorchGradientStep
from briskrl.devices import to_device
from briskrl.rollouts import Batch, Minibatch, RolloutStorage


def torch_backend(
    agent: Agent,
    rollouts: RolloutStorage,
    loss: Loss,
    optimizer: torch.optim.Optimizer | None = None,
    max_grad_norm: float | None = None,
    *,
    bf16: bool = False,
    compiled: bool = False,
    reason: str = "as asked",
) -> Backend:
    def gather(minibatch: Minibatch) -> Batch:
        rows = to_device(minibatch.rows, rollouts.device)
        real = None if minibatch.real is None else to_device(minibatch.real, rollouts.device)
        return rollouts.batch(rows, minibatch.sequences, real)._replace(moments=minibatch.moments)

    defers_critic = can_defer_critic(agent)
    return Backend(
        BackendInfo("torch", reason, torch.get_num_threads()),
        TorchActor(agent, rollouts, bf16, defers_critic),
        TorchCritic(agent, rollouts, bf16, defers_critic),
        TorchGradientStep(agent, loss, optimizer, max_grad_norm, bf16, compiled),
        gather,
    )
