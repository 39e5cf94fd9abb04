"""Play evaluation passes between two updates, or beside them."""

import threading
from concurrent.futures import Future
from typing import NamedTuple

from briskrl.app.cadence import Cadence
from briskrl.app.callbacks import Callbacks
from briskrl.app.hooks import is_overridden
from briskrl.app.job import Job
from briskrl.app.run import Run
from briskrl.errors import UserError, did_you_mean
from briskrl.interfaces import Sampler
from briskrl.seeding import is_beside_training
from briskrl.storage.folder import BEST


class Evaluator:
    def __init__(
        self, job: Job, run: Run, callbacks: Callbacks, sampler: Sampler, cadence: Cadence
    ) -> None:
        self._job, self._run, self._callbacks, self._sampler = job, run, callbacks, sampler
        self._cadence = cadence

    def is_due(self) -> bool:
        return self._run.eval_envs is not None and self._cadence.is_due()

    def evaluate_if_due(self) -> dict[str, float]:
        """Return the metrics of a pass with the present weights, or none."""
        if not self.is_due():
            return {}
        run = self._run
        with run.timer.phase("evaluate"):
            metrics: dict[str, float] = self._job.router.call("evaluate", run=run)
            if run.suites and run.suites.disturbs_training:
                self._sampler.restart()
        self._cadence.record(run)
        self._check_best_metric(metrics)
        self._callbacks.fire("on_evaluation", run, metrics)
        return metrics

    def _check_best_metric(self, metrics: dict[str, float]) -> None:
        """Refuse, at the first pass, a metric that no later pass could report."""
        config = self._job.config
        name = config["best_metric"].lstrip("-")
        may_come = "success" in name or "/info/" in name or self._job.router.has_callbacks
        may_come = may_come or is_overridden(self._job.router.owner, "evaluate")
        if name.startswith("eval/") and name not in metrics and not may_come:
            raise UserError(f"No pass reports best_metric={name}.{did_you_mean(name, metrics)}")


class _Pass(NamedTuple):
    frozen: Run
    result: Future[dict[str, float]]
    thread: threading.Thread


class BackgroundEvaluator(Evaluator):
    """Plays all passes but the first and the last in a thread, with a copy of the agent."""

    def __init__(
        self, job: Job, run: Run, callbacks: Callbacks, sampler: Sampler, cadence: Cadence
    ) -> None:
        super().__init__(job, run, callbacks, sampler, cadence)
        self._playing: _Pass | None = None
        self._is_pending = self._is_closed = False
        job.process.resources.callback(self._close)

    def evaluate_if_due(self) -> dict[str, float]:
        run = self._run
        if self._playing and (run.finished or self._playing.result.done()):
            self._report(self._playing)
            self._playing = None
        if run.finished or run.frames == 0:
            return super().evaluate_if_due()
        self._is_pending |= self.is_due()
        if self._is_pending and not self._playing:
            frozen, result = run.frozen(), Future[dict[str, float]]()
            frozen.agent.register_forward_pre_hook(self._check_open)
            thread = threading.Thread(target=self._play, args=(frozen, result), daemon=True)
            self._playing, self._is_pending = _Pass(frozen, result, thread), False
            thread.start()
        return {}

    def _play(self, frozen: Run, result: Future[dict[str, float]]) -> None:
        is_beside_training.set(True)
        try:
            result.set_result(self._job.router.call("evaluate", run=frozen))
        except BaseException as error:
            result.set_exception(error)

    def _report(self, played: _Pass) -> None:
        """A pass is reported apart from training's metrics, and `best.pt` gets its weights."""
        job, run, frozen = self._job, self._run, played.frozen
        with run.timer.phase("evaluate"):
            metrics = played.result.result() | {"eval/frames": frozen.frames}
        run.eval_episodes = frozen.eval_episodes
        self._cadence.record(run)
        self._callbacks.fire("on_evaluation", run, metrics)
        if job.progress.track_best(metrics):
            frozen.state_dict().update(job.progress.best.stored())  # the frozen state itself
            job.router.call("save_checkpoint", run=frozen, path=run.log_dir / BEST)
        job.reports.add_to_summary(metrics)
        metrics |= run.timer.metrics(run.frames)
        job.router.call("report", run=run, frames=run.frames, metrics=metrics)

    def _check_open(self, *_: object) -> None:
        if self._is_closed:
            raise UserError("The run has ended.")

    def _close(self) -> None:
        self._is_closed = True
        if self._playing:
            self._playing.thread.join(timeout=2)
