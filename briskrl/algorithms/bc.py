"""Behavioural cloning: make a dataset's actions likely (Pomerleau 1991, Neural Computation 3).

Its rollouts come from the dataset, by `DatasetSampler`. The critic is left untrained.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from briskrl.acting import Acting
from briskrl.agents import Agent
from briskrl.algorithm import INPUT_KEYS, Algorithm
from briskrl.algorithms.on_policy import AGENT_KEYS, PPOAlgorithm
from briskrl.algorithms.replaying import OffPolicyAlgorithm
from briskrl.backends.contract import LossSettings
from briskrl.config import Config, Schedules
from briskrl.datasets.dataset import Dataset
from briskrl.datasets.sampler import DatasetSampler
from briskrl.errors import UserError, require_finite_statistics
from briskrl.interfaces import Sampler
from briskrl.learner import Learner, MinibatchLearner
from briskrl.policies import Parts
from briskrl.rollouts import Batch, RolloutStorage
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.seeding import derive_seed
from briskrl.settings.options import option

_ROWS_AT_ONCE = 1024


# fmt: off
@dataclass
class BCSettings:
    """Behavioural cloning."""

    section = "bc"
    held_out: float = option(0.1, "The fraction of episodes held out for the validation loss, loss/held_out. At most about 5,000 steps are held out.", least=0, most=0.9)
# fmt: on


def bc_loss(agent: Agent, batch: Batch, settings: LossSettings) -> tuple[Tensor, dict[str, Tensor]]:
    """The negative log-likelihood of the actions, less any entropy bonus."""
    policy, _, _ = agent(batch.observations, batch.state, batch.starts)
    cloning, entropy = -policy.log_prob(batch.actions).mean(), policy.entropy().mean()
    loss = cloning - settings.entropy_coef * entropy + agent.auxiliary_loss()
    return loss, {"cloning": cloning, "entropy": entropy}


class BC(MinibatchLearner):
    """Learns from a dataset's steps, and reports the loss on those that are held out.

    Args:
        is_fresh: whether the agent is untrained, and its normaliser should take in the dataset.
    """

    checkpoint_key = "bc"
    frames_per_round = 10_240

    def __init__(
        self,
        parts: Parts,
        dataset: Dataset,
        *,
        minibatch_size: int,
        entropy_coef: float,
        held_out: float,
        is_fresh: bool,
    ) -> None:
        settings = LossSettings(
            clip_param=math.inf,
            clip_value=False,
            entropy_coef=entropy_coef,
            value_loss_coef=0.0,
            normalize_advantage=False,
        )
        super().__init__(parts, settings, minibatch_size)
        self.dataset, self._is_fresh = dataset, is_fresh
        self._training_rows, self._held_out_rows = dataset.split(held_out)

    def loss(
        self, agent: Agent, batch: Batch, settings: LossSettings
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return bc_loss(agent, batch, settings)

    def start(self) -> None:
        """Add the dataset to the observation normaliser.

        The warm-up's random steps stay in it. Without them, an input that is constant in the
        dataset would have no scale.
        """
        if self._is_fresh and (normalizer := self.agent.obs_normalizer):
            vectors = self.dataset.observations["vector"]
            for rows in np.array_split(
                self._training_rows, 1 + len(self._training_rows) // 100_000
            ):
                normalizer.merge(torch.from_numpy(vectors[rows]).to(self.rollouts.device))

    def prepare(self, rollouts: RolloutStorage) -> None:
        if self.agent.state_size:  # the states from which the sequences start
            self.backend.critic.recompute()

    def update(self, rollouts: RolloutStorage) -> dict[str, float]:
        for minibatch in rollouts.minibatches(self.minibatch_size, self._generator):
            self.backend.gradients(minibatch, self.settings)
            self.group.all_reduce(self.backend.gradient)
            self.backend.apply()
        return {}

    def end_round(self) -> dict[str, float]:
        statistics = require_finite_statistics(self.backend.statistics())
        if len(self._held_out_rows):
            statistics["held_out"] = self._held_out_loss()
        return statistics

    @torch.no_grad()
    def _held_out_loss(self) -> float:
        """Return the mean negative log-likelihood of the held-out steps, played as one sequence.

        If they are the end of the dataset's only episode, the recurrent state starts there at 0.
        """
        dataset, acting, total = self.dataset, Acting(self.agent.eval()), 0.0
        assert dataset.actions is not None
        state: Tensor = torch.zeros(1, self.agent.state_size)
        for rows in np.array_split(
            self._held_out_rows, 1 + len(self._held_out_rows) // _ROWS_AT_ONCE
        ):
            fields = {name: field[rows] for name, field in dataset.observations.items()}
            inputs = acting.on_device(fields, state, np.isin(rows, dataset.firsts))
            policy, state = acting.policy(*inputs)
            actions = torch.as_tensor(dataset.actions[rows], device=state.device)
            total -= policy.log_prob(actions).sum().item()
        return total / len(self._held_out_rows)

    def hyperparameters(self) -> dict[str, float]:
        return super().hyperparameters() | {"entropy_coef": self.settings.entropy_coef}

    def set_hyperparameter(self, name: str, value: float) -> None:
        if name == "entropy_coef":
            self.settings.entropy_coef = value
        else:
            super().set_hyperparameter(name, value)


class BCAlgorithm(Algorithm):
    """It builds PPO's agent, so that PPO can go on from it."""

    Settings, learner_class, has_usual_agent = BCSettings, BC, True
    shared_keys = AGENT_KEYS | INPUT_KEYS | {"entropy_coef", "schedule.entropy_coef"}
    longest_log_interval, longest_eval_interval = 50_000, 200_000

    def check(self, config: Config) -> None:
        if self.read(Schedules).learning_rate == "adaptive":
            raise UserError(
                "algorithm=bc measures no KL divergence for an adaptive rate to follow."
            )
        if config.render and config.mode == "train":
            raise UserError(
                "algorithm=bc plays no training episodes to render. Use render_eval=true."
            )

    def _dataset(self, parts: Parts) -> Dataset:
        if parts.rollouts.num_games:
            raise UserError("algorithm=bc is for one agent, and this is a game.")
        looks_back = bool(self.config.recurrent or self.config.observe_previous_action)
        return parts.dataset.read_with_actions(
            "algorithm=bc", needs_terminations=False, needs_episodes=looks_back
        )

    def learner(self, parts: Parts) -> Learner:
        return self.learner_class(
            parts,
            self._dataset(parts),
            minibatch_size=self.minibatch_size(parts),
            entropy_coef=self.config.entropy_coef,
            held_out=self.settings.held_out,
            is_fresh=not self.config.load_path,
        )

    def sampler(self, parts: Parts, scheduler: EpisodeScheduler) -> Sampler:
        dataset = self._dataset(parts)
        generator = np.random.default_rng(derive_seed(self.config.seed, scheduler.rank, "dataset"))
        rows, _ = dataset.split(self.settings.held_out)
        return DatasetSampler(dataset, rows, parts.rollouts, generator)

    @classmethod
    def defaults_after(cls, later: type[Algorithm], flat: Mapping[str, Any]) -> dict[str, object]:
        """Keep PPO from destroying the clone."""
        if issubclass(later, OffPolicyAlgorithm) and not flat.get("load_partial"):
            raise UserError(
                f"A clone is PPO's agent, and cannot start algorithm={flat['algorithm']}. Give that"
                " the dataset.path instead, for its replay buffer."
            )
        if not issubclass(later, PPOAlgorithm):
            return {}
        guards: dict[str, object] = {"freeze_normalizer": True, "critic_warmup_frames": 20_000}
        if flat.get("schedule_learning_rate") != "adaptive" and flat.get("ppo_epoch") != 1:
            guards["schedule_actor_ramp"] = True
        return guards
