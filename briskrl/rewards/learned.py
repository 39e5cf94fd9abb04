"""Put a reward model between the sampler and any learner, and let it learn."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from briskrl.backends.engine import BackendOptions
from briskrl.distributed import ProcessGroup
from briskrl.errors import UserError, notify, require_finite_statistics
from briskrl.replay.batches import steps_at
from briskrl.replay.buffer import ReplayBuffer
from briskrl.rewards.model import Experience, RewardModel, Tensors
from briskrl.rewards.stepping import ModelBackend
from briskrl.rollouts import RolloutStorage
from briskrl.spaces.actions import ActionLayout
from briskrl.stage import Stage
from briskrl.state import State


@dataclass(frozen=True)
class Weights:
    model: float
    env: float

    def mix(self, learned: Tensor, own: Tensor) -> Tensor:
        return self.model * learned + self.env * own


class _ClipActions:
    """Rounds and clips a rollout's actions as the environment got them, to match a dataset's."""

    def __init__(self, actions: ActionLayout, device: torch.device) -> None:
        heads = len(actions.categories)
        bounds = np.hstack([np.tile([[0], [np.inf]], heads), actions.bounds])
        self._low, self._high = torch.tensor(bounds, dtype=torch.float32, device=device)
        is_whole = torch.tensor([False] * heads + actions.is_whole.tolist(), device=device)
        self._is_whole = is_whole if is_whole.any() else None

    def __call__(self, actions: Tensor) -> Tensor:
        if self._is_whole is not None:
            actions = torch.where(self._is_whole, actions.round(), actions)
        return actions.clamp(self._low, self._high)


class LearnedRewards(Stage):
    """Writes the mixed rewards into each rollout, from which the model then learns.

    Under torchrun every rank's model learns from all ranks' steps, and so they stay equal.
    """

    phase = "reward_model"

    def __init__(
        self,
        model: RewardModel,
        weights: Weights,
        rollouts: RolloutStorage,
        options: BackendOptions,
        group: ProcessGroup,
        generator: np.random.Generator,
    ) -> None:
        self.model, self.weights = model.eval(), weights
        self._rollouts, self._group = rollouts, group
        self._clip_actions = _ClipActions(rollouts.layout.actions, rollouts.device)
        example = _example(rollouts)
        self._backend = ModelBackend(model, example, options)
        model.connect(generator, self._backend.take_step)
        self._check(example)

    @torch.no_grad()
    def _check(self, example: Experience) -> None:
        name = type(self.model).__name__
        before = {key: each.clone() for key, each in self.model.named_buffers()}
        rewards = self.model(example)
        if not isinstance(rewards, Tensor) or rewards.shape != (example.size,):
            found = tuple(rewards.shape) if isinstance(rewards, Tensor) else type(rewards).__name__
            raise UserError(f"{name}.forward must return a tensor of shape (batch,), not {found}.")
        for key, each in self.model.named_buffers():
            if not torch.allclose(each, before[key], 0, 0, equal_nan=True):
                raise UserError(
                    f"{name}.forward changes {key}, and may see a step many times. Change it in"
                    " update."
                )

    def start(self, is_new: bool) -> None:
        mix = f"{self.weights.model:g} x {type(self.model).__name__} + {self.weights.env:g}"
        notify(f"the reward is {mix} x the environment's; {self._backend.describe()}.")

    def after_collect(self) -> dict[str, float]:
        rollouts = self._rollouts
        self._end_at_time_limits()
        experience = Experience(
            {name: field[:-1].flatten(0, 1) for name, field in rollouts.observations.items()},
            self._clip_actions(rollouts.actions.flatten(0, 1)),
            {name: field.flatten(0, 1) for name, field in rollouts.next_observations().items()},
            rollouts.terminated.flatten(),
        )
        learned = self._rewards(experience)
        rollouts.rewards.copy_(
            self.weights.mix(learned.view_as(rollouts.rewards), rollouts.rewards)
        )
        # A copy, since the model may keep what it is given.
        real = np.flatnonzero(~rollouts.void)
        return self._learn(experience.take(real), learned[real])

    def _end_at_time_limits(self) -> None:
        if self.model.ends_at_time_limit:
            self._rollouts.terminated |= self._rollouts.truncated
            self._rollouts.truncated.zero_()

    def _rewards(self, experience: Experience) -> Tensor:
        rewards = self._backend.rewards(experience) if experience.size else torch.zeros(0)
        if not rewards.isfinite().all():
            raise UserError(
                f"{type(self.model).__name__} pays a reward that is not finite. It also gets the"
                " last observation of a terminated episode, which must then be finite too."
            )
        return rewards

    def _learn(self, experience: Experience, paid: Tensor) -> dict[str, float]:
        if self._group.size > 1:
            shares, device = self._group.gather(experience.flat()), self._rollouts.device
            joined = {k: torch.cat([each[k].to(device) for each in shares]) for k in shares[0]}
            experience = Experience.from_flat(joined)
        own = self.model.train().update(experience) if experience.size else None
        statistics = self._backend.pop_statistics()
        self.model.eval()
        if not (own is None or isinstance(own, Mapping)):
            raise UserError(f"A reward model's update must return a dict or None, not {own!r}.")
        statistics = require_finite_statistics(statistics, "The reward model's update")
        statistics |= {name: float(each) for name, each in (own or {}).items()}
        if len(paid):
            statistics["reward"] = paid.mean().item()
        return {f"reward_model/{name}": each for name, each in statistics.items()}

    def state_dict(self) -> State:
        """The model's other attributes are saved as every part's are."""
        return {"model": self.model.state_dict()}

    def load_state_dict(self, state: State) -> None:
        try:
            self.model.load_state_dict(state["model"])
        except RuntimeError as error:
            raise UserError(f"The reward model is not the one that was saved: {error}") from None


class ReplayedRewards(LearnedRewards):
    """The replay buffer keeps the environment's rewards, and the model's are added to each batch.

    The model learns between rounds, from the steps that have come into the buffer.
    """

    def read_from(self, buffer: ReplayBuffer, period: int) -> None:
        """Have the buffer's batches carry the mixed rewards.

        Args:
            period: the frames of a whole round.
        """
        self._ring, self._period = buffer.ring, max(1, period)
        self._seen, self._frames = buffer.ring.heads.copy(), 0
        device = self._rollouts.device
        relabel = _Relabel(self.model, self.weights, self._clip_actions, device)
        buffer.reader = buffer.reader._replace(relabel=relabel)

    def start(self, is_new: bool) -> None:
        super().start(is_new)
        if is_new:  # what is in the buffer is a dataset's
            self._seen[:] = self._ring.heads

    def after_collect(self) -> dict[str, float]:
        self._end_at_time_limits()
        return {}

    def after_updates(self, frames: int) -> dict[str, float]:
        # Not after a part of a round, so that a run which ends there can be extended exactly.
        if frames // self._period == self._frames // self._period:
            return {}
        ring = self._ring
        # Once the ring has wrapped around, its oldest slots have lost their earlier frames.
        complete_from = np.where(ring.oldest > 0, ring.oldest + ring.shape.history, 0)
        firsts = np.maximum(self._seen, complete_from)
        rows = ring.rows(*ring.between(firsts, ring.heads))
        self._seen[:], self._frames = ring.heads, frames
        steps = torch.as_tensor(rows[ring.get("is_step", rows)], device=ring.device)
        experience = _moved(*steps_at(ring.slots, steps), self._clip_actions, self._rollouts.device)
        return self._learn(experience, self._rewards(experience))

    def state_dict(self) -> State:
        return super().state_dict() | {"seen": self._seen, "frames": self._frames}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._seen[:], self._frames = state["seen"], state["frames"]


@dataclass(frozen=True)
class _Relabel:
    """See `Relabel`."""

    model: RewardModel
    weights: Weights
    clip_actions: _ClipActions
    device: torch.device

    @torch.no_grad()
    def __call__(
        self, before: Tensors, actions: Tensor, after: Tensors, terminated: Tensor, rewards: Tensor
    ) -> Tensor:
        experience = _moved(before, actions, after, terminated, self.clip_actions, self.device)
        return self.weights.mix(self.model(experience).float().to(rewards.device), rewards)


def _moved(
    before: Tensors,
    actions: Tensor,
    after: Tensors,
    terminated: Tensor,
    clip_actions: _ClipActions,
    device: torch.device,
) -> Experience:
    flat = Experience(before, actions, after, terminated).flat()
    experience = Experience.from_flat({name: each.to(device) for name, each in flat.items()})
    return experience._replace(actions=clip_actions(experience.actions))


def _example(rollouts: RolloutStorage, size: int = 3) -> Experience:
    layout, device = rollouts.layout, rollouts.device
    fields = {
        name: torch.as_tensor(np.stack([field] * size), device=device)
        for name, field in layout.example().items()
    }
    actions = torch.zeros(size, layout.actions.width, device=device)
    return Experience(fields, actions, fields, torch.zeros(size, dtype=torch.bool, device=device))
