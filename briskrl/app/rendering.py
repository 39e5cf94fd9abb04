"""Hand finished episodes to a viewer process, so that drawing holds up neither training nor
evaluation."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from briskrl.app.progress import Progress
from briskrl.app.run import Run
from briskrl.envs.variants import Variant
from briskrl.envs.viewer_process import ViewerProcess
from briskrl.episodes import Episode
from briskrl.errors import notify
from briskrl.extras import require
from briskrl.interfaces import Sampler
from briskrl.reporting.loggers import Logger
from briskrl.storage.folder import ENDED, Summary


def has_display() -> bool:
    return sys.platform != "linux" or any(
        os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY")
    )


class _Showing(NamedTuple):
    episode: Episode
    evaluating: bool
    video: Path | None  # None for a window


class Renderer:
    """A callback that shows episodes: in a window, or without a display as MP4 files.

    Args:
        variant: returns the variant for (a task, evaluating, a render mode).
    """

    def __init__(
        self,
        variant: Callable[[object, bool, str], Variant],
        sampler: Sampler | None,
        progress: Progress,
        loggers: list[Logger],
        mode: str,
        render: bool,
        render_eval: bool,
        render_episodes: int,
        render_interval: int,
    ) -> None:
        self._variant, self._count, self._interval = variant, render_episodes, render_interval
        self._sampler, self._progress, self._loggers = sampler, progress, loggers
        self._shows_training = render and mode == "train"
        self._shows_evaluation = render_eval or (render and mode != "train")
        self._has_window = has_display()
        if not self._has_window:
            require("imageio_ffmpeg", "video", "Rendering without a display")
        self._queue: deque[_Showing] = deque()  # the first is being shown
        self._viewer: ViewerProcess | None = None
        self._answer: Future[float | str] | None = None  # about the first in the queue
        self._is_due, self._has_failed = True, False

    def on_episode(self, run: Run, episode: Episode) -> None:
        is_busy = self._has_window and self._queue
        if self._sampler and self._shows_training and self._is_due and not is_busy:
            episode.actions = self._sampler.actions_of(episode)
            if episode.actions is not None:
                self._is_due = self._has_window
                self._add(run, episode, False, f"train-{run.frames}")

    def on_update(self, run: Run) -> None:
        self._is_due |= self._progress.is_due(self._interval)
        self._collect(run, wait=False)

    def on_evaluation(self, run: Run) -> None:
        # A window plays in real time, so passes that come faster than it are skipped.
        is_behind = self._has_window and self._queue and not run.finished
        if not self._shows_evaluation or is_behind:
            return
        for suite, episodes in run.eval_episodes.items():
            prefix = f"eval-{suite}" if suite else "eval"
            if episodes and episodes[0].agent:  # a game has an episode for each agent and match
                episodes = [each for each in episodes if each.agent == episodes[0].agent]
                episodes = [each for each in episodes if each.opponent == episodes[0].opponent]
            for episode in episodes[: self._count]:
                self._add(run, episode, True, f"{prefix}-{run.frames}-seed{episode.seed}")

    def on_end(self, run: Run, summary: Summary) -> None:
        is_worth_waiting = not self._has_window or any(each.evaluating for each in self._queue)
        try:
            self._collect(run, wait=summary["status"] in ENDED and is_worth_waiting)
        finally:
            if self._viewer:
                self._viewer.close()

    def _add(self, run: Run, episode: Episode, evaluating: bool, name: str) -> None:
        if not self._has_failed:
            video = None if self._has_window else run.log_dir / "videos" / f"{name}.mp4"
            self._queue.append(_Showing(episode, evaluating, video))
            if len(self._queue) == 1:
                self._send(run)

    def _send(self, run: Run) -> None:
        self._viewer = self._viewer or ViewerProcess()
        episode, evaluating, video = self._queue[0]
        variant = self._variant(episode.task, evaluating, "rgb_array" if video else "human")
        played = run.envs.layout.actions, episode.seed, episode.actions
        self._answer = self._viewer.show(variant, *played, video, episode.agent)

    def _collect(self, run: Run, wait: bool) -> None:
        while self._answer and self._queue and (wait or self._answer.done()):
            episode, evaluating, video = self._queue.popleft()
            if isinstance(shown := self._answer.result(), str):
                notify(f"rendering failed, and the run goes on without it: {shown}")
                self._has_failed = True
                self._queue.clear()
                return
            if not math.isclose(shown, episode.return_, rel_tol=1e-4, abs_tol=1e-6):
                notify(
                    f"seed {episode.seed} played differently when drawn: its return was"
                    f" {episode.return_:g}, and is {shown:g}."
                )
            for logger in self._loggers:
                if video and hasattr(logger, "write_video"):
                    logger.write_video(
                        "video/eval" if evaluating else "video/train", video, run.frames
                    )
            if self._queue:
                self._send(run)
