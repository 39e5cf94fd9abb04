"""PPO under limits on an episode's costs: a critic and a Lagrange multiplier for each limit.

The multipliers follow a PID controller (Stooke, Achiam and Abbeel 2020, arXiv:2007.03964). Its
error, the critics' targets and the advantages are each divided by their own running size, so no
setting depends on the units of a cost.

This file uses only what docs/methods.md describes, so it can be copied and changed.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from briskrl.agents import Agent
from briskrl.algorithms.networks import NetworkOptions
from briskrl.backends.contract import LossSettings
from briskrl.config import Config
from briskrl.episodes import Episode
from briskrl.errors import UserError
from briskrl.policies import Parts
from briskrl.ppo import PPO, PPOLearner
from briskrl.rollouts import Batch, RolloutStorage, gae

PROPORTIONAL, INTEGRAL, DERIVATIVE = 0.8, 0.028, 1.5  # the gains, for an error of about 1
_SMOOTHING = 3  # updates, over which the error is averaged
_LONGEST_WAIT = 10  # updates without an episode that the integral makes up for
_LARGEST_CONTROL = 7.0  # a multiplier of 1,000. The reward counts for nothing by then
# It aims under the limit by the smaller of these shares of the limit and of the error's size, or
# half of all policies would be over it.
_MARGIN_OF_LIMIT, _MARGIN_OF_ERROR = 0.05, 0.25
# The error's size counts as at least this share of the limit, or of its own largest if that is less.
# The gains would else grow as the error shrinks, and set it swinging.
_LEAST_SIZE = 0.7
_OVERSHOOT = 0.3  # the weight of an action's distance beyond its bounds, beside a cost
_FEATURES = "constraints/features"
_MEMORY = 20  # updates, over which a running size is taken
_ROWS_AT_ONCE = 8192


@dataclass
class RunningSize:
    """The root mean square of the latest values."""

    squares: float = 0.0
    weight: float = 0.0
    count: int = 0

    def add(self, mean_square: float, memory: float = _MEMORY) -> float:
        """Return the size. It is 1 until a value has not been 0."""
        self.count += 1
        self.weight += (1 - self.weight) / memory
        self.squares += (mean_square - self.squares) / memory
        return math.sqrt(self.squares / self.weight) or 1.0


def _bounded(control: float) -> float:
    return min(max(0.0, control), _LARGEST_CONTROL)


class Constraint:
    """One limit: its controller, and the sizes of what concerns it."""

    def __init__(self, key: str, limit: float) -> None:
        self.info, self.sign = key.removeprefix("-"), -1 if key.startswith("-") else 1
        self.limit, self.multiplier = limit, 0.0
        self.costs: list[float] = []  # of the episodes that have ended since the last update
        self.error = self.integral = 0.0
        self.largest = 0.0  # that the error's size has been
        self.waited = 0  # updates since an episode ended
        self.sizes = {k: RunningSize() for k in ("error", "returns", "advantages")}

    def control(self, costs: list[float]) -> None:
        """Set the multiplier after a rollout, from the costs of the episodes that ended in it."""
        self.waited += 1
        if not costs:
            return
        updates, self.waited = min(self.waited, _LONGEST_WAIT), 0
        excess = np.array(costs) - self.limit
        size = self.sizes["error"].add(float(np.square(excess).mean()), _MEMORY / updates)
        margin = min(_MARGIN_OF_LIMIT * abs(self.limit), _MARGIN_OF_ERROR * size)
        self.largest = max(self.largest, size)
        size = max(size, _LEAST_SIZE * min(abs(self.limit), self.largest))
        error = (float(excess.mean()) + margin) / size
        rise = (error - self.error) * min(1, updates / _SMOOTHING)
        self.error += rise
        self.integral = _bounded(self.integral + INTEGRAL * updates * self.error)
        control = PROPORTIONAL * self.error + self.integral + DERIVATIVE * max(0.0, rise)
        self.multiplier = math.expm1(_bounded(control))  # so a large one is soon reached

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"sizes": {name: asdict(each) for name, each in self.sizes.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, sizes={k: RunningSize(**x) for k, x in state["sizes"].items()})


class Constraining:
    """The callback by which the learner sees the episodes, and changes the advantages."""

    def on_targets(self, run: Any, rollouts: RolloutStorage) -> None:
        run.learner.add_penalties(rollouts)

    def on_episode(self, run: Any, episode: Episode) -> None:
        if not episode.replayed:
            for each in run.learner.constraints.values():
                each.costs.append(each.sign * episode.info.get(f"sum/{each.info}", 0.0))


class ConstrainedPPOLearner(PPOLearner):
    """The cost critics read what the agent's own critic does, but are no part of the agent.

    So its policy loads, exports and is fine-tuned as any other.
    """

    corrects_lag = False

    def __init__(self, parts: Parts, ppo: PPO, config: Config) -> None:
        agent, rollouts, limits = parts.agent, parts.rollouts, config.constraints or {}
        if rollouts.num_games or not isinstance(agent, Agent):
            raise UserError("constraints need one agent, of the class Agent, and no game.")
        super().__init__(parts, ppo)
        self.constraints = {key: Constraint(key, limit) for key, limit in limits.items()}
        self._keys, self._reward_size = tuple(limits), RunningSize()
        self._clocks, self._longest = torch.zeros_like(rollouts.rewards[0]), 1.0
        first = {name: field[:1] for name, field in rollouts.observations.items()}
        inputs = self._features(first, rollouts.states[0], rollouts.starts[:1])[0].shape[-1] + 1
        network = NetworkOptions(activation=config.activation, orthogonal_init=True)
        size = config.critic_hidden_size or config.hidden_size
        widths = [size] * config.num_layers if isinstance(size, int) else size
        self.critics = nn.ModuleList(network.build_mlp(inputs, widths, 1, 1.0) for _ in limits)
        self.critics.to(rollouts.device)
        parts.optimizer.param_groups[-1]["params"] += self.critics.parameters()
        rollouts.extras[_FEATURES] = torch.zeros(rollouts.steps, rollouts.num_envs, inputs)
        for key in limits:
            rollouts.extras[f"{key}/returns"] = torch.zeros_like(rollouts.rewards)

    def start(self) -> None:
        self.group.broadcast_weights(self.critics)

    def update(self, rollouts: RolloutStorage) -> dict[str, float]:
        updates = self._reward_size.count
        statistics = super().update(rollouts)
        if self._reward_size.count == updates:
            raise UserError("constraints need PPO's own callbacks. Add to those of super().")
        return statistics

    def loss(
        self, agent: Agent, batch: Batch, settings: LossSettings
    ) -> tuple[Tensor, dict[str, Tensor]]:
        loss, statistics = super().loss(agent, batch, settings)
        for key, critic in zip(self._keys, self.critics, strict=True):
            values = critic(batch.extras[_FEATURES]).float().squeeze(1)
            value_loss = (values - batch.extras[f"{key}/returns"]).square().mean()
            loss = loss + settings.value_loss_coef * value_loss
            statistics = statistics | {f"value/{key}": value_loss}
        return loss, statistics

    @torch.no_grad()
    def add_penalties(self, rollouts: RolloutStorage) -> None:
        """Take each cost's advantages, times its multiplier, from those of the reward."""
        features, finals = self._with_time(*self._all_features(rollouts), rollouts)
        rollouts.extras[_FEATURES] = features[:-1]
        endings = rollouts.terminated, rollouts.truncated
        gamma, zeros = self.ppo.gamma, torch.zeros_like(rollouts.values)
        # Advantages below `advantage_noise` are shrunk, and a cost must count even then.
        reward_size = self._reward_size.add(self._mean_square(rollouts.advantages, rollouts))
        reward_size = max(reward_size, 2 * self.ppo.settings.advantage_noise)
        for (key, constraint), critic in zip(self.constraints.items(), self.critics, strict=True):
            sizes, costs = constraint.sizes, constraint.sign * rollouts.extras[constraint.info]
            for step, env in (~costs.isfinite()).nonzero()[:1].tolist():
                value = rollouts.extras[constraint.info][step, env]
                raise UserError(f"Environment {env}: info[{constraint.info!r}] is {value}.")
            constraint.control([x for own in self.group.gather(constraint.costs) for x in own])
            constraint.costs = []
            sums = gae(costs, zeros, zeros[1:], *endings, gamma, 1.0)
            costs = costs / sizes["returns"].add(self._mean_square(sums, rollouts))

            values, final_values = critic(features).squeeze(-1), torch.zeros_like(costs)
            final_values.view(-1)[rollouts.final_rows] = critic(finals).squeeze(-1)
            advantages = gae(costs, values, final_values, *endings, gamma, self.ppo.gae_lambda)
            rollouts.extras[f"{key}/returns"] = advantages + values[:-1]
            size = sizes["advantages"].add(self._mean_square(advantages, rollouts))
            rollouts.advantages -= constraint.multiplier * reward_size / size * advantages
        total = sum(each.multiplier for each in self.constraints.values())
        rollouts.advantages -= total * reward_size * _OVERSHOOT * self._overshoot(rollouts)
        rollouts.advantages /= 1 + total

    def _overshoot(self, rollouts: RolloutStorage) -> Tensor:
        """Return how far each action was beyond its bounds, in half their distance.

        A Gaussian can get there before its multiplier has risen. All its actions are then clipped
        to the same one, and no cost could bring it back.
        """
        actions = self.agent.layout.actions
        values = rollouts.actions[..., len(actions.categories) :]
        low, high, units = (values.new_tensor(x) for x in (*actions.bounds, actions.units))
        return ((values - values.clamp(low, high)).abs() / units).sum(dim=2)

    def _with_time(
        self, features: Tensor, finals: Tensor, rollouts: RolloutStorage
    ) -> tuple[Tensor, Tensor]:
        """Add each episode's age. What is still to be paid depends on it, observed or not."""
        steps = torch.arange(rollouts.steps + 1, device=features.device)[:, None]
        begun = torch.where(rollouts.starts, steps, -self._clocks).cummax(dim=0).values
        clocks = steps - begun
        self._clocks = clocks[-1]
        self._longest = max(self._longest, *self.group.gather(float(clocks.max())))
        at_end = clocks.flatten()[rollouts.final_rows] + 1
        return (
            torch.cat([features, clocks[..., None] / self._longest], dim=2),
            torch.cat([finals, at_end[:, None] / self._longest], dim=1),
        )

    def _mean_square(self, numbers: Tensor, rollouts: RolloutStorage) -> float:
        """Over all ranks. It is scaled first, since a float32 may not hold the squares."""
        real = rollouts.real(numbers)
        largest = float(real.abs().max()) if len(real) else 0.0
        own = largest**2 * float((real / largest).square().mean()) if largest else 0.0
        return float(np.mean(self.group.gather(own)))

    def _all_features(self, rollouts: RolloutStorage) -> tuple[Tensor, Tensor]:
        """Return those of every observation, and those of the truncated episodes' last ones."""
        last_steps, columns = np.divmod(rollouts.final_rows, rollouts.num_envs)
        # With memory, a last observation needs the state after its own step.
        cuts = {*range(0, rollouts.steps + 1, max(1, _ROWS_AT_ONCE // rollouts.num_envs))}
        cuts |= {rollouts.steps + 1, *(last_steps + 1 if self.agent.state_size else ())}
        state, pieces = rollouts.states[0], []
        final_states = state.new_zeros(len(columns), state.shape[1])
        for start, stop in pairwise(sorted(cuts)):
            fields = {name: field[start:stop] for name, field in rollouts.observations.items()}
            features, state = self._features(fields, state, rollouts.starts[start:stop])
            pieces.append(features)
            ended = np.flatnonzero(last_steps == stop - 1)
            final_states[ended] = state[columns[ended]]
        features = torch.cat(pieces)
        if not len(columns):
            return features, features[0, :0]
        finals = {name: field[None] for name, field in rollouts.final_observations.items()}
        no_starts = rollouts.starts.new_zeros(1, len(columns))
        return features, self._features(finals, final_states, no_starts)[0][0]

    @torch.no_grad()
    def _features(
        self, observations: Mapping[str, Tensor], state: Tensor, starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Take fields of (steps, envs, ...). Return the critic's inputs likewise, and the state."""
        agent = self.agent.eval()
        flat = agent.normalized_observations(
            {name: each.flatten(0, 1) for name, each in observations.items()}
        )
        _, features, state = agent.encoded_features(flat, state, starts.flatten())
        return features.unflatten(0, starts.shape), state

    def present_metrics(self) -> dict[str, float]:
        return {f"multiplier/{key}": each.multiplier for key, each in self.constraints.items()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "constraints": {key: each.state_dict() for key, each in self.constraints.items()},
            "critics": self.critics.state_dict(),
            "reward_size": asdict(self._reward_size),
            "clocks": self._clocks,
            "longest": self._longest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.critics.load_state_dict(state["critics"])
        self._reward_size = RunningSize(**state["reward_size"])
        self._clocks, self._longest = state["clocks"].to(self._clocks), state["longest"]
        for key, each in self.constraints.items():
            each.load_state_dict(state["constraints"][key])
