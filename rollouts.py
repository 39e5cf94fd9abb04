"""Storage for one rollout, the targets computed from it, and its minibatches."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from briskrl.devices import to_device
from briskrl.minibatches import Array, Minibatch, Moments, Shuffle
from briskrl.spaces.extras import Extras, RolloutExtras
from briskrl.spaces.layout import Layout


class Batch(NamedTuple):
    """A minibatch's tensors, as they were when collected."""

    observations: dict[str, Tensor]
    state: Tensor
    starts: Tensor
    actions: Tensor
    real: Tensor | slice  # picks the steps that count. The fields below hold only those
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor
    moments: Moments | None = None
    next_observations: Mapping[str, Tensor] = {}  # what each action led to, for all steps
    extras: Mapping[str, Tensor] = Extras()  # `rollouts.extras`, for the steps that count


def numpy_if_cpu(array: Array) -> Array:
    """Return a CPU tensor's NumPy view, whose calls cost a fifth of torch's; else the array."""
    return array.numpy() if isinstance(array, Tensor) and array.is_cpu else array


def discounted_sum(terms: Array, discounts: Array) -> Array:
    """Solve x[t] = terms[t] + discounts[t] * x[t + 1] along the first axis, with 0 after the end.

    Each pass doubles the span that is summed, so 2,048 steps take 11 passes, on any device.
    """
    result = 1 * terms  # a copy, of either kind of array
    sums, factors, span = numpy_if_cpu(result), numpy_if_cpu(discounts)[:-1], 1
    while span < len(sums):
        sums[:-span] += factors * sums[span:]
        factors, span = factors[:-span] * factors[span:], 2 * span
    return result


def gae(
    rewards: Array,
    values: Array,
    final_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: float,
    gae_lambda: float,
) -> Array:
    """Generalised advantage estimation (Schulman et al. 2016, arXiv:1506.02438, equation 16).

        delta[t] = rewards[t] + gamma * V(next observation) - values[t]
        A[t] = delta[t] + gamma * lambda * A[t + 1], within one episode

    Args:
        values: (steps + 1, envs). The others are (steps, envs).
        final_values: where `truncated`, the value of that episode's true last observation.
    """
    deltas = _deltas(rewards, values, final_values, terminated, truncated, gamma)
    return discounted_sum(deltas, gamma * gae_lambda * ~(terminated | truncated))


def vtrace(
    rewards: Tensor,
    values: Tensor,
    final_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    log_rhos: Tensor,
    gamma: float,
    gae_lambda: float,
    limits: tuple[float, float],
) -> tuple[Tensor, Tensor]:
    """Return V-trace's advantages and value targets v (Espeholt et al. 2018, arXiv:1802.01561).

        rho[t] = min(limits[0], ratio[t]), c[t] = lambda * min(limits[1], ratio[t])
        (v - V)[t] = rho[t] * delta[t] + gamma * c[t] * (v - V)[t + 1], within one episode
        A[t] = rho[t] * (delta[t] + gamma * lambda * (v - V)[t + 1])

    With every ratio 1 this is `gae`, whose arguments it takes.

    Args:
        log_rhos: the log of each action's probability now, over that when it was taken.
    """
    rhos, traces = (log_rhos.exp().clamp(max=limit) for limit in limits)
    deltas = _deltas(rewards, values, final_values, terminated, truncated, gamma)
    discounts = gamma * gae_lambda * ~(terminated | truncated)
    corrections = discounted_sum(rhos * deltas, discounts * traces)
    deltas[:-1] += discounts[:-1] * corrections[1:]
    return rhos * deltas, values[:-1] + corrections


def _deltas(
    rewards: Array,
    values: Array,
    final_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: float,
) -> Array:
    where: Any = torch.where if isinstance(values, Tensor) else np.where
    next_values = where(terminated, 0, where(truncated, final_values, values[1:]))
    return rewards + gamma * next_values - values[:-1]


