"""From drawn rows to a batch of transitions or of sequences. This is recorded with the loss."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from briskrl.replay.ring import Slots
from briskrl.spaces.extras import Extras

Drawn = Mapping[str, Tensor]  # "rows", and whatever the buffer's parts and the learner add
RewardScale = Callable[[Tensor], Tensor] | None
Observations = dict[str, Tensor]
# From steps' observations, actions, next observations, terminations and rewards to other rewards.
Relabel = Callable[[Observations, Tensor, Observations, Tensor, Tensor], Tensor]


class Transitions(NamedTuple):
    """The target for Q(observations, actions) is returns + discounts * V(next_observations)."""

    observations: Observations  # raw
    actions: Tensor  # (batch, width), in the environment's units
    returns: Tensor  # the discounted sum of up to n rewards, after any reward normaliser
    discounts: Tensor  # gamma to the number of those; 0 if the episode terminated
    next_observations: Observations  # after them
    weights: Tensor | float  # of importance, for prioritised replay
    noise: Tensor | None  # standard normals, if the learner asks for some
    extras: Mapping[str, Tensor]  # of the step of `actions` alone, whatever n is


class Sequences(NamedTuple):
    """Neighbouring slots, which may hold several episodes: a burn-in, the steps, and n more."""

    observations: Observations  # (slots * sequences, ...), every sequence's first slot first
    starts: Tensor  # (slots * sequences,)
    state: Tensor  # (sequences, state_size), as it was when the first slot was played
    # These are (steps, sequences), for the slots after the burn-in.
    counts: Tensor  # 1 for a step, and 0 for a slot from which no action was taken
    actions: Tensor
    returns: Tensor
    discounts: Tensor
    next_slots: Tensor  # where each return ends, counted from the end of the burn-in
    weights: Tensor | float  # (sequences,)
    extras: Mapping[str, Tensor]  # (steps, sequences, ...), valid where `counts` is 1


def n_step_returns(rewards: Tensor, is_step: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Return the sum of gamma^k * rewards[k], up to the first slot that is no step, and that k.

    Args:
        rewards, is_step: (..., n), of a slot and those after it.
    """
    counts = (~is_step).float().cumsum(dim=-1) == 0
    powers = gamma ** torch.arange(rewards.shape[-1], device=rewards.device)
    return torch.where(counts, rewards * powers, 0).sum(dim=-1), counts.float().sum(dim=-1)


class TransitionReader(NamedTuple):
    """Gathers `Transitions` from the drawn rows.

    Args:
        goal_columns: where a drawn "goals" goes in the vector field.
    """

    slots: Slots
    gamma: float
    n_step: int
    goal_columns: slice | None = None
    relabel: Relabel | None = None

    def __call__(self, drawn: Drawn, scale: RewardScale) -> Transitions:
        slots, rows = self.slots, drawn["rows"]
        ahead = slots.after(rows[:, None], torch.arange(self.n_step, device=rows.device))
        rewards = drawn["rewards"][:, None] if "rewards" in drawn else slots.read("rewards", ahead)
        rewards = scale(rewards) if scale else rewards
        if self.relabel:
            before, actions, after, ended = steps_at(slots, ahead)
            before, after = self._with_goals(before, drawn), self._with_goals(after, drawn)
            steps = before, actions, after, drawn.get("ends", ended), rewards.flatten()
            rewards = self.relabel(*steps).view(ahead.shape)
        returns, counts = n_step_returns(rewards, slots.read("is_step", ahead), self.gamma)
        next_rows = slots.after(rows, counts.long())
        ends = drawn["ends"] if "ends" in drawn else slots.read("is_terminal", next_rows)
        return Transitions(
            observations=self._with_goals(slots.read_observations(rows), drawn),
            actions=slots.read("actions", rows),
            returns=returns,
            discounts=_discounts(self.gamma, self.n_step, counts, ends),
            next_observations=self._with_goals(slots.read_observations(next_rows), drawn),
            weights=drawn.get("weights", 1.0),
            noise=drawn.get("noise"),
            extras=slots.extras.map(lambda tensor: tensor[rows]),
        )

    def _with_goals(self, observations: Observations, drawn: Drawn) -> Observations:
        if self.goal_columns is None:
            return observations
        vector, columns = observations["vector"], self.goal_columns
        pieces = [vector[:, : columns.start], drawn["goals"], vector[:, columns.stop :]]
        return observations | {"vector": torch.cat(pieces, dim=1)}


class SequenceReader(NamedTuple):
    """Gathers `Sequences`, each of which begins at a drawn row."""

    slots: Slots
    gamma: float
    n_step: int
    burn_in: int
    length: int
    relabel: Relabel | None = None

    def __call__(self, drawn: Drawn, scale: RewardScale) -> Sequences:
        slots, firsts = self.slots, drawn["rows"]
        offsets = torch.arange(self.burn_in + self.length + self.n_step, device=firsts.device)
        every = slots.after(firsts, offsets[:, None])
        rows = every[self.burn_in : self.burn_in + self.length]
        ahead = slots.after(rows[..., None], offsets[: self.n_step])
        # Each reward is in several returns, and is read and relabelled only once.
        reward_rows = every[self.burn_in : -1]
        rewards = slots.read("rewards", reward_rows)
        rewards = scale(rewards) if scale else rewards
        if self.relabel:
            rewards = self.relabel(*steps_at(slots, reward_rows), rewards.flatten()).view(
                reward_rows.shape
            )
        rewards = torch.stack([rewards[k : k + self.length] for k in range(self.n_step)], dim=2)
        returns, steps = n_step_returns(rewards, slots.read("is_step", ahead), self.gamma)
        ends = slots.read("is_terminal", slots.after(rows, steps.long()))
        return Sequences(
            observations=slots.read_observations(every.flatten()),
            starts=slots.read("starts", every.flatten()),
            state=slots.read("states", firsts),
            counts=slots.read("is_step", rows).float(),
            actions=slots.read("actions", rows)[..., 0].long(),
            returns=returns,
            discounts=_discounts(self.gamma, self.n_step, steps, ends),
            next_slots=offsets[: self.length, None] + steps.long(),
            weights=drawn.get("weights", 1.0),
            extras=slots.extras.map(lambda tensor: tensor[rows]),
        )


def steps_at(slots: Slots, rows: Tensor) -> tuple[Observations, Tensor, Observations, Tensor]:
    """Return their observations, actions, next observations and terminations."""
    rows = rows.flatten()
    next_rows = slots.after(rows, torch.ones_like(rows))
    before, after = slots.read_observations(rows), slots.read_observations(next_rows)
    return before, slots.read("actions", rows), after, slots.read("is_terminal", next_rows)


def _discounts(gamma: float, n_step: int, steps: Tensor, is_terminal: Tensor) -> Tensor:
    powers = gamma ** torch.arange(n_step + 1, device=steps.device)
    return torch.where(is_terminal, 0, powers[steps.long()])


def on_device(batch: Transitions | Sequences, device: torch.device) -> Transitions | Sequences:
    """Move a batch, from a ring that stays on the host."""

    def moved(value: object) -> object:
        if isinstance(value, Extras):
            return value.map(lambda tensor: tensor.to(device))
        if isinstance(value, dict):
            return {name: field.to(device) for name, field in value.items()}
        return value.to(device) if isinstance(value, Tensor) else value

    return type(batch)._make(map(moved, batch))
