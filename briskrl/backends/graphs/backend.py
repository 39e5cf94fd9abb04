"""PPO's back end as CUDA graphs."""

from collections.abc import Sequence
from functools import partial

import torch

from briskrl.agents import Agent
from briskrl.backends.contract import Backend, BackendInfo, Loss, LossSettings
from briskrl.backends.graphs.actor import GraphedActor
from briskrl.backends.graphs.step import GraphedGradientStep
from briskrl.backends.requests import first_request, request_for, requested_batch
from briskrl.backends.torch_actor import TorchCritic, can_defer_critic
from briskrl.rollouts import RolloutStorage


def graphed_backend(
    agent: Agent,
    rollouts: RolloutStorage,
    loss: Loss,
    settings: LossSettings,
    minibatch_size: float,
    optimizer: torch.optim.Optimizer,
    max_grad_norm: float | None,
    bf16: bool,
) -> Backend:
    """Capture the agent's steps, on a storage that is still empty."""
    defers_critic = can_defer_critic(agent)
    actor = GraphedActor(agent, rollouts, bf16, defers_critic)
    make_batch = partial(requested_batch, rollouts)
    step = GraphedGradientStep(agent, loss, make_batch, optimizer, max_grad_norm, bf16)
    step.capture_ahead(first_request(rollouts, minibatch_size), settings)
    critic = TorchCritic(agent, rollouts, bf16, defers_critic)
    return Backend(describe(actor, [step]), actor, critic, step, request_for)


def describe(actor: GraphedActor, steps: Sequence[GraphedGradientStep]) -> BackendInfo:
    """Say what replays as a graph, and why anything else does not."""
    obstacles: dict[str, str | None] = {"acting": actor.graph.obstacle}
    obstacles["learning"] = next((each.obstacle for each in steps if each.obstacle), None)
    if not all(each.captures_optimizer for each in steps):
        obstacles["the optimiser"] = "it is not the fused Adam or AdamW"
    reasons = [
        f"{name} in PyTorch, since {obstacle}" if obstacle else f"{name} as CUDA graphs"
        for name, obstacle in obstacles.items()
    ]
    return BackendInfo("torch", "; ".join(reasons), torch.get_num_threads())