class RolloutStorage:
    """Tensors of (steps, envs, ...), allocated once on the training device.

    Observations, states, starts and values have one more step: the one after the last action.
    Observations are raw, actions are as drawn, and rewards are the environment's own.
    """

    # In games of several agents, a column holds one agent's moves, padded with void steps.
    num_games: int | None = None
    shuffles_on_device = False  # and draws noise there: a GPU simulator's rollouts are large
    after_targets: Callable[["RolloutStorage"], None] | None = None  # the callbacks' `on_targets`

    def __init__(
        self, steps: int, num_envs: int, layout: Layout, state_size: int, device: torch.device
    ) -> None:
        self.steps, self.num_envs, self.layout, self.device = steps, num_envs, layout, device

        def zeros(length: int, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(length, num_envs, *shape, dtype=dtype, device=device)

        # The sampler and its actor fill these.
        self.observations = {
            name: zeros(steps + 1, *shape, dtype=getattr(torch, dtype.name))
            for name, (shape, dtype) in layout.observations.fields.items()
        }
        self.states = zeros(steps + 1, state_size)  # before the observation, and before any reset
        self.starts = zeros(steps + 1, dtype=torch.bool)  # the observation is an episode's first
        self.actions = zeros(steps, layout.actions.width)
        self.log_probs = zeros(steps)
        self.rewards = zeros(steps)
        self.terminated = zeros(steps, dtype=torch.bool)
        self.truncated = zeros(steps, dtype=torch.bool)
        self._extras = RolloutExtras(steps, num_envs, device)
        self._extras.update({key: zeros(steps) for key in layout.encoding.step_infos})
        # The true last observation of each truncated episode, and its step * num_envs + column.
        self.final_observations = {
            name: field.new_zeros(0, *field.shape[2:]) for name, field in self.observations.items()
        }
        self.final_rows = np.zeros(0, np.int64)
        # The same of every episode that ended, and at its last step its place among them. A tape
        # may read these, so they keep their memory until they must grow.
        self._lasts = {name: field[0].clone() for name, field in self.observations.items()}
        self._last_places = zeros(steps, dtype=torch.int64)
        # Steps that were no real experience, such as a vector environment's filler after an
        # episode. It stays on the host, where minibatches are drawn.
        self.void = np.zeros((steps, num_envs), bool)
        # With sampler=async older weights played the steps, and a column may be any environment's.
        self.is_lagged = False
        self.env_ids = np.arange(num_envs)

        # The learner fills these.
        self.values = zeros(steps + 1)
        self.final_values = zeros(steps)
        self.log_rhos: Tensor | None = None  # if it is lagged: see `vtrace`
        self.advantages = zeros(steps)
        self.returns = zeros(steps)
        self.carried = zeros(1)[0]  # each column's discounted rewards before this rollout
        self.carried_by_env = np.zeros(num_envs, np.float32)  # if it is lagged: after it

    @property
    def extras(self) -> RolloutExtras:
        """Each key of `step_infos`, and any tensors of (steps, envs, ...) that a method adds."""
        return self._extras

    @extras.setter
    def extras(self, tensors: Mapping[str, Tensor]) -> None:
        self._extras.update(tensors)

    @property
    def size(self) -> int:
        return self.steps * self.num_envs

    @property
    def frames(self) -> int:
        return self.steps * self.num_games if self.num_games else self.size

    def resized(self, steps: int, num_envs: int) -> "RolloutStorage":
        return RolloutStorage(steps, num_envs, self.layout, self.states.shape[-1], self.device)

    def real(self, tensor: Tensor) -> Tensor:
        """Return the entries of the steps that are not void, as one batch in order of time."""
        flat = tensor[: self.steps].flatten(0, 1)
        if not self.void.any():
            return flat
        return flat[to_device(np.flatnonzero(~self.void), self.device)]

    def store_last_observations(
        self, rows: np.ndarray, fields: Mapping[str, Array], truncated: np.ndarray | None = None
    ) -> None:
        """Keep the last observations of the episodes that ended at these rows, some `truncated`."""
        count = len(rows)
        for name, field in fields.items():
            if count > len(self._lasts[name]):
                room = min(4 * count, self.size)
                self._lasts[name] = self._lasts[name].new_zeros(room, *field.shape[1:])
            numpy_if_cpu(self._lasts[name])[:count] = self._on_device(field)
        places = numpy_if_cpu(self._last_places).reshape(-1)
        places[self._on_device(rows)] = self._on_device(np.arange(count))
        if truncated is not None and (len(self.final_rows) or truncated.any()):
            self.final_rows, chosen = rows[truncated], self._on_device(np.flatnonzero(truncated))
            self.final_observations = {
                name: torch.as_tensor(numpy_if_cpu(x)[chosen]) for name, x in self._lasts.items()
            }

    def _on_device(self, array: Array) -> Array:
        return array if self._last_places.is_cpu else to_device(array, self.device)

    def next_observations(self) -> dict[str, Tensor]:
        """Return what each action led to, as (steps, envs, ...): never the next episode's first."""
        fields = self.gather_next(torch.arange(self.size, device=self.device))
        return {name: field.unflatten(0, (self.steps, -1)) for name, field in fields.items()}

    def last_observations(
        self, steps: np.ndarray | int, columns: np.ndarray | int
    ) -> dict[str, Array]:
        """Return those of the episodes that ended at these places; on the CPU, as NumPy arrays."""
        places = numpy_if_cpu(self._last_places)[steps, columns]
        return {name: numpy_if_cpu(field)[places] for name, field in self._lasts.items()}

    def gather_next(self, rows: Tensor) -> dict[str, Tensor]:
        after = rows + self.num_envs
        has_ended = self.starts.flatten().index_select(0, after)
        places = self._last_places.flatten().index_select(0, rows)
        return {
            name: torch.where(
                has_ended.view(-1, *[1] * (field.ndim - 2)),
                self._lasts[name].index_select(0, places),
                field.flatten(0, 1).index_select(0, after),
            )
            for name, field in self.observations.items()
        }

    def discounted_rewards(self, gamma: float) -> Tensor:
        """Return each episode's discounted sum so far, and carry it on to the next rollout."""
        discounts = gamma * ~self.starts[:-1]
        terms = self.rewards.clone()
        terms[0] += discounts[0] * self.carried
        sums = discounted_sum(terms.flip(0), discounts.flip(0)).flip(0)
        self.carried.copy_(sums[-1])
        return sums

    def carry_between_columns(self, gamma: float) -> None:
        """Set `carried` for a lagged rollout, from each environment's previous column."""
        discounts = gamma * ~self.starts[:-1].cpu().numpy()
        # What is left at the column's end of a reward just before each step, and of one at it.
        before = np.cumprod(discounts[::-1], axis=0)[::-1]
        at = np.vstack([before[1:], np.ones(self.num_envs)])
        own = (at * self.rewards.cpu().numpy()).sum(axis=0)
        carried = np.zeros(self.num_envs, np.float32)
        for column, env in enumerate(self.env_ids):
            carried[column] = self.carried_by_env[env]
            self.carried_by_env[env] = own[column] + before[0, column] * carried[column]
        self.carried.copy_(torch.from_numpy(carried))

    def compute_targets(
        self, rewards: Tensor, gamma: float, gae_lambda: float, limits: tuple[float, float]
    ) -> None:
        """Fill `advantages` and `returns`, from rewards on the critic's scale."""
        steps = rewards, self.values, self.final_values, self.terminated, self.truncated
        if self.log_rhos is None:
            rewards, values, finals, terminated, truncated = map(numpy_if_cpu, steps)
            advantages = gae(rewards, values, finals, terminated, truncated, gamma, gae_lambda)
            numpy_if_cpu(self.advantages)[:] = advantages
            numpy_if_cpu(self.returns)[:] = advantages + values[:-1]
        else:
            targets = vtrace(*steps, self.log_rhos, gamma, gae_lambda, limits)
            self.advantages[:], self.returns[:] = targets
        if self.after_targets:
            self.after_targets(self)

    def minibatches(self, size: float, generator: np.random.Generator) -> Iterator[Minibatch]:
        """Split the rollout at random into minibatches of `size` steps, which may be a fraction."""
        device = self.device if self.shuffles_on_device else None
        shuffle = Shuffle(self.void, generator, bool(self.num_games), device)
        return shuffle.of_sequences(size) if self.states.shape[-1] else shuffle.of_steps(size)

    def batch(self, rows: Tensor, sequences: int, real: Tensor | None) -> Batch:
        """Gather a minibatch. A row is step * num_envs + env."""

        def gather(tensor: Tensor, rows: Tensor = rows) -> Tensor:
            return tensor.flatten(0, 1).index_select(0, rows)

        scored = rows if real is None else rows[real]
        return Batch(
            observations={name: gather(field) for name, field in self.observations.items()},
            state=gather(self.states, rows[:sequences]),
            starts=gather(self.starts),
            actions=gather(self.actions),
            real=slice(None) if real is None else real,
            log_probs=gather(self.log_probs, scored),
            values=gather(self.values, scored),
            advantages=gather(self.advantages, scored),
            returns=gather(self.returns, scored),
            next_observations=_NextObservations(self, rows),
            extras=self.extras.map(lambda tensor: gather(tensor, scored)),
        )


class _NextObservations(Mapping[str, Tensor]):
    """Gathered only if a loss reads them."""

    def __init__(self, rollouts: RolloutStorage, rows: Tensor) -> None:
        self._rollouts, self._rows = rollouts, rows
        self._fields: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        self._fields = self._fields or self._rollouts.gather_next(self._rows)
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rollouts.observations)

    def __len__(self) -> int:
        return len(self._rollouts.observations)
