"""Pick the back end, by types and shapes and never by timing."""

from typing import Any

import torch

from briskrl.backends.contract import Backend, Learner, Storage
from briskrl.backends.pytorch import TorchBackend
from briskrl.cores import usable_cores
from briskrl.errors import UserError

_WORK_FOR_HELPER = 250_000  # a minibatch's rows times the critic's weights


def choose_backend(
    agent: Any,
    optimizer: torch.optim.Optimizer,
    rollouts: Storage,
    learner: Learner,
    replaced: list[str],
    *,
    backend: str,
    max_grad_norm: float | None,
    bf16: bool,
    compile: bool,
    cuda_graphs: bool,
    sampler: str,
    num_threads: int | str,
) -> tuple[Backend, str]:
    """Return the back end and the reason for it.

    Args:
        replaced: the parts that are the user's own, such as "the optimiser".
    """
    loss, settings = learner.loss, learner.settings
    obstacle: str | None
    if backend == "torch":
        obstacle = "as asked"
    elif rollouts.device.type != "cpu":
        obstacle = f"the device is {rollouts.device}"
    elif replaced:
        obstacle = f"{replaced[0]} is your own"
    elif sampler == "alternating":
        obstacle = f"sampler={sampler}"
    elif bf16 or compile:
        obstacle = f"{'bf16' if bf16 else 'compile'}=true"
    else:
        # Imported only here: a run that cannot use Numba need not load it.
        from briskrl.backends.agreement import disagreement
        from briskrl.backends.fused.backend import FusedBackend
        from briskrl.backends.fused.jit import announce_compilation
        from briskrl.backends.fused.optimizers import optimizer_obstacle
        from briskrl.backends.fused.support import agent_obstacle, shape_obstacle

        obstacle = agent_obstacle(agent) or shape_obstacle(agent)
        obstacle = obstacle or optimizer_obstacle(optimizer, agent.parameters())
        with announce_compilation():
            if not obstacle and (result := disagreement(agent, rollouts, loss, settings)):
                obstacle = (
                    "the loss in ppo.py, or the agent, has been changed:"
                    f" {result} differs from the fused kernels'"
                )
            if not obstacle:
                pays = sampler == "lockstep" and _helper_pays(agent, learner, num_threads)
                fused = FusedBackend(agent, rollouts, optimizer, max_grad_norm, pays)
                return fused, "built-in networks, loss and optimiser on the CPU"
    if backend == "fused":
        raise UserError(f"backend=fused is not possible: {obstacle}. Use backend=auto.")
    return TorchBackend(
        agent, rollouts, loss, optimizer, max_grad_norm, bf16, compile, cuda_graphs
    ), obstacle


def _helper_pays(agent: Any, learner: Learner, num_threads: int | str) -> bool:
    """Whether there is work for a second core, which the BLAS's own threads do not take."""
    from briskrl.backends.fused.linear import SMALL

    critic = sum(parameter.numel() for parameter in agent.critic.parameters())
    if getattr(learner, "minibatch_size", 0) * critic < _WORK_FOR_HELPER:
        return False
    uses_blas = any(parameter.numel() > SMALL for parameter in agent.parameters())
    allowed = usable_cores() if isinstance(num_threads, str) else num_threads
    return allowed > 1 and not (uses_blas and torch.get_num_threads() > 1)
