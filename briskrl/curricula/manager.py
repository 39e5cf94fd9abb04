"""Runs the curriculum and the failure buffer, and tells the scheduler what they decide."""

from briskrl.curricula.builtin import TrainInfos
from briskrl.curricula.replay import LevelBuffer, needs_success
from briskrl.curricula.saving import TaskRecord
from briskrl.curricula.scores import EpisodeScores
from briskrl.curricula.source import TaskSource
from briskrl.curricula.tasks import TaskTable, Weighted, weighted
from briskrl.distributed import ProcessGroup
from briskrl.envs.contract import Envs
from briskrl.episodes import Episode
from briskrl.errors import UserError
from briskrl.interfaces import Sampler
from briskrl.reporting.aggregators import Means
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.scheduler import EpisodeScheduler, Mixture
from briskrl.stage import Metrics, Stage
from briskrl.state import State

_TASKS_LOGGED = 64  # a generator may yield a new task after every rollout


class CurriculumManager(Stage):
    """After each rollout, passes its episodes to the curriculum and the failure buffer."""

    def __init__(
        self,
        source: TaskSource,
        tasks: TaskTable,
        buffer: LevelBuffer | None,
        envs: Envs,
        sampler: Sampler,
        scheduler: EpisodeScheduler,
        group: ProcessGroup,
        rollouts: RolloutStorage,
        means: Means,
        trust_code: bool = False,
    ) -> None:
        self._record, self._vouches = TaskRecord(), not trust_code
        self._source, self._tasks, self.buffer, self._envs = source, tasks, buffer, envs
        self._sampler, self._scheduler, self._group = sampler, scheduler, group
        self._rollouts, self._means = rollouts, means
        self.scores = EpisodeScores(envs.num_envs)
        self._set_mixture(self._numbered(source.mixture))

    def _numbered(self, pairs: Weighted) -> Mixture:
        return [(self._tasks.number(task), weight) for task, weight in pairs]

    def _set_mixture(self, mixture: Mixture) -> None:
        self._scheduler.set_mixture(mixture)
        self._source.mixture = [(self._tasks.given[number], weight) for number, weight in mixture]

    def label(self, episodes: list[Episode]) -> None:
        """Give each episode its task as the user gave it."""
        if self._source.is_active or len(self._tasks.given) > 1:
            for episode in episodes:
                episode.task = self._tasks.given[episode.task_number]

    def after_updates(self, frames: int) -> Metrics:
        if self.buffer is not None and self.buffer.needs_scores:
            self.scores.add(self._rollouts, self._sampler.ended_at)
        return {}

    def after_round(self, episodes: list[Episode], losses: Metrics) -> Metrics:
        if self._source.listed or needs_success(self.buffer):
            _require_success(episodes)
        metrics = {}
        if self._source.is_active:
            metrics["curriculum/level"] = self._advance_curriculum(episodes)
        if self.buffer is not None:
            self.buffer.update(episodes)
            metrics["failure_buffer/size"] = len(self.buffer.entries())
            metrics["failure_buffer/replay_probability"] = self.buffer.probability
        return metrics

    def _advance_curriculum(self, episodes: list[Episode]) -> float:
        """Return the level."""
        for each in episodes:
            if each.success is not None and not each.replayed and each.task_number < _TASKS_LOGGED:
                self._means.add(f"curriculum/success/{each.task_number}", each.success)
        own = self._source.send(self._envs, TrainInfos(episodes))
        yielded = self._group.gather(own)[0]  # rank 0 decides
        if yielded is not None:
            mixture = self._numbered(weighted(yielded))
            if mixture != self._scheduler.mixture:
                self._set_mixture(mixture)
                self._sampler.redraw_tasks()
        level = self._source.level
        return self._tasks.number(self._source.final) if level is None else level

    def state_dict(self) -> State:
        return {
            **self._record.state_dict(self._tasks.given, self._source.state, self._vouches),
            "mixture": self._scheduler.mixture,
            "is_over": self._source.generator is None,
            "buffer": None if self.buffer is None else self.buffer.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        """Restore all but the tasks and the curriculum's state, which built the `TaskSource`."""
        self._set_mixture(state["mixture"])
        if state["is_over"]:
            self._source.generator = None
        if self.buffer is not None and state["buffer"]:
            self.buffer.load_state_dict(state["buffer"])


def _require_success(episodes: list[Episode]) -> None:
    if episodes and all(episode.success is None for episode in episodes):
        raise UserError(
            "A curriculum or failure buffer must know which episodes succeed, but the info has"
            " neither 'success' nor 'is_success'. Add one, or set success_return to the return"
            " from which an episode counts as solved."
        )
    for episode in episodes:
        episode.success = bool(episode.success)
