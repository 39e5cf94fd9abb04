"""Pick PPO's back end, by types and shapes and never by timing.

The fused kernels are imported inside functions: a run that cannot use Numba need not load it.
"""

from dataclasses import dataclass

import torch

from briskrl.agents import Agent
from briskrl.backends.contract import Backend, Loss, LossSettings
from briskrl.backends.pytorch import torch_backend
from briskrl.cores import usable_cores
from briskrl.rollouts import RolloutStorage

_WORK_FOR_HELPER = 250_000  # a minibatch's rows times the critic's weights


@dataclass(frozen=True)
class BackendOptions:
    """The config keys that decide how PPO is computed."""

    backend: str
    max_grad_norm: float | None
    bf16: bool
    compile: bool
    cuda_graphs: bool
    sampler: str
    num_threads: int | str
    has_own_optimizer: bool


def choose_backend(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    rollouts: RolloutStorage,
    options: BackendOptions,
    *,
    loss: Loss,
    has_own_loss: bool,
    settings: LossSettings,
    minibatch_size: float,
) -> Backend:
    """Return the fused back end, or PyTorch's with the reason why the kernels cannot serve."""
    obstacle = _obstacle_in_options(agent, rollouts, options, has_own_loss)
    if obstacle is None:
        from briskrl.backends.fused.backend import fused_backend
        from briskrl.backends.fused.jit import announce_compilation

        with announce_compilation():
            obstacle = _obstacle_in_parts(agent, optimizer, rollouts, loss, settings)
            if obstacle is None:
                pays = _helper_pays(agent, minibatch_size, options)
                return fused_backend(agent, rollouts, optimizer, options.max_grad_norm, pays)
    return torch_backend(
        agent,
        rollouts,
        loss,
        optimizer,
        options.max_grad_norm,
        bf16=options.bf16,
        compiled=options.compile,
        cuda_graphs=options.cuda_graphs,
        reason=obstacle,
    )


def _obstacle_in_options(
    agent: Agent, rollouts: RolloutStorage, options: BackendOptions, has_own_loss: bool
) -> str | None:
    obstacles = {
        "as asked": options.backend == "torch",
        f"the device is {rollouts.device}": rollouts.device.type != "cpu",
        "the agent is your own": type(agent) is not Agent,
        "the optimiser is your own": options.has_own_optimizer,
        "the storage is your own": type(rollouts).batch is not RolloutStorage.batch,
        "the loss is your own": has_own_loss,
        "sampler=alternating": options.sampler == "alternating",
        "bf16=true": options.bf16,
        "compile=true": options.compile,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _obstacle_in_parts(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    rollouts: RolloutStorage,
    loss: Loss,
    settings: LossSettings,
) -> str | None:
    from briskrl.backends.agreement import disagreement
    from briskrl.backends.fused.optimizers import optimizer_obstacle
    from briskrl.backends.fused.support import agent_obstacle, shape_obstacle

    obstacle = agent_obstacle(agent) or shape_obstacle(agent)
    obstacle = obstacle or optimizer_obstacle(optimizer, agent.parameters())
    if obstacle:
        return obstacle
    if result := disagreement(agent, rollouts, loss, settings):
        return (
            "the loss in ppo.py, or the agent, has been changed:"
            f" {result} differs from the fused kernels'"
        )
    return None


def _helper_pays(agent: Agent, minibatch_size: float, options: BackendOptions) -> bool:
    """Whether there is work for a second core, which the BLAS's own threads do not take."""
    from briskrl.backends.fused.linear import SMALL

    critic = sum(parameter.numel() for parameter in agent.critic.parameters())
    if options.sampler != "lockstep" or minibatch_size * critic < _WORK_FOR_HELPER:
        return False
    uses_blas = any(parameter.numel() > SMALL for parameter in agent.parameters())
    allowed = usable_cores() if isinstance(options.num_threads, str) else options.num_threads
    return allowed > 1 and not (uses_blas and torch.get_num_threads() > 1)
