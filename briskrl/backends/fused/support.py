"""Which agents the kernels can run, judged by types and shapes alone."""

import torch
from torch import nn

from briskrl.agents import Agent
from briskrl.backends.fused.optimizers import optimizer_obstacle
from briskrl.backends.fused.tower import ACTIVATION_CODES
from briskrl.errors import UserError
from briskrl.networks.encoders import Encoder
from briskrl.networks.memory import Memory
from briskrl.networks.normalizers import ObservationNormalizer, RewardNormalizer

_KNOWN = {
    *(Encoder, nn.ModuleDict, Memory, nn.LSTMCell, nn.GRUCell, nn.Sequential, nn.Linear),
    *(ObservationNormalizer, RewardNormalizer, *ACTIVATION_CODES),
}


def agent_obstacle(agent: Agent) -> str | None:
    """Say why the kernels cannot run an agent of the built-in class, or return None."""
    if agent.layout.observations.images:
        return "the agent reads images"
    for name, module in agent.named_modules():
        if module is not agent and type(module) not in _KNOWN:
            return f"the agent's {name} is a {type(getattr(module, 'module', module)).__name__}"
        hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
        if any(hooks) or module._backward_pre_hooks or "forward" in vars(module):
            return f"the agent{name and f'.{name}'} has a hook"
    for name, parameter in agent.named_parameters():
        if not parameter.requires_grad or parameter._backward_hooks:
            return f"the agent's {name} is frozen or has a hook"
        if parameter.dtype != torch.float32:
            return f"the agent's {name} is {parameter.dtype}"
    return None


def shape_obstacle(agent: Agent) -> str | None:
    """Say how the networks differ from linear layers with one activation, or return None."""
    if agent.trunk and agent.state_size:
        return "the agent has both memory and shared layers"
    parts = [agent.trunk, agent.actor, agent.critic, agent.actor_memory, agent.critic_memory]
    known = [parameter for part in parts if part for parameter in part.parameters()]
    known += [] if agent.log_std is None else [agent.log_std]
    if sorted(map(id, known)) != sorted(map(id, agent.parameters())):
        return "the agent has further or shared parameters"
    for network in (agent.actor, agent.critic):
        layers = [*agent.trunk, *network] if isinstance(network, nn.Sequential) else []
        activations = {type(layer) for layer in layers[1::2]}
        is_linear = all(type(each) is nn.Linear and each.bias is not None for each in layers[::2])
        is_known = len(activations) <= 1 and activations <= ACTIVATION_CODES.keys()
        if not (len(layers) % 2 and is_linear and is_known):
            return "the actor or the critic is not a plain multilayer perceptron"
    return None


class Watchdog:
    """Notices, in a few microseconds, a change that the kernels cannot follow."""

    def __init__(self, agent: Agent, optimizer: torch.optim.Optimizer | None) -> None:
        self._agent, self._optimizer = agent, optimizer
        self._modules = [vars(module) for module in agent.modules()]
        self._parameters = list(agent.parameters())
        kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
        self._hooks = [module[kind] for module in self._modules for kind in kinds]
        self._parts = self._list_parts()

    def _list_parts(self) -> list[int]:
        kinds = ("_modules", "_parameters", "_buffers")
        parts = (module[kind] for module in self._modules for kind in kinds)
        return [id(each) for part in parts if part for each in part.values()]

    def check(self) -> None:
        obstacle = self._optimizer and optimizer_obstacle(self._optimizer, self._parameters)
        if self._list_parts() != self._parts:
            obstacle = "a part of the agent has been replaced"
        is_suspect = any(self._hooks) or any("forward" in module for module in self._modules)
        if is_suspect or any(
            not each.requires_grad or each._backward_hooks or each.dtype is not torch.float32
            for each in self._parameters
        ):
            obstacle = agent_obstacle(self._agent)
        if obstacle:
            raise UserError(f"Since the start of the run, {obstacle}. That needs backend=torch.")
