"""Recurrent DQN: R2D2 (Kapturowski et al. 2019, ICLR) with one learner, which rlpyt named R2D1.

A sequence starts from the recurrent state with which it was played. That state is stale, so its
first slots, the burn-in, only bring the state up to date.
"""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from briskrl.algorithm import Algorithm
from briskrl.algorithms.dqn import DQN, DQNSettings, QAgent, QAlgorithm, QNetwork, QSettings
from briskrl.algorithms.networks import NetworkOptions, auxiliary_loss
from briskrl.algorithms.off_policy import Statistics
from briskrl.backends.torch_actor import TorchCritic
from briskrl.config import Config
from briskrl.errors import UserError
from briskrl.networks.distributions import best_legal
from briskrl.replay.batches import Sequences
from briskrl.rollouts import RolloutStorage
from briskrl.settings.options import POLICY, option
from briskrl.spaces.layout import Layout

_SLOPE = 1e-3  # which keeps the inverse of `rescale` from growing too fast
_SHARE_OF_LARGEST = 0.9  # in a sequence's priority. The rest is its mean error


# fmt: off
@dataclass
class R2D1Settings(QSettings):
    """Sequences."""

    section = "r2d1"
    atoms = value_range = None
    burn_in: int = option(8, "Steps before each sequence that only refresh its stored recurrent state, and give no loss.", least=0, most=10_000)
    sequence_length: int = option(32, "Steps per training sequence, not counting burn-in. minibatch_size counts sequences.", least=1, most=10_000)
    value_rescaling: bool = option(True, "Learn values on a roughly square-root scale, so that rewards need no clipping.", shapes=POLICY)
# fmt: on


def rescale(values: Tensor) -> Tensor:
    """Return sign(x) (sqrt(|x| + 1) - 1) + slope * x (Pohlen et al. 2018, arXiv:1805.11593)."""
    return values / ((values.abs() + 1).sqrt() + 1) + _SLOPE * values


def unscale(outputs: Tensor) -> Tensor:
    """Invert `rescale`, in a form that cancels no digits."""
    linear = 1 + 2 * _SLOPE
    root = 2 * outputs / (linear + (linear**2 + 4 * _SLOPE * outputs.abs()).sqrt())
    return root * (root.abs() + 2)


class RecurrentQAgent(QAgent):
    def __init__(self, layout: Layout, options: NetworkOptions, settings: R2D1Settings) -> None:
        super().__init__(layout, options, cast(DQNSettings, settings))
        self.is_rescaled = settings.value_rescaling

    def q_values(self, outputs: Tensor) -> Tensor:
        return unscale(outputs.squeeze(-1)) if self.is_rescaled else outputs.squeeze(-1)


def after_burn_in(network: QNetwork, batch: Sequences, burn_in: int) -> Tensor:
    """Return the outputs, (slots, sequences, actions), of the slots after the burn-in."""
    state, split = batch.state, burn_in * len(batch.state)
    if burn_in:
        with torch.no_grad():
            first = {name: field[:split] for name, field in batch.observations.items()}
            _, state = network.unroll(first, state, batch.starts[:split])
    rest = {name: field[split:] for name, field in batch.observations.items()}
    outputs, _ = network.unroll(rest, state, batch.starts[split:])
    return outputs.squeeze(-1).unflatten(0, (-1, len(state)))


def r2d1_loss(
    agent: RecurrentQAgent, target: QNetwork, batch: Sequences, settings: R2D1Settings
) -> tuple[Tensor, Statistics]:
    """Return the loss of one batch, and the statistics that are logged as `loss/<name>`."""
    batch = batch._replace(observations=agent.normalize(batch.observations))
    outputs = after_burn_in(agent.network, batch, settings.burn_in)
    with torch.no_grad():
        next_outputs = after_burn_in(target, batch, settings.burn_in)
        mask = batch.observations.get("mask")
        if mask is not None:
            mask = mask.unflatten(0, (-1, len(batch.state)))[settings.burn_in :]
        best = best_legal(outputs if settings.double else next_outputs, mask)
        next_values = agent.q_values(next_outputs.gather(2, best)).gather(0, batch.next_slots)
        targets = batch.returns + batch.discounts * next_values
        targets = rescale(targets) if agent.is_rescaled else targets

    taken = outputs[: len(batch.actions)].gather(2, batch.actions[..., None])
    errors = (taken.squeeze(2) - targets) * batch.counts
    steps = batch.counts.sum().clamp(min=1)
    loss = 0.5 * (batch.weights * errors.square()).sum() / steps

    with torch.no_grad():
        sizes = errors.abs()
        means = sizes.sum(dim=0) / batch.counts.sum(dim=0).clamp(min=1)
        priorities = _SHARE_OF_LARGEST * sizes.amax(dim=0) + (1 - _SHARE_OF_LARGEST) * means
        q_value = (agent.q_values(taken) * batch.counts).sum() / steps
    statistics = {"critic": loss, "q_value": q_value, "td_error": priorities}
    return loss + auxiliary_loss(agent.encoder), statistics


class R2D1(DQN):
    checkpoint_key = "r2d1"

    def loss(  # type: ignore[override]
        self, agent: RecurrentQAgent, batch: Sequences, settings: R2D1Settings
    ) -> tuple[Tensor, Statistics]:
        target = self.target["network"]
        assert isinstance(target, QNetwork)
        return r2d1_loss(agent, target, batch, settings)

    def prepare(self, rollouts: RolloutStorage) -> None:
        """Workers send only an unroll's first state, so the others are computed again."""
        if rollouts.is_lagged and rollouts.steps > 1:
            TorchCritic(self.agent, rollouts).recompute()


class R2D1Algorithm(QAlgorithm):
    Settings, agent_class, learner_class = R2D1Settings, RecurrentQAgent, R2D1
    shared_keys = Algorithm.shared_keys | {"recurrent", "recurrent_size", "dataset.replay"}
    shared_keys |= {f"replay_buffer.{key}" for key in ("size", "start", "updates_per_frame")}
    shared_keys |= {f"replay_buffer.{key}" for key in ("n_step", "priority", "importance")}

    def check(self, config: Config) -> None:
        super().check(config)
        if not config.recurrent:
            raise UserError(
                "algorithm=r2d1 needs recurrent=gru or lstm, also of a load_path. Without memory"
                " it is algorithm=dqn."
            )

    def sequences(self) -> tuple[int, int]:
        return self.settings.burn_in, self.settings.sequence_length
