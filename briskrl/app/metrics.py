"""What a run gathers between two reports, and where the reports go."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import cast

from briskrl.app.progress import Progress
from briskrl.episodes import SUM, Episode
from briskrl.errors import UserError, did_you_mean
from briskrl.reporting.aggregators import Aggregator, EpisodeAggregator, Means, Timer
from briskrl.reporting.loggers import JsonLinesLogger, Logger
from briskrl.state import State, Stateful
from briskrl.storage.folder import ENDED, Summary
from briskrl.storage.verdict import Verdict

_OF_THE_ENDING = ("best", "status", "meets_limits", "broken_limits")


class UnseenInfos:
    """Refuses a key of `step_infos` that no info of the first episodes has."""

    _EPISODES = 20

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys, self._seen, self._left = keys, set[str](), self._EPISODES

    def _missing(self) -> list[str]:
        return [key for key in self._keys if SUM + key not in self._seen]

    def update(self, episodes: Sequence[Episode]) -> None:
        if not self._missing():
            return
        self._seen.update(str(key) for episode in episodes for key in episode.info)
        self._left -= len(episodes)
        if self._left <= 0 and (missing := self._missing()):
            hint = did_you_mean(missing[0], self._seen - {missing[0]})
            raise UserError(
                f"The settings name the info {missing[0]!r}, but none of {self._EPISODES} episodes"
                f" has had it.{hint or ' If it is rare, give it as 0 in the other steps.'}"
            )

    def state_dict(self) -> State:
        return {"given": [key for key in self._keys if SUM + key in self._seen]}

    def load_state_dict(self, state: State) -> None:
        self._seen = {SUM + key for key in state["given"]}


class Metrics:
    """Gathers the training metrics of the next report.

    Attributes:
        current: metrics that are reported as they are, and not as means.
    """

    def __init__(self, infos: Aggregator, step_infos: Sequence[str] = ()) -> None:
        self._unseen = UnseenInfos(step_infos)
        self._episodes, self._replays, self._infos = EpisodeAggregator(), EpisodeAggregator(), infos
        self.means, self.timer = Means(), Timer()
        self.current: dict[str, float] = {}

    def add_episodes(self, episodes: list[Episode]) -> None:
        self._unseen.update(episodes)
        fresh = [episode for episode in episodes if not episode.replayed]
        self._episodes.update(fresh)
        self._infos.update(fresh)
        self._replays.update(episode for episode in episodes if episode.replayed)

    def add(self, metrics: Mapping[str, float]) -> None:
        for key, value in metrics.items():
            self.means.add(key, value)

    def pop(self, frames: int) -> dict[str, float]:
        """Return what has been gathered since the last call."""
        return {
            **self._episodes.pop("train/"),
            **self._infos.pop("train/"),
            **self._replays.pop("replay/"),
            **self.means.pop(),
            **self.current,
            **self.timer.metrics(frames),
        }

    def parts(self) -> dict[str, Stateful]:
        """Return what has state, by its key in a checkpoint."""
        parts: dict[str, Stateful] = {
            "episodes": self._episodes,
            "replays": self._replays,
            "means": self.means,
            "timer": self.timer,
            "step_infos": self._unseen,
        }
        if hasattr(self._infos, "state_dict"):
            parts["infos"] = cast(Stateful, self._infos)
        return parts


class Reports:
    """Sends each report to the loggers, and keeps each metric's last value for the summary."""

    def __init__(self, progress: Progress, latest: Summary) -> None:
        self._progress, self.latest = progress, dict(latest)
        self.loggers: list[Logger] = []
        self.verdict: Verdict | None = None
        self.counters: dict[str, Callable[[], int]] = {}  # every row has them, as they are then

    def _counts(self) -> dict[str, int]:
        return {name: count() for name, count in self.counters.items()}

    def add_to_summary(self, metrics: Mapping[str, float]) -> None:
        if "eval/episodes" in metrics:  # an info that this pass lacks is not its last one's
            self.latest = {k: v for k, v in self.latest.items() if not k.startswith("eval/info/")}
            self.latest |= {k: 0.0 for k in self.latest if k.startswith(f"eval/{SUM}")}
        self.latest |= _finite_numbers(metrics)

    def write(self, frames: int, metrics: Mapping[str, float]) -> None:
        row = {"frames": frames, **_finite_numbers(metrics), **self._counts()}
        self.latest |= row
        for logger in self.loggers:
            logger.write(row)

    def flush(self) -> None:
        """Put the rows on disk, before a checkpoint that follows them."""
        for logger in self.loggers:
            if isinstance(logger, JsonLinesLogger):
                logger.flush()

    def summary(self, status: str) -> Summary:
        summary = {key: x for key, x in self.latest.items() if key not in _OF_THE_ENDING}
        if self._progress.best.score is not None:
            summary["best"] = self._progress.best.score
        if self.verdict:
            summary |= self.verdict.as_summary()
        if (limits := self._progress.limits).most and status in ENDED:
            fresh = self.verdict.metrics if self.verdict else None
            summary |= limits.summary(self.latest, fresh or self.latest)
        return summary | self._counts() | {"frames": self._progress.frames, "status": status}


def mean_over_ranks(shares: Sequence[dict[str, float]]) -> dict[str, float]:
    if len(shares) == 1:
        return shares[0]
    keys = dict.fromkeys(key for share in shares for key in share)
    return {key: fmean(share[key] for share in shares if key in share) for key in keys}


def _finite_numbers(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the metrics as plain numbers, without those that are not finite."""
    numbers: dict[str, float] = {}
    for key, value in metrics.items():
        try:
            number = value if type(value) is int else float(value)
        except (TypeError, ValueError):
            raise UserError(f"The metric {key!r} is {value!r}, not one number.") from None
        if math.isfinite(number):
            numbers[str(key)] = number
    return numbers
