"""The steps of the training loop that are neither collecting nor learning."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial

from briskrl.app.action_spread import action_spread
from briskrl.app.callbacks import Callbacks
from briskrl.app.checkpointing import Checkpointer
from briskrl.app.compatibility import Need, refuse_incompatible, shortfalls_of_backend
from briskrl.app.evaluators import Evaluator
from briskrl.app.job import Job
from briskrl.app.metrics import Metrics, mean_over_ranks
from briskrl.app.outputs import announce
from briskrl.app.progress import Pending
from briskrl.app.result import judge
from briskrl.app.rollout_fields import RolloutFields
from briskrl.app.run import Run
from briskrl.app.schedules import Schedules
from briskrl.app.snapshots import Snapshots
from briskrl.app.steering import Steering
from briskrl.backends.checks import Checks
from briskrl.curricula.manager import CurriculumManager
from briskrl.envs.contract import EnvFailure
from briskrl.episodes import Episode
from briskrl.errors import UserError, did_you_mean, notify, quietly, warn
from briskrl.interfaces import Sampler
from briskrl.rollouts import RolloutStorage
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.stage import Stage
from briskrl.storage.checkpoints import unpack
from briskrl.storage.folder import RESULT
from briskrl.storage.verdict import write_verdict


@dataclass(frozen=True)
class Training:
    """The parts of a training run, all built. `Trainer._train` is the loop that uses them."""

    job: Job
    run: Run
    sampler: Sampler
    scheduler: EpisodeScheduler
    curriculum: CurriculumManager
    schedules: Schedules
    steering: Steering
    metrics: Metrics
    evaluator: Evaluator
    checkpointer: Checkpointer
    callbacks: Callbacks
    needs: list[Need]
    fields: list[RolloutFields]
    snapshots: Snapshots
    stages: list[Stage]

    @cached_property
    def checks(self) -> Checks:
        return self.job.checks

    @contextmanager
    def running(self) -> Iterator[None]:
        """Start, and after the block leave the folder in order, however it has ended."""
        job, run = self.job, self.run
        on_end = partial(self.callbacks.fire, "on_end", run)
        with job.recording_failure(on_end, save=self._save_latest):
            # It may have been killed between its last checkpoint and its end.
            was_finished = run.finished and not job.progress.pending
            self._start()
            if was_finished:
                self.dump_buffer()
            yield
            job.progress.is_between_updates = False  # the last checkpoint is final
            if verdict := judge(job, run):
                write_verdict(run.log_dir, verdict)
            job.reports.verdict = verdict
        self._warn_of_missing_best()
        if job.config["html_report"]:
            with quietly(), suppress(EnvFailure):  # the run is saved, whatever became of a worker
                for line in run.envs.warnings_elsewhere():
                    warn(line)
        job.conclude(job.progress.ending, on_end)

    def _save_latest(self, cause: BaseException) -> None:
        state = self.snapshots.save_latest(self.run, cause)
        if state and self.curriculum.buffer is not None:
            self.curriculum.buffer.load_state_dict(unpack(state["curriculum"])["buffer"])
            self.dump_buffer()

    def dump_buffer(self) -> None:
        if (buffer := self.curriculum.buffer) is not None:
            self.job.router.call("dump_failure_buffer", run=self.run, failure_buffer=buffer)

    def _start(self) -> None:
        job, run = self.job, self.run
        # A callback may set up the environments, which must come before the warm-up, or work on
        # the agent, which must come after it.
        run.before_agent_use = partial(run.policies.warm_up, self.scheduler)
        self.callbacks.fire("on_start", run)
        run.ready_agent()
        self.checks.frames = run.frames
        self.checkpointer.after_on_start()
        self._reclaim()
        for agent in run.agents.values():
            job.process.group.broadcast_weights(agent)
        if not run.resumed:
            run.learner.start()
        if self.callbacks.listens_to("on_targets"):
            for rollouts in run.policies.rollouts.values():
                rollouts.after_targets = self._show_targets
        if run.suites:
            run.suites.start(run.envs, may_probe=job.config["eval_num_envs"] == "auto")
        self.sampler.start()
        refuse_incompatible(self.needs, shortfalls_of_backend(run.learner))
        job.reports.latest["backend"] = run.learner.backend_info.name
        announce(job, run)
        for stage in self.stages:
            stage.start(is_new=not run.resumed)
        self.checkpointer.finish_resume()
        job.process.signals.reclaim()
        (run.log_dir / RESULT).unlink(missing_ok=True)

    def resume_round(self) -> bool:
        """If the run had ended just after an update, go on from there. Return whether it had."""
        if (pending := self.job.progress.pending) is None:
            return False
        self.metrics.current = pending.current
        self.callbacks.finish_on_update(self.run, pending, partial(self.snapshots.watch, self.run))
        return True

    def _warn_of_missing_best(self) -> None:
        progress, metric = self.job.progress, self.job.progress.best_metric
        was_expected = metric != "eval/return" or self.run.eval_envs is not None
        if progress.frames and progress.best.score is None and was_expected:
            hint = did_you_mean(metric.lstrip("-"), self.job.reports.latest)
            notify(f"best_metric={metric} was never reported, so there is no best.pt.{hint}")

    def before_round(self) -> None:
        """Stop here if any rank has had a signal. Otherwise set this round's hyperparameters."""
        process, frames = self.job.process, self.run.frames
        own = process.signals.received, self.snapshots.is_due, self.steering.poll(frames)
        signals, snapshots_due, edits = zip(*process.group.gather(own), strict=True)
        if any(signals) or any(snapshots_due):
            self.snapshots.take()
        if any(signals):
            process.signals.stop(max(signals))
        self.job.progress.begin_round()
        self._reclaim()
        self.schedules.steer(edits[0], frames)  # rank 0 has the file
        self.metrics.current = {}
        for stage in self.stages:
            self.metrics.current |= stage.before_round(frames)
        self.checks.begin_round(frames, self.job.progress.num_frames, self._learning_parts())

    def _learning_parts(self) -> Iterator[object]:
        learner = self.run.learner
        for each in getattr(learner, "learners", {"": learner}).values():
            buffer = each.replay_buffer
            yield from (each, each.rollouts, getattr(each, "ppo", None))
            yield from (buffer, getattr(buffer, "selection", None))

    @cached_property
    def _frames_per_rollout(self) -> int:
        return self.run.rollouts.frames * self.job.process.group.size

    def rollouts_in_round(self) -> int:
        """A round lasts until the frames pass a multiple of the learner's period, or the budget."""
        progress, period = self.job.progress, self.run.learner.frames_per_round
        end = (progress.frames // period + 1) * period if period else 0
        frames = min(end, progress.num_frames or end) - progress.frames
        return max(1, math.ceil(frames / self._frames_per_rollout))

    def after_collecting(self) -> None:
        self.checks.end_rollout()
        for stage in self._collecting_stages:
            with self._timing(stage):
                self.metrics.add(stage.after_collect())

    @cached_property
    def _collecting_stages(self) -> list[Stage]:
        """Only those that act then, since a rollout may be one step."""
        return [x for x in self.stages if type(x).after_collect is not Stage.after_collect]

    def _timing(self, stage: Stage) -> AbstractContextManager[object]:
        return self.run.timer.phase(stage.phase) if stage.phase else nullcontext()

    def after_rollout(self, episodes: list[Episode]) -> None:
        """Count the frames, and show the callbacks the episodes and the rollout."""
        run, learner = self.run, self.run.learner
        self.checks.frames = self.job.progress.frames = run.frames + self._frames_per_rollout
        run.timer.add("env", self.sampler.env_seconds)
        if episodes:
            self.curriculum.label(episodes)
            for episode in episodes:
                self.callbacks.fire("on_episode", run, episode)
            if self.callbacks.listens_to("on_episode"):
                self.checks.expect_changes()
        if self.callbacks.listens_to("on_rollout"):
            with self.fields[0].keeping_targets(learner.computes_advantages):
                self.callbacks.fire("on_rollout", run, learner.rollouts)
            self.checks.expect_changes()
            if learner.frames_per_round:  # the next rollout may come before the next round
                self._reclaim()
        if not learner.sets_mode:
            run.agent.train()

    def _show_targets(self, rollouts: RolloutStorage) -> None:
        self.callbacks.fire("on_targets", self.run, rollouts)
        self.checks.expect_changes()
        self._reclaim()

    def _reclaim(self) -> None:
        for fields in self.fields:
            fields.reclaim()

    def after_round(self, episodes: list[Episode], statistics: Mapping[str, float]) -> None:
        """Take in every rank's episodes and statistics, and move the curriculum on."""
        run, metrics = self.run, self.metrics
        for stage in self.stages:
            with self._timing(stage):
                metrics.add(stage.after_updates(run.frames))
        own = episodes, self._losses(statistics, run.learner.end_round()), self.sampler.metrics
        if self._is_report_due():
            metrics.add(action_spread(run.agent, run.rollouts))
        by_rank, losses_by_rank, sampling = zip(*self.job.process.group.gather(own), strict=True)
        episodes = [episode for share in by_rank for episode in share]
        losses = mean_over_ranks(losses_by_rank)
        self.curriculum.label(episodes)
        metrics.add_episodes(episodes)
        metrics.add(losses | mean_over_ranks(sampling))
        for stage in self.stages:
            metrics.current |= stage.after_round(episodes, losses)
        metrics.current |= run.learner.present_metrics()
        self._end_update(losses)

    def _end_update(self, losses: dict[str, float]) -> None:
        """From here on the update is whole, and a failure saves it."""
        progress, callbacks = self.job.progress, self.callbacks
        progress.pending = Pending(progress.previous_frames, losses, self.metrics.current)
        if callbacks.listens_to("on_update") and not callbacks.need_rollouts_on_update:
            self.snapshots.take_before_callbacks()
            progress.is_between_updates = True
        callbacks.finish_on_update(
            self.run, progress.pending, partial(self.snapshots.watch, self.run)
        )
        progress.is_between_updates = True

    def gather_metrics(self) -> dict[str, float]:
        """Return training's since the last report. They are kept until the round has ended."""
        popped, pending = self.metrics.pop(self.run.frames), self.job.progress.pending
        if pending is None:
            return popped
        pending.gathered |= popped
        return dict(pending.gathered)

    def end_round(self) -> None:
        self.job.progress.pending = None

    def before_evaluation(self) -> None:
        """Stop if any rank would. A pass may fail or be cut short, so a snapshot precedes it."""
        progress, group = self.job.progress, self.job.process.group
        stops, passes = zip(*group.gather((progress.stopped, self.evaluator.is_due())), strict=True)
        progress.stopped = any(stops)
        if progress.pending and (any(passes) or any(stops)):
            self.snapshots.take()

    def _is_report_due(self) -> bool:
        return self.job.progress.is_due(self.job.config["log_interval"]) or self.run.finished

    def _losses(
        self, statistics: Mapping[str, float], of_round: Mapping[str, float]
    ) -> dict[str, float]:
        """Name a learner's statistics as metrics. Stop if they show that it has diverged."""
        try:
            losses = {
                f"loss/{name}": float(value) for name, value in {**statistics, **of_round}.items()
            }
        except (AttributeError, TypeError, ValueError):
            raise UserError(f"update must return a dict of numbers, not {statistics!r}.") from None
        is_suspect = not losses or not math.isfinite(sum(losses.values()))
        weights = (each for agent in self.run.agents.values() for each in agent.parameters())
        if is_suspect and any(each.isnan().any() for each in weights):
            raise UserError("The update has made the weights NaN.")
        return losses

    def sync_ranks(self) -> None:
        """Stop if any rank would."""
        progress = self.job.progress
        shares = self.job.process.group.gather((progress.stopped, progress.has_reached_goal))
        progress.stopped, progress.has_reached_goal = map(any, zip(*shares, strict=True))
