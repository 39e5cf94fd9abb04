"""Pick PPO's back end. The choice depends on the config and the code, and never on timing."""

from dataclasses import dataclass

import torch

from briskrl.agents import Agent
from briskrl.backends.contract import Backend, Loss, LossSettings
from briskrl.backends.pytorch import torch_backend
from briskrl.cores import usable_cores
from briskrl.devices import can_capture_graphs
from briskrl.rollouts import RolloutStorage


@dataclass(frozen=True)
class BackendOptions:
    """The config keys that decide how a learner is computed."""

    backend: str
    max_grad_norm: float | None
    bf16: bool
    compile: bool
    cuda_graphs: bool
    sampler: str
    num_threads: int | str


def choose_backend(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    rollouts: RolloutStorage,
    options: BackendOptions,
    *,
    loss: Loss,
    has_own_update: bool,
    settings: LossSettings,
    minibatch_size: float,
) -> Backend:
    """Return the fused back end, or PyTorch's with the reason why the tape cannot be used."""
    if uses_graphs(options, rollouts):
        from briskrl.backends.graphs.backend import graphed_backend

        return graphed_backend(
            agent,
            rollouts,
            loss,
            settings,
            minibatch_size,
            optimizer,
            options.max_grad_norm,
            options.bf16,
        )
    obstacle = obstacle_to_tape(agent, optimizer, rollouts, options)
    if obstacle is None:
        from briskrl.backends.fused import fused_backend  # a run in PyTorch need not load LLVM

        found = fused_backend(
            agent,
            rollouts,
            loss,
            settings,
            minibatch_size,
            optimizer,
            options.max_grad_norm,
            threads_for_tape(options),
            has_own_update,
        )
        if isinstance(found, Backend):
            return found
        obstacle = found
    return torch_backend(
        agent,
        rollouts,
        loss,
        optimizer,
        options.max_grad_norm,
        bf16=options.bf16,
        compiled=options.compile,
        reason=obstacle,
    )


def uses_graphs(options: BackendOptions, rollouts: RolloutStorage) -> bool:
    return options.cuda_graphs and can_capture_graphs(rollouts.device)


def obstacle_to_tape(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    rollouts: RolloutStorage,
    options: BackendOptions,
) -> str | None:
    parameters = [
        *agent.parameters(),
        *(p for each in optimizer.param_groups for p in each["params"]),
    ]
    obstacles = {
        "as asked": options.backend == "torch",
        f"the device is {rollouts.device}": rollouts.device.type != "cpu",
        "sampler=alternating": options.sampler == "alternating",
        "bf16=true": options.bf16,
        "compile=true": options.compile,
        "a parameter is not float32": any(each.dtype != torch.float32 for each in parameters),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def threads_for_tape(options: BackendOptions) -> int:
    """Return how many threads a tape may use. With sampler=async, the workers need the cores."""
    if options.sampler != "lockstep":
        return torch.get_num_threads()
    return usable_cores() if isinstance(options.num_threads, str) else options.num_threads
