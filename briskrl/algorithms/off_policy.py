"""What the off-policy algorithms share: the replay buffer, when to learn, and target networks."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from briskrl.agents import Agent
from briskrl.algorithms.networks import ActorCritic, OffPolicyAgent
from briskrl.backends.engine import Engine, Step
from briskrl.backends.gradients import AnyLoss, Owns
from briskrl.distributed import ProcessGroup
from briskrl.errors import UserError, require_finite_statistics
from briskrl.interfaces import Actor
from briskrl.learner import Learner, split_owed
from briskrl.replay.batches import Drawn, SequenceReader, TransitionReader, Transitions, on_device
from briskrl.replay.buffer import ReplayBuffer
from briskrl.replay.selection import Arrays
from briskrl.replay.statistics import NormalizerFeed
from briskrl.rollouts import RolloutStorage
from briskrl.state import State
from briskrl.storage.weights import copy_agent

Statistics = dict[str, Tensor]


@dataclass(frozen=True)
class OffPolicyParts:
    """What every off-policy learner is built from.

    Attributes:
        start: the run's frames before learning begins.
    """

    agent: OffPolicyAgent
    optimizer: torch.optim.Optimizer
    rollouts: RolloutStorage
    replay_buffer: ReplayBuffer
    engine: Engine
    group: ProcessGroup
    generator: np.random.Generator
    minibatch_size: int
    start: int
    updates_per_frame: float


class OffPolicyLearner(Learner):
    """Adds each rollout to the buffer, and takes the gradient steps that are then due.

    Attributes:
        frames: how many the run has collected so far.
        updates: how many times `learn` has been called.
        noise_shape: of the standard normals that each sample of a batch comes with.
    """

    corrects_lag = averages_over_ranks = sets_mode = True
    frames_per_round = 200
    noise_shape: tuple[int, ...] | None = None
    replay_buffer: ReplayBuffer
    engine: Engine

    def __init__(self, parts: OffPolicyParts, settings: object) -> None:
        super().__init__(parts.agent, parts.optimizer, parts.rollouts)
        self.parts, self.settings, self.replay_buffer = parts, settings, parts.replay_buffer
        self.engine = parts.engine
        self.frames = self.updates = 0
        self._owed, self._has_begun = 0.0, False
        self._feed = NormalizerFeed(parts.replay_buffer, parts.group)
        self._errors = torch.zeros(parts.minibatch_size, device=parts.rollouts.device)
        self._step_prefixes: dict[Step, str] = {}

    # What an algorithm defines

    @abstractmethod
    def target_names(self) -> tuple[str, ...]:
        """Name the agent's networks of which `target` has a copy."""

    @abstractmethod
    def build_steps(self) -> None:
        """Make the gradient steps, by `gradient_step`."""

    @abstractmethod
    def learn(self, drawn: Arrays) -> None:
        """Learn from one batch: `take` each step, and let the targets follow."""

    @abstractmethod
    def explore(self) -> None:
        """Set how the agent explores from `frames` on."""

    # Helpers for those methods

    @cached_property
    def target(self) -> nn.ModuleDict:
        """The target networks. They are copied on first use, after the callbacks' `on_start`."""
        twin = copy_agent(self.agent)
        copies = nn.ModuleDict({name: getattr(twin, name) for name in self.target_names()})
        return copies.requires_grad_(False)

    def gradient_step(
        self,
        loss: AnyLoss,
        prefix: str = "",
        owns: Owns | None = None,
        sets_priorities: bool = False,
    ) -> Step:
        """Make a step on a loss, which takes the agent, a batch and the settings.

        Args:
            prefix: of the metric `grad_norm`.
            owns: from a parameter's name, whether this step changes it. If None, all.
            sets_priorities: whether the loss's `td_error`, (batch,), sets the replay priorities.
        """
        if sets_priorities and self.replay_buffer.selection.needs_errors:
            loss = partial(_keeping_errors, loss, self._errors)
        make_batch = partial(_batch, self.replay_buffer.reader, self.agent, self.rollouts.device)
        example = self.replay_buffer.example(self.parts.minibatch_size)
        if self.noise_shape:
            example["noise"] = np.zeros((self.parts.minibatch_size, *self.noise_shape), np.float32)
        device = self.replay_buffer.ring.device
        step = self.engine.gradient_step(
            loss, make_batch, ((), example), self.settings, owns=owns, batch_device=device
        )
        self._step_prefixes[step] = prefix
        return step

    def take(self, step: Step, drawn: Arrays) -> None:
        """Take one gradient step on a drawn batch, averaged over the ranks."""
        step.backward(((), drawn), self.settings)
        self.parts.group.all_reduce(step.gradient)
        step.apply()

    def update_target(self, tau: float) -> None:
        """Move each target's weights this share of the way to the agent's."""
        self.engine.average(self.target, tau)

    # What the training loop calls

    @cached_property
    def actor(self) -> Actor:
        self.target.eval()  # it must exist before a loss that reads it is recorded
        actor = self.engine.actor(self.rollouts, only_acts=True)
        self.build_steps()
        return actor

    def start(self) -> None:
        self.explore()

    def update(self, rollouts: RolloutStorage) -> dict[str, float]:
        parts, buffer = self.parts, self.replay_buffer
        added, before = rollouts.frames, self.frames
        buffer.add(rollouts)
        self.frames += added * parts.group.size
        # Counted in frames, so that a run which ends within a round can be extended exactly.
        if self.frames // self.frames_per_round > before // self.frames_per_round:
            self._feed.merge_into(self.agent)
        if (beyond_start := buffer.frames - parts.start / parts.group.size) > 0:
            self._has_begun = self._has_begun or not parts.group.any(not buffer.size)
            if self._has_begun:  # every rank has something to draw
                self._owed += min(added, beyond_start) * parts.updates_per_frame
        due, self._owed = split_owed(self._owed)
        for _ in range(due):
            self._learn_from_batch()
        self.explore()
        return {}

    def _learn_from_batch(self) -> None:
        buffer, generator = self.replay_buffer, self.parts.generator
        size = self.parts.minibatch_size
        drawn = buffer.draw(size, generator)
        if self.noise_shape:
            drawn["noise"] = generator.standard_normal((size, *self.noise_shape), np.float32)
        if not self.agent.training:
            self.engine.train()
        self.updates += 1
        self.learn(drawn)
        if buffer.selection.needs_errors:
            buffer.selection.update(drawn["rows"], self._errors.cpu().numpy())

    def end_round(self) -> dict[str, float]:
        statistics = {
            prefix + name if name == "grad_norm" else name: value
            for step, prefix in self._step_prefixes.items()
            for name, value in step.pop_statistics().items()
        }
        remedy = ", or layer_norm=true normalize_obs=true"
        return require_finite_statistics(statistics, remedy=remedy)

    def present_metrics(self) -> dict[str, float]:
        return {
            "replay_buffer/size": self.replay_buffer.size,
            "replay_buffer/updates": self.updates,
        }

    def state_dict(self) -> State:
        return {
            "generator": self.parts.generator.bit_generator.state,
            "target": self.target.state_dict(),
            "feed": self._feed.state_dict(),
            "frames": self.frames,
            "updates": self.updates,
            "owed": self._owed,
        }

    def load_state_dict(self, state: State) -> None:
        self.parts.generator.bit_generator.state = state["generator"]
        self.target.load_state_dict(state["target"])
        self._feed.load_state_dict(state["feed"])
        self.frames, self.updates, self._owed = state["frames"], state["updates"], state["owed"]


