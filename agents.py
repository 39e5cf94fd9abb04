"""The agent: an encoder, optional memory, an actor and a critic, and the two normalisers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from briskrl.networks.distributions import ActionDistribution
from briskrl.networks.encoders import EncoderSetting, Observations, build_encoder
from briskrl.networks.layers import hidden_layers, mlp
from briskrl.networks.memory import Memory
from briskrl.networks.normalizers import ObservationNormalizer, RewardNormalizer
from briskrl.spaces.layout import Layout

_NO_VALUES = torch.zeros(0)


class Output(NamedTuple):
    policy: ActionDistribution
    values: Tensor  # (batch,), in units of the normalised reward
    state: Tensor  # (sequences, state_size), after the last step


class Agent(nn.Module):
    """An actor and a critic on the features of one encoder.

    Args:
        layout: the environment's spaces and how they are stored: `envs.layout`.
        actor_widths, critic_widths: the hidden layers.
        shared_layers: how many of the first of those are one trunk under both networks.
        recurrent: "gru" or "lstm" gives each network a core of `recurrent_size` before its layers.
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
    ) -> None:
        super().__init__()
        self.layout = layout
        actions, vector_size = layout.actions, layout.observations.vector_size
        self.obs_normalizer = (
            ObservationNormalizer(vector_size) if normalize_obs and vector_size else None
        )
        self.reward_normalizer = RewardNormalizer() if normalize_reward else None

        self.encoder = build_encoder(layout.observations, encoder)
        actor_inputs, critic_inputs = self.encoder.actor_size, self.encoder.critic_size
        self.actor_memory = Memory(recurrent, actor_inputs, recurrent_size) if recurrent else None
        self.critic_memory = Memory(recurrent, critic_inputs, recurrent_size) if recurrent else None
        self.state_size = 2 * self.actor_memory.state_size if self.actor_memory else 0
        if recurrent:
            actor_inputs = critic_inputs = recurrent_size

        shared = actor_widths[:shared_layers]
        self.trunk = hidden_layers(actor_inputs, shared, activation)
        if shared:
            actor_widths, critic_widths = actor_widths[len(shared) :], critic_widths[len(shared) :]
            actor_inputs = critic_inputs = shared[-1]

        # A small last layer starts the policy near uniform, or at the middle of the bounds.
        outputs = actions.logits + actions.continuous
        self.actor = mlp(actor_inputs, actor_widths, outputs, activation, gain=0.01)
        self.critic = mlp(critic_inputs, critic_widths, 1, activation, gain=1.0)
        with torch.no_grad():
            self.actor[-1].get_parameter("bias")[actions.logits :] = torch.tensor(actions.centre)
        log_std = torch.full((actions.continuous,), float(log_std_init))
        self.log_std = nn.Parameter(log_std) if actions.continuous else None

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
        if self.obs_normalizer:
            observations = {**observations, "vector": self.obs_normalizer(observations["vector"])}
        actor_features, critic_features = self.encoder(observations)

        if self.actor_memory and self.critic_memory:
            actor_state, critic_state = state.chunk(2, dim=1)
            actor_features, actor_state = self.actor_memory(actor_features, actor_state, starts)
            critic_features, critic_state = self.critic_memory(
                critic_features, critic_state, starts
            )
            state = torch.cat([actor_state, critic_state], dim=1)

        if self.trunk:
            is_same = critic_features is actor_features
            actor_features = self.trunk(actor_features)
            critic_features = actor_features if is_same else self.trunk(critic_features)

        policy = ActionDistribution(
            self.actor(actor_features).float(),  # float32 even under autocast: ratios need it
            self.layout.actions.categories,
            self.log_std,
            observations.get("mask"),
        )
        values = self.critic(critic_features).float().squeeze(1) if with_values else _NO_VALUES
        return Output(policy, values, state)

    def auxiliary_loss(self) -> Tensor | float:
        """Return a further loss for the last forward pass: the encoder's own, if it has one."""
        own = getattr(getattr(self.encoder, "module", None), "auxiliary_loss", None)
        return own() if own else 0.0
