"""What the off-policy agents are made of."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from briskrl.agents import Agent
from briskrl.errors import UserError
from briskrl.imports import named_by
from briskrl.networks.bounded import Bounds
from briskrl.networks.categorical import expected
from briskrl.networks.encoders import (
    Encoder,
    EncoderSetting,
    Observations,
    UserEncoder,
    build_encoder,
)
from briskrl.networks.entities import EntitySizes
from briskrl.networks.layers import initialize_as_pytorch, mlp
from briskrl.networks.normalizers import ObservationNormalizer, RewardNormalizer, set_normalizers
from briskrl.spaces.layout import Layout
from briskrl.spaces.noise import Noise

NO_VALUES = torch.zeros(0)
_WIDEST_CLIP = 10


@dataclass(frozen=True)
class NetworkOptions:
    """The arguments of `Agent` that these agents have too."""

    encoder: EncoderSetting = "auto"
    actor_widths: Sequence[int] = (64, 64)
    critic_widths: Sequence[int] = (64, 64)
    activation: str = "relu"
    layer_norm: bool = False
    orthogonal_init: bool = False
    recurrent: str | None = None
    recurrent_size: int = 64
    exploration: str = "white"
    noise_beta: float = 0.5
    normalize_obs: bool = False
    normalize_reward: bool = False
    obs_clip: float | None = None
    reward_clip: float | None = None
    normalize_epsilon: float = 0.0
    entity_size: int = 64
    graph_layers: int = 3

    @classmethod
    def of(cls, network: Mapping[str, Any]) -> "NetworkOptions":
        """Take them from what `Algorithm.agent` is given."""
        return cls(**named_by(cls, network))

    def build_encoder(self, layout: Layout, is_second: bool = False) -> Encoder | UserEncoder:
        setting = self.encoder
        if is_second and isinstance(setting, nn.Module):
            setting = copy.deepcopy(setting)
        sizes = EntitySizes(self.entity_size, self.graph_layers)
        encoder = build_encoder(layout.observations, setting, sizes)
        if not self.orthogonal_init and isinstance(encoder, Encoder):
            initialize_as_pytorch(encoder)
        return encoder

    def build_mlp(
        self,
        inputs: int,
        widths: Sequence[int],
        outputs: int,
        gain: float,
        layer_norm: bool = False,
    ) -> nn.Sequential:
        layers = mlp(inputs, widths, outputs, self.activation, gain, self.layer_norm or layer_norm)
        if not self.orthogonal_init:
            initialize_as_pytorch(layers)
        return layers


class OffPolicyAgent(Agent):
    """It is called as an `Agent` is, and has its normalisers, but networks of its own.

    The `values` of its output are the greedy actions' Q-values.
    """

    def __init__(self, layout: Layout, options: NetworkOptions) -> None:
        nn.Module.__init__(self)
        self.layout, self.state_size = layout, 0
        self.noise_layout = layout.actions.noise
        size, epsilon = layout.observations.vector_size, options.normalize_epsilon
        self.obs_normalizer = self.reward_normalizer = None
        if options.normalize_obs and size:
            self.obs_normalizer = ObservationNormalizer(size, options.obs_clip, epsilon)
        if options.normalize_obs and layout.observations.sets:
            self.set_normalizers = set_normalizers(layout.observations, options.obs_clip, epsilon)
        if options.normalize_reward:
            self.reward_normalizer = RewardNormalizer(clip=options.reward_clip, epsilon=epsilon)

    def normalize(self, observations: Observations) -> Observations:
        """Return the observations as the networks and the target networks take them."""
        return self.normalized_observations(observations)


@contextmanager
def keeping_statistics(network: nn.Module) -> Iterator[None]:
    """Within the block, batch norm uses its running statistics, and does not move them."""
    layers = [x for x in network.modules() if isinstance(x, _NormBase) and x.training]
    for layer in layers:
        layer.training = False
    try:
        yield
    finally:
        for layer in layers:
            layer.training = True


def auxiliary_loss(encoder: nn.Module) -> Tensor | float:
    """Return a user's encoder's own loss for its last forward pass, if it has one."""
    own = getattr(getattr(encoder, "module", None), "auxiliary_loss", None)
    return own() if own else 0.0


class Actor(nn.Module):
    def __init__(self, layout: Layout, options: NetworkOptions, outputs: int) -> None:
        super().__init__()
        self.encoder = options.build_encoder(layout)
        self.layers = options.build_mlp(
            self.encoder.actor_size, options.actor_widths, outputs, 0.01
        )

    def forward(self, observations: Observations) -> Tensor:
        outputs: Tensor = self.layers(self.encoder(observations)[0])
        return outputs.float()


class Critics(nn.Module):
    """Several Q-functions on one encoder. They take actions in [-1, 1].

    Attributes:
        support: the returns to which they give probabilities, if they are categorical. Then one
            more output is the cube root of the rest of the value, which the support cannot hold.
            It is a root so that its noise vanishes while that rest is 0.
    """

    support: Tensor | None

    def __init__(
        self,
        layout: Layout,
        options: NetworkOptions,
        count: int,
        layer_norm: bool,
        support: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.encoder = options.build_encoder(layout, is_second=True)
        inputs = self.encoder.critic_size + layout.actions.continuous
        outputs = 1 if support is None else len(support) + 1
        self.members = nn.ModuleList(
            options.build_mlp(inputs, options.critic_widths, outputs, 1.0, layer_norm)
            for _ in range(count)
        )
        self.register_buffer("support", support)

    def forward(
        self, observations: Observations, actions: Tensor, count: int | None = None
    ) -> list[Tensor]:
        """Return each one's values, (batch,); or only the first `count` ones'."""
        return [self.value_of(each) for each in self.outputs(observations, actions, count)]

    def outputs(
        self, observations: Observations, actions: Tensor, count: int | None = None
    ) -> list[Tensor]:
        """Return each one's outputs, (batch, atoms + 1), or else its values, (batch, 1)."""
        inputs = torch.cat([self.encoder(observations)[1], actions], dim=1)
        return [member(inputs).float() for member in list(self.members)[:count]]

    def value_of(self, outputs: Tensor) -> Tensor:
        if self.support is None:
            return outputs.squeeze(1)
        return expected(outputs[:, :-1], self.support) + outputs[:, -1] ** 3

    def most_cautious(self, observations: Observations, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the smallest value of each row, and the outputs of the critic that gave it."""
        chosen, *others = self.outputs(observations, actions)
        lowest = self.value_of(chosen)
        for other in others:
            values = self.value_of(other)
            chosen = torch.where((values < lowest)[:, None], other, chosen)
            lowest = torch.minimum(lowest, values)
        return lowest, chosen


def squared_errors(
    values: Sequence[Tensor], targets: Tensor, weights: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Return the sum of the critics' mean squared errors, and each sample's mean absolute one."""
    errors = [each - targets for each in values]
    loss = reduce(torch.add, [(weights * each.square()).mean() for each in errors])
    return loss, reduce(torch.add, [each.detach().abs() for each in errors]) / len(errors)


def smallest(values: Sequence[Tensor]) -> Tensor:
    return reduce(torch.minimum, values)


class ActorCritic(OffPolicyAgent):
    """For bounded continuous actions. The actor and the critics have an encoder each.

    Attributes:
        is_warming_up: 1 while it explores with uniformly random actions.
    """

    actor: Actor  # type: ignore[assignment]
    critic: Critics  # type: ignore[assignment]
    is_warming_up: Tensor

    def __init__(
        self,
        layout: Layout,
        options: NetworkOptions,
        outputs_per_action: int,
        critics: int,
        critic_layer_norm: bool,
        support: Tensor | None = None,
    ) -> None:
        super().__init__(layout, options)
        actions = layout.actions
        if actions.categories:
            others = "algorithm=ppo"
            if len(actions.categories) == 1 and not actions.continuous:
                others = "algorithm=dqn or ppo"
            raise UserError(
                f"SAC, TD3 and DDPG need Box actions, and these are {actions.space}. Use {others}."
            )
        if not np.isfinite(actions.reach).all():
            raise UserError(
                f"SAC, TD3 and DDPG need finite bounds, and {actions.space} lacks some. Give the"
                " space bounds, or use algorithm=ppo."
            )
        if actions.only_clips and (actions.reach > _WIDEST_CLIP).any():
            raise UserError(
                f"SAC, TD3 and DDPG explore all of {actions.space}, and for this simulator such"
                " bounds are only a clip. Clip at the actions' real range, or use algorithm=ppo. If"
                " that is their range, set env_conventions=false."
            )
        beta = options.noise_beta if options.exploration == "colored" else 0
        self.noise_layout = Noise(normals=actions.continuous, beta=beta)
        self.actor = Actor(layout, options, outputs_per_action * actions.continuous)
        self.critic = Critics(layout, options, critics, critic_layer_norm, support)
        self.action_bounds, self.spans_bounds = Bounds(actions, "squashed"), True
        self.register_buffer("is_warming_up", torch.zeros(()))

    @property
    def encoder(self) -> Encoder | UserEncoder:  # type: ignore[override]
        return self.actor.encoder

    def to_unit(self, actions: Tensor) -> Tensor:
        """Map the environment's bounds to [-1, 1]."""
        return (actions - self.action_bounds.centre) / self.action_bounds.reach


def uniform_from(normals: Tensor) -> Tensor:
    """Turn standard normals into uniforms in [-1, 1]."""
    return torch.erf(normals / math.sqrt(2))
