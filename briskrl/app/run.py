"""The state of one run, which callbacks and hooks are handed."""

import copy
import math
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from briskrl.app.schedules import Schedules
from briskrl.app.signals import Signals
from briskrl.app.steering import Steering
from briskrl.backends.contract import Backend
from briskrl.callbacks import Callbacks
from briskrl.curricula.manager import CurriculumManager
from briskrl.curricula.tasks import TaskTable
from briskrl.distributed import ProcessGroup
from briskrl.envs.contract import Envs
from briskrl.errors import UserError
from briskrl.reporting.aggregators import EpisodeAggregator, Means, Timer
from briskrl.reporting.loggers import JsonLinesLogger, Logger
from briskrl.sampling.episodes import Episode
from briskrl.sampling.lockstep import LockstepSampler
from briskrl.seeding import GlobalGenerators
from briskrl.storage.checkpoints import pack, write_checkpoint
from briskrl.storage.folder import CHECKPOINT, RunFolder
from briskrl.storage.weights import copy_agent, describe_agent, load_agent

_SNAPSHOT_SECONDS = 1.0


class Run:
    """The parts of a run, and its counters.

    For users: `frames`, `log_dir`, `rank`, `agent`, `optimizer`, `envs`, `eval_envs`, `log` and
    `stop`. The rest is the trainer's own, and may change.
    """

    agent: Any
    envs: Envs
    eval_envs: Envs | None = None
    optimizer: torch.optim.Optimizer
    rollouts: Any
    ppo: Any
    backend: Backend
    sampler: LockstepSampler
    schedules: Schedules
    steering: Steering
    director: CurriculumManager
    eval_tasks: TaskTable
    evaluator: Any
    infos: Any  # the aggregator of training infos
    eval_infos: Any
    metrics_file: JsonLinesLogger
    resources: ExitStack  # closed when the run ends

    def __init__(
        self,
        folder: RunFolder,
        settings: dict[str, Any],
        callbacks: Callbacks,
        signals: Signals,
        group: ProcessGroup,
    ) -> None:
        self.folder, self.settings, self.callbacks = folder, settings, callbacks
        self.signals, self.group, self.rank = signals, group, group.rank
        self.frames = self.previous_frames = 0
        self.started = self.stopped = self.resumed = self.is_save_due = False
        self.best: float | None = None
        self.latest: dict[str, Any] = {"backend": "torch"}  # each metric's last value
        self.current: dict[str, float] = {}  # metrics that are reported as they are, not as means
        self.eval_episodes: dict[str, list[Episode]] = {}  # of the latest pass, by suite
        self.replays = EpisodeAggregator()
        self.episodes, self.means, self.timer = EpisodeAggregator(), Means(), Timer()
        self.loggers: list[Logger] = []
        self.parts: dict[str, Any] = {
            "callbacks": callbacks,
            "episodes": self.episodes,
            "replays": self.replays,
            "means": self.means,
            "timer": self.timer,
        }
        self._generators: dict[str, Any] | None = None
        self._snapshot: dict[str, Any] | None = None
        self._snapshot_time, self._save_time = -math.inf, time.monotonic()
        self._rolled_back = False

    @property
    def log_dir(self) -> Path:
        return self.folder.path

    def log(self, key: str, value: Any) -> None:
        """Add a number to the next report, which holds the mean of those logged under its key."""
        try:
            self.means.add(str(key), float(value))
        except (TypeError, ValueError):
            raise UserError(f"run.log({key!r}, ...) takes one number, not {value!r}.") from None

    def stop(self) -> None:
        """Finish the run after the current update."""
        self.stopped = True

    @property
    def finished(self) -> bool:
        budget = self.settings["num_frames"]
        return self.stopped or (budget is not None and self.frames >= budget)

    def is_due(self, interval: int | None) -> bool:
        """Whether the last update passed a multiple of the interval. Counting so cannot drift."""
        return interval is not None and self.frames // interval > self.previous_frames // interval

    def agree(self) -> None:
        """Stop, and save by the clock, if any rank would."""
        minutes = self.settings["save_minutes"]
        is_late = minutes is not None and time.monotonic() - self._save_time > 60 * minutes
        wishes = self.group.gather(
            (self.stopped, is_late or self.is_due(self.settings["save_interval"]))
        )
        self.stopped, self.is_save_due = map(any, zip(*wishes, strict=True))

    def follow(self, metrics: dict[str, float]) -> bool:
        """Stop if `best_metric` has reached `stop_at`. Return whether it is the best yet."""
        name, target = self.settings["best_metric"], self.settings["stop_at"]
        sign, value = -1 if name.startswith("-") else 1, metrics.get(name.lstrip("-"))
        if value is None or not math.isfinite(value):
            return False
        if target is not None and sign * value >= sign * target:
            self.stop()
        is_best = self.best is None or sign * value >= sign * self.best
        self.best = float(value) if is_best else self.best
        return bool(is_best)

    def start(self) -> None:
        self.started = True
        self.callbacks.fire("on_start", self)

    def record_rollout(self, episodes: list[Episode]) -> None:
        self.previous_frames = self.frames
        self.frames += self.rollouts.size * self.group.size
        self.timer.add("env", self.sampler.env_seconds)
        self.director.label(episodes)
        for episode in episodes:
            self.callbacks.fire("on_episode", self, episode)
        self.callbacks.fire("on_rollout", self, self.rollouts)

    def record_update(
        self, episodes: list[Episode], statistics: dict[str, float], scheduled: dict[str, float]
    ) -> None:
        """Take in every rank's episodes and statistics, and move the curriculum on."""
        self.director.score()
        own = {f"loss/{name}": value for name, value in statistics.items()}
        shares = self.group.gather((episodes, own, self.sampler.metrics))
        episodes = [episode for share in shares for episode in share[0]]
        self.director.label(episodes)
        fresh = [episode for episode in episodes if not episode.replayed]
        self.episodes.update(fresh)
        self.infos.update(fresh)
        self.replays.update(episode for episode in episodes if episode.replayed)
        losses = _mean_of([share[1] for share in shares])
        for key, value in (losses | _mean_of([share[2] for share in shares])).items():
            self.means.add(key, value)
        self.schedules.adapt(losses.get("loss/approx_kl"))
        self.current = scheduled | self.director.advance(episodes, self.means, self.group)
        self.callbacks.fire("on_update", self, losses)

    def pop_metrics(self) -> dict[str, float]:
        """Return what has been gathered since the last report."""
        training = (
            self.episodes.pop("train/") | self.infos.pop("train/") | self.replays.pop("replay/")
        )
        return training | self.means.pop() | self.current | self.timer.metrics(self.frames)

    def remember(self, metrics: dict[str, Any]) -> None:
        self.latest |= finite_numbers(metrics)

    def write(self, frames: int, metrics: dict[str, Any]) -> None:
        row = {"frames": frames, **finite_numbers(metrics)}
        self.latest |= row
        for logger in self.loggers:
            logger.write(row)

    def summary(self, status: str) -> dict[str, Any]:
        backend = {"backend": self.backend.name} if hasattr(self, "backend") else {}
        best = {} if self.best is None else {"best": self.best}
        return {**self.latest, **best, **backend, "frames": self.frames, "status": status}

    def save(self, path: Path) -> None:
        if path != self.log_dir / CHECKPOINT:
            write_checkpoint(path, self.state_dict())
            return
        state = self._joint_state()
        self.metrics_file.flush()
        self.folder.save_newest(state)
        self._save_time = time.monotonic()
        self._snapshot = state  # so that a roll-back is never to before the newest checkpoint
        if not self.finished:  # as it must read if the process is killed
            self.folder.write_summary(state["summary"])

    def state_dict(self) -> dict[str, Any]:
        """Return a packed copy of all that the run needs in order to go on."""
        if self._rolled_back and self._snapshot:
            return self._snapshot
        state = {
            "frames": self.frames,
            "stopped": self.stopped,
            "best": self.best,
            "settings": self.settings,
            "summary": self.summary("finished" if self.finished else "interrupted"),
            "ranks": [],
            "generators": GlobalGenerators().state_dict(),
            **describe_agent(self.agent),
            **{name: part.state_dict() for name, part in self.parts.items()},
        }
        return pack(state)

    def _joint_state(self) -> dict[str, Any]:
        """Return the state with that of the other ranks, which must all ask for it together."""
        state = self.state_dict()
        if self._rolled_back:
            return state
        own = {key: state[key] for key in state.keys() - {"agent", "optimizer", "layout", "ranks"}}
        return state | {"ranks": self.group.gather(own if self.rank else {})[1:]}

    def frozen(self) -> "Run":
        """Return a copy whose agent and state stay as they are now."""
        twin = copy.copy(self)
        twin._snapshot, twin._rolled_back = self.state_dict(), True
        twin.agent, twin.eval_episodes = copy_agent(self.agent), {}
        return twin

    def take_counters(self, state: dict[str, Any]) -> None:
        """Take from the run's own checkpoint what is needed before any part is built."""
        self.resumed = True
        self.frames = self.previous_frames = state["frames"]
        self.latest = dict(state["summary"])

        def is_same(key: str) -> bool:
            return bool(state["settings"][key] == self.settings[key])

        self.stopped = state["stopped"] and is_same("num_frames") and is_same("stop_at")
        self.best = self.folder.best_so_far(self.settings["best_metric"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue a checkpoint of this run's own; of any other, take only the agent."""
        load_agent(self.agent, state)
        if self.resumed:
            self._generators = state["generators"]
            for name in self.parts.keys() & state.keys():
                self.parts[name].load_state_dict(state[name])

    def restore_generators(self) -> None:
        """Last of all before training, since building and replaying may draw from them."""
        if self._generators:
            GlobalGenerators().load_state_dict(self._generators)

    def mark_boundary(self) -> None:
        """Stop here if a signal has come. Now and then keep a copy, for one that cannot wait."""
        is_stale = time.monotonic() - self._snapshot_time > _SNAPSHOT_SECONDS
        news = self.group.gather((self.signals.received, is_stale, self.steering.poll()))
        signals, stale, edits = zip(*news, strict=True)
        if any(signals) or any(stale):
            self._snapshot, self._snapshot_time = self._joint_state(), time.monotonic()
        if any(signals):
            self.signals.stop(max(signals))
        self.schedules.steer(edits[0], self.frames)

    def roll_back(self) -> bool:
        """Make the boundary that was kept the run's state. Return whether there is one."""
        if self._snapshot:
            self._rolled_back = True
            self.frames, self.latest = self._snapshot["frames"], dict(self._snapshot["summary"])
        return self._rolled_back


def _mean_of(shares: list[dict[str, float]]) -> dict[str, float]:
    if len(shares) == 1:
        return shares[0]
    keys = dict.fromkeys(key for share in shares for key in share)
    return {key: fmean(share[key] for share in shares if key in share) for key in keys}


def finite_numbers(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the metrics as plain numbers, without those that are not finite."""
    numbers = {}
    for key, value in metrics.items():
        try:
            number = value if type(value) is int else float(value)
        except (TypeError, ValueError):
            raise UserError(f"The metric {key!r} is {value!r}, not one number.") from None
        if math.isfinite(number):
            numbers[str(key)] = number
    return numbers
