"""The object that hooks and callbacks are handed."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import SupportsFloat

import torch

from briskrl.agents import Agent
from briskrl.app.checkpointing import Checkpointer
from briskrl.app.evaluation import EvaluationSuites
from briskrl.app.job import Job
from briskrl.app.metrics import Metrics
from briskrl.curricula.tasks import TaskTable
from briskrl.episodes import Episode
from briskrl.errors import UserError
from briskrl.learner import Learner
from briskrl.policies import Policies
from briskrl.ppo import PPO, PPOLearner
from briskrl.rewards.model import RewardModel
from briskrl.rollouts import RolloutStorage
from briskrl.state import State
from briskrl.storage.weights import copy_agent


class Run:
    """A run's parts and counters.

    For users: `frames`, `log_dir`, `rank`, `agent`, `optimizer`, `learner`, `envs`, `eval_envs`,
    `agents`, `reward_model`, `log` and `stop`. The rest serves the built-in hooks.

    Args:
        learner, tasks: None with mode=eval.
    """

    def __init__(
        self,
        job: Job,
        *,
        policies: Policies,
        learner: Learner | None,
        tasks: TaskTable | None,
        suites: EvaluationSuites | None,
        metrics: Metrics,
        checkpointer: Checkpointer,
        reward_model: RewardModel | None = None,
    ) -> None:
        self.policies, self.envs, self.reward_model = policies, policies.envs, reward_model
        self._agents, self.tasks, self.suites = policies.agents, tasks, suites
        self.before_agent_use: Callable[[], None] | None = None  # it is called once
        self.eval_envs = suites.envs if suites else None
        self.log_dir, self.rank = job.folder.path, job.process.group.rank
        self.settings, self.resumed = job.settings, checkpointer.is_resuming
        self.timer = metrics.timer
        self.eval_episodes: dict[str, list[Episode]] = {}  # of the latest pass, by suite
        self._job, self._progress, self._learner = job, job.progress, learner
        self._metrics, self._checkpointer = metrics, checkpointer

    @property
    def frames(self) -> int:
        return self._progress.frames

    @property
    def finished(self) -> bool:
        return self._progress.finished

    @property
    def has_reported_success(self) -> bool:
        return not {"train/success", "eval/success"}.isdisjoint(self._job.reports.latest)

    def ready_agent(self) -> None:
        """Run `before_agent_use`, the normaliser's warm-up, if it has not run yet."""
        waiting, self.before_agent_use = self.before_agent_use, None
        if waiting:
            waiting()

    @property
    def agent(self) -> Agent:
        return next(iter(self.agents.values()))

    @property
    def agents(self) -> dict[str, Agent]:
        """A game's agents by policy name, with `agent` first. Otherwise `{"": agent}`."""
        self.ready_agent()
        return self._agents

    @property
    def learner(self) -> Learner:
        self.ready_agent()
        if self._learner is None:
            raise AttributeError("With mode=eval, a run has no learner and no optimiser.")
        return self._learner

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.learner.optimizer

    @property
    def rollouts(self) -> RolloutStorage:
        return self.learner.rollouts

    @property
    def ppo(self) -> PPO:
        """What `build_ppo` returned."""
        if not isinstance(self.learner, PPOLearner):
            raise AttributeError("This run's learner is not PPO.")
        return self.learner.ppo

    def log(self, key: str, value: SupportsFloat) -> None:
        """Add a number to the next report, which holds the mean of those logged under its key."""
        try:
            self._metrics.means.add(str(key), float(value))
        except (TypeError, ValueError):
            raise UserError(f"run.log({key!r}, ...) takes one number, not {value!r}.") from None

    def stop(self) -> None:
        """End the run after the current update, as "stopped". Its command continues it."""
        self._job.progress.stop()

    def write(self, frames: int, metrics: Mapping[str, float]) -> None:
        self._job.reports.write(frames, metrics)

    def save(self, path: Path) -> None:
        self._checkpointer.save(path)

    def state_dict(self) -> State:
        return self._checkpointer.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._checkpointer.load_state_dict(state)

    def as_of(self, frames: int) -> "Run":
        """Return a copy for an evaluation pass that is no part of the run's own record."""
        copied = copy.copy(self)
        copied._progress = dataclasses.replace(self._progress, frames=frames)
        copied.eval_episodes = {}
        return copied

    def frozen(self) -> "Run":
        """Return a copy whose agent, frames and state stay as they are now."""
        copied = copy.copy(self)
        copied._agents = {name: copy_agent(agent) for name, agent in self.agents.items()}
        copied.eval_episodes = {}
        copied._progress, copied._checkpointer = (
            copy.copy(self._progress),
            self._checkpointer.frozen(),
        )
        return copied
