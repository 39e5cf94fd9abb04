"""The agent: an encoder, optional memory, an actor and a critic, and the two normalisers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from briskrl.errors import UserError
from briskrl.networks.bounded import ActionScale, Beta, Bounds, SquashedGaussian
from briskrl.networks.distributions import ActionDistribution, Distribution, gsde
from briskrl.networks.encoders import Encoder, EncoderSetting, Observations, build_encoder
from briskrl.networks.entities import Chooser, EntitySizes
from briskrl.networks.heads import PolicyKind
from briskrl.networks.layers import hidden_layers, initialize_as_pytorch, mlp
from briskrl.networks.memory import Memory
from briskrl.networks.normalizers import (
    ObservationNormalizer,
    RewardNormalizer,
    normalizers_of,
    set_normalizers,
)
from briskrl.spaces.layout import Layout
from briskrl.spaces.noise import Noise

_NO_VALUES = torch.zeros(0)
_LOG_STD_SHIFTS = (-10, 3)  # how far a state may move log_std


class Output(NamedTuple):
    policy: Distribution
    values: Tensor  # (batch,), in units of the normalised reward
    state: Tensor  # (sequences, state_size), after the last step


class Agent(nn.Module):
    """An actor and a critic on the features of one encoder.

    The arguments that are not listed are the config's keys. From `scale_actions` to
    `normalize_epsilon` they have other defaults here than in the config, so that a hook's own
    `Agent(layout)` behaves the same in every release.

    Args:
        layout: the environment's spaces and how they are stored: `envs.layout`.
        actor_widths, critic_widths: the hidden layers.
        shared_layers: how many of the first of those are one trunk under both networks.
        recurrent: "gru" or "lstm" gives each network a core of `recurrent_size` before its layers.

    Attributes:
        chooser: with `choose_from`, it scores each element, and the actor gives it a context.
        noise_layout: the random numbers that its distribution's `sample` is given.
        received_options: by which a run tells that a subclass has not handed one on.
    """

    def __init__(
        self,
        layout: Layout,
        *,
        encoder: EncoderSetting = "auto",
        actor_widths: Sequence[int] = (64, 64),
        critic_widths: Sequence[int] = (64, 64),
        shared_layers: int = 0,
        activation: str = "tanh",
        recurrent: str | None = None,
        recurrent_size: int = 64,
        log_std_init: float = 0.0,
        normalize_obs: bool = True,
        normalize_reward: bool = True,
        layer_norm: bool = False,
        orthogonal_init: bool = True,
        action_distribution: str = "gaussian",
        state_dependent_std: bool = False,
        exploration: str = "white",
        gsde_interval: int | None = None,
        noise_beta: float = 0.5,
        scale_actions: bool | str = False,
        obs_clip: float | None = 10.0,
        reward_clip: float | None = 10.0,
        normalize_epsilon: float = 1e-8,
        entity_size: int = 64,
        graph_layers: int = 3,
    ) -> None:
        super().__init__()
        self.layout = layout
        actions, vector_size = layout.actions, layout.observations.vector_size
        self.policy_kind = kind = PolicyKind(
            action_distribution, state_dependent_std, exploration, gsde_interval, noise_beta
        )
        kind.check(actions)
        self.received_options = vars(kind) | {
            "activation": activation,
            "recurrent": recurrent,
            "layer_norm": layer_norm,
            "orthogonal_init": orthogonal_init,
            "normalize_obs": normalize_obs,
            "normalize_reward": normalize_reward,
            "shared_layers": shared_layers,
            "log_std_init": log_std_init,
        }
        self.obs_normalizer = (
            ObservationNormalizer(vector_size, obs_clip, normalize_epsilon)
            if normalize_obs and vector_size
            else None
        )
        if normalize_obs and layout.observations.sets:
            self.set_normalizers = set_normalizers(layout.observations, obs_clip, normalize_epsilon)
        self.reward_normalizer = (
            RewardNormalizer(clip=reward_clip, epsilon=normalize_epsilon)
            if normalize_reward
            else None
        )

        sizes = EntitySizes(entity_size, graph_layers)
        self.encoder = build_encoder(layout.observations, encoder, sizes)
        actor_inputs, critic_inputs = self.encoder.actor_size, self.encoder.critic_size
        self.actor_memory = Memory(recurrent, actor_inputs, recurrent_size) if recurrent else None
        self.critic_memory = Memory(recurrent, critic_inputs, recurrent_size) if recurrent else None
        self.state_size = 2 * self.actor_memory.state_size if self.actor_memory else 0
        if recurrent:
            actor_inputs = critic_inputs = recurrent_size

        shared = actor_widths[:shared_layers]
        if shared and actor_inputs != critic_inputs:
            raise UserError("The critic sees more than the actor, so shared_layers must be 0.")
        self.trunk = hidden_layers(actor_inputs, shared, activation, layer_norm)
        if shared:
            actor_widths, critic_widths = actor_widths[len(shared) :], critic_widths[len(shared) :]
            actor_inputs = critic_inputs = shared[-1]

        # A small last layer starts the policy near uniform, or at the middle of the bounds.
        outputs = entity_size if layout.choosing else kind.outputs(actions)
        self.actor = mlp(actor_inputs, actor_widths, outputs, activation, 0.01, layer_norm)
        self.critic = mlp(critic_inputs, critic_widths, 1, activation, 1.0, layer_norm)
        self.chooser = Chooser(layout.choosing.structure, sizes) if layout.choosing else None
        if not orthogonal_init:
            initialize_as_pytorch(self.encoder if isinstance(self.encoder, Encoder) else None)
            initialize_as_pytorch(self.actor_memory, self.critic_memory)
            initialize_as_pytorch(self.trunk, self.actor, self.critic, self.chooser)
        self.spans_bounds = action_distribution != "gaussian" or actions.is_scaled(scale_actions)
        self.action_scale: ActionScale | None = None
        if action_distribution != "gaussian":
            self.action_bounds = Bounds(actions, action_distribution)
        elif self.spans_bounds:
            self.action_scale = ActionScale.of(actions)
        else:
            means = self.actor[-1].get_parameter("bias").data[actions.logits :]
            means[: actions.continuous] += torch.tensor(actions.centre)

        features = [actor_inputs, *actor_widths][-1]
        shape = kind.log_std_shape(actions, features)
        self.log_std = nn.Parameter(torch.full(shape, float(log_std_init))) if shape else None
        self.noise_layout = kind.noise(actions, features)

    def forward(
        self, observations: Observations, state: Tensor, starts: Tensor, with_values: bool = True
    ) -> Output:
        """Compute the policy and the value.

        Args:
            observations: raw fields, each (batch, ...). With memory, the batch is
                (steps * sequences), with the first step of every sequence first.
            state: (sequences, state_size), before the first step. Without memory it is ignored.
            starts: (batch,), true on the first observation of an episode.
            with_values: if false the critic's layers are skipped, and the values are empty.
        """
        observations = self.normalized_observations(observations)
        actor_features, critic_features, state = self.encoded_features(observations, state, starts)

        if self.trunk:
            is_same = critic_features is actor_features
            actor_features = self.trunk(actor_features)
            critic_features = actor_features if is_same else self.trunk(critic_features)

        mask = observations.get("mask")
        if self.chooser:
            logits = self.chooser(observations, self.actor(actor_features))
            policy: Distribution = ActionDistribution(logits, (logits.shape[1],), None, mask)
        else:
            policy = self.build_distribution(actor_features, mask)
        values = self.critic(critic_features).float().squeeze(1) if with_values else _NO_VALUES
        return Output(policy, values, state)

    def normalized_observations(self, observations: Observations) -> Observations:
        """Return the observations as the encoder takes them."""
        normalized = {name: each(observations[name]) for name, each in normalizers_of(self).items()}
        return {**observations, **normalized}

    def encoded_features(
        self, normalized: Observations, state: Tensor, starts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return what the encoder and any memory give the actor and the critic; and the state."""
        actor_features, critic_features = self.encoder(normalized)
        if self.actor_memory and self.critic_memory:
            actor_state, critic_state = state.chunk(2, dim=1)
            actor_features, actor_state = self.actor_memory(actor_features, actor_state, starts)
            critic_features, critic_state = self.critic_memory(
                critic_features, critic_state, starts
            )
            state = torch.cat([actor_state, critic_state], dim=1)
        return actor_features, critic_features, state

    def build_distribution(self, features: Tensor, mask: Tensor | None) -> Distribution:
        """Return the policy, from the actor's inputs and the mask of legal choices, if any."""
        kind, actions = self.policy_kind, self.layout.actions
        log_std: Tensor | None = self.log_std
        explore = None
        if kind.exploration == "gsde":
            *hidden, head = self.actor
            for layer in hidden:
                features = layer(features)
            outputs = head(features).float()
            log_std, explore = gsde(features, self.get_parameter("log_std"))
        else:
            outputs = self.actor(features).float()  # float32 even under autocast: ratios need it
        if kind.state_dependent_std:
            outputs, shifts = outputs.split(actions.logits + actions.continuous, dim=1)
            log_std = self.get_parameter("log_std") + shifts.clamp(*_LOG_STD_SHIFTS)

        categories = actions.categories
        if kind.action_distribution == "beta":
            return Beta(outputs, categories, mask, self.action_bounds)
        if kind.action_distribution == "squashed":
            return SquashedGaussian(outputs, categories, log_std, mask, explore, self.action_bounds)
        if self.action_scale is not None:
            return self.action_scale.gaussian(outputs, categories, log_std, mask, explore)
        return ActionDistribution(outputs, categories, log_std, mask, explore)

    def auxiliary_loss(self) -> Tensor | float:
        """Return a further loss for the last forward pass: the encoder's own, if it has one."""
        own = getattr(getattr(self.encoder, "module", None), "auxiliary_loss", None)
        return own() if own else 0.0


def noise_layout_of(agent: Agent) -> Noise:
    """`build_agent` may return a module that acts like an `Agent`, and lacks this attribute."""
    return getattr(agent, "noise_layout", agent.layout.actions.noise)


def initial_log_std(continuous_actions: int) -> float:
    """Return PPO's `log_std_init=auto`: noise of total length about 1, shared among the actions.

    One action needs all of it to explore. With that much on each of many, a body only twitches.
    The floor is higher for a few actions: with less, BipedalWalker learns to stand still.
    """
    floor = math.log(1 / math.sqrt(2)) if continuous_actions <= 4 else -1.0
    return max(floor, math.log(1 / math.sqrt(max(1, continuous_actions))))