class ActorCriticLearner(OffPolicyLearner):
    """A step on the critics and one on the actor. Until learning starts, it acts at random."""

    agent: ActorCritic
    _is_warming_up: bool | None = None

    @abstractmethod
    def critic_loss(
        self, agent: Any, batch: Transitions, settings: Any
    ) -> tuple[Tensor, Statistics]:
        """Its gradient step changes only the parameters of `agent.critic`."""

    @abstractmethod
    def actor_loss(
        self, agent: Any, batch: Transitions, settings: Any
    ) -> tuple[Tensor, Statistics]:
        """Its gradient step changes all other parameters."""

    def build_steps(self) -> None:
        self.critic_step = self.gradient_step(
            self.critic_loss, "critic_", _belongs_to_critic, sets_priorities=True
        )
        self.actor_step = self.gradient_step(self.actor_loss, "actor_", _belongs_to_actor)

    def explore(self) -> None:
        if (is_warming_up := self.frames < self.parts.start) != self._is_warming_up:
            self.agent.is_warming_up.fill_(is_warming_up)
            self._is_warming_up = is_warming_up


def _belongs_to_critic(name: str) -> bool:
    return name.startswith("critic")


def _belongs_to_actor(name: str) -> bool:
    return not _belongs_to_critic(name)


def _batch(
    reader: TransitionReader | SequenceReader,
    agent: Agent,
    device: torch.device,
    form: object,
    drawn: Drawn,
) -> object:
    scale = agent.reward_normalizer
    if scale is not None and drawn["rows"].device.type != device.type:
        return on_device(reader(drawn, lambda each: scale(each.to(device)).cpu()), device)
    return on_device(reader(drawn, scale), device)


def _keeping_errors(
    loss: AnyLoss, errors: Tensor, agent: object, batch: object, settings: object
) -> tuple[Tensor, Statistics]:
    value, statistics = loss(agent, batch, settings)
    if "td_error" not in statistics or statistics["td_error"].shape != errors.shape:
        raise UserError("Prioritised replay needs a loss with a td_error for each sample.")
    errors.copy_(statistics["td_error"].detach().abs())
    return value, statistics
