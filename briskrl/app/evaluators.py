"""When evaluation passes are played: between two updates, or beside them."""

import threading
from concurrent.futures import Future
from typing import Any

from briskrl.app.routing import Router, is_overridden
from briskrl.app.run import Run
from briskrl.errors import UserError, did_you_mean
from briskrl.seeding import is_beside_training
from briskrl.storage.folder import BEST

Metrics = dict[str, float]


class Evaluator:
    def __init__(self, run: Run, router: Router) -> None:
        self._run, self._router = run, router

    def _is_due(self) -> bool:
        run = self._run
        is_time = run.is_due(self._router.config["eval_interval"]) or not run.frames
        return run.eval_envs is not None and (is_time or run.finished)

    def take(self) -> Metrics:
        """Return the metrics of a pass with the present weights, if one is due."""
        if not self._is_due():
            return {}
        run = self._run
        with run.timer.phase("evaluate"):
            metrics: Metrics = self._router.call("evaluate", run=run)
        self._check_best_metric(metrics)
        run.callbacks.fire("on_evaluation", run, metrics)
        return metrics

    def _check_best_metric(self, metrics: Metrics) -> None:
        """Refuse, at the first pass, a metric that no later pass could report."""
        config = self._router.config
        name = config["best_metric"].lstrip("-")
        may_come = "success" in name or "/info/" in name or config["callbacks"]
        may_come = may_come or is_overridden(self._router.owner, "evaluate")
        if name.startswith("eval/") and name not in metrics and not may_come:
            raise UserError(f"No pass reports best_metric={name}.{did_you_mean(name, metrics)}")


class BackgroundEvaluator(Evaluator):
    """Plays all passes but the first and the last in a thread, with a copy of the agent."""

    def __init__(self, run: Run, router: Router) -> None:
        super().__init__(run, router)
        self._playing: tuple[Run, Future[Metrics], threading.Thread] | None = None
        self._is_owed = self._is_closed = False
        run.resources.callback(self._close)

    def take(self) -> Metrics:
        run = self._run
        if self._playing and (run.finished or self._playing[1].done()):
            self._report(*self._playing[:2])
            self._playing = None
        if run.finished or not run.frames:
            return super().take()
        self._is_owed |= self._is_due()
        if self._is_owed and not self._playing:
            twin, result = run.frozen(), Future[Metrics]()
            twin.agent.register_forward_pre_hook(self._check_open)
            thread = threading.Thread(target=self._play, args=(twin, result), daemon=True)
            self._playing, self._is_owed = (twin, result, thread), False
            thread.start()
        return {}

    def _play(self, twin: Run, result: Future[Metrics]) -> None:
        is_beside_training.set(True)
        try:
            result.set_result(self._router.call("evaluate", run=twin))
        except BaseException as error:
            result.set_exception(error)

    def _report(self, twin: Run, result: Future[Metrics]) -> None:
        run = self._run
        with run.timer.phase("evaluate"):
            metrics = result.result() | {"eval/frames": twin.frames}
        run.eval_episodes = twin.eval_episodes
        run.callbacks.fire("on_evaluation", run, metrics)
        if run.follow(metrics):
            twin.state_dict()["best"] = run.best
            self._router.call("save_checkpoint", run=twin, path=run.log_dir / BEST)
        run.remember(metrics)
        metrics |= run.timer.metrics(run.frames)
        self._router.call("report", run=run, frames=run.frames, metrics=metrics)

    def _check_open(self, *_: Any) -> None:
        if self._is_closed:
            raise UserError("The run has ended.")

    def _close(self) -> None:
        self._is_closed = True
        if self._playing:
            self._playing[2].join(timeout=2)
