"""Gather numbers between two reports. A metric with no data is left out."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
from scipy.special import stdtrit

from briskrl import clock
from briskrl.episodes import OUTCOMES, SUM, Episode
from briskrl.state import State


class Aggregator(Protocol):
    """What `build_infos_aggregator` returns. If it is `Stateful` too, it is saved."""

    def update(self, episodes: list[Episode], /) -> None: ...

    def pop(self, prefix: str, /) -> dict[str, float]:
        """Return the metrics of the episodes since the last call, named with the prefix."""


class Means:
    """The mean of each key's finite values since the last `pop`."""

    def __init__(self) -> None:
        self._totals: dict[str, list[float]] = {}  # the sum and the count

    def add(self, key: str, value: float, weight: float = 1) -> None:
        if math.isfinite(value):
            total = self._totals.setdefault(key, [0.0, 0])
            total[0] += weight * value
            total[1] += weight

    def pop(self, prefix: str = "") -> dict[str, float]:
        totals, self._totals = self._totals, {}
        return {prefix + key: total / count for key, (total, count) in totals.items()}

    def state_dict(self) -> State:
        return {"totals": self._totals}

    def load_state_dict(self, state: State) -> None:
        self._totals = state["totals"]


class EpisodeAggregator(Means):
    """`return`, `length`, `success` and `sum/<key>`, as means over episodes; and what games add."""

    def update(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            self.add("return", episode.return_, episode.weight)
            self.add("length", episode.length)
            if episode.success is not None:
                self.add("success", episode.success)
            for key, total in episode.info.items():
                if key.startswith(SUM):
                    self.add(key, total)
            if episode.policy is not None:
                self.add(f"{episode.policy}/return", episode.return_)
            if episode.outcome:
                for outcome in OUTCOMES:
                    self.add(outcome, episode.outcome == outcome, episode.weight)

    def pop(self, prefix: str = "") -> dict[str, float]:
        for key, total in self._totals.items():
            if key == "success" or key.startswith(SUM):  # a key may be given only when it is not 0
                total[1] = self._totals["length"][1]
        return super().pop(prefix)


class InfosAggregator(Means):
    """`info/<key>` for each number in the infos: the mean over episodes of its last value."""

    def update(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            self._add_numbers("info/", episode.info)

    def _add_numbers(self, prefix: str, info: Mapping[str, object]) -> None:
        for key, value in info.items():
            if key.startswith(SUM):
                continue
            if isinstance(value, int | float):
                self.add(prefix + key, value)
            elif isinstance(value, np.ndarray) and value.size == 1:
                self.add(prefix + key, value.item())
            elif isinstance(value, dict):
                self._add_numbers(f"{prefix}{key}/", value)


def mean_interval(values: Sequence[float], comparisons: int = 1) -> tuple[float, float]:
    """Student's 95% interval of the mean, widened as Bonferroni's for several comparisons."""
    error = statistics.stdev(values) / math.sqrt(len(values))
    quantile = float(stdtrit(len(values) - 1, 1 - 0.025 / comparisons))
    mean, half_width = statistics.fmean(values), quantile * error
    return mean - half_width, mean + half_width


def rate_interval(rate: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval of a proportion, which is valid at 0 and 1 too."""
    weight = statistics.NormalDist().inv_cdf(0.975) ** 2 / count
    half_width = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    low, high = ((rate + weight / 2 + side * half_width) / (1 + weight) for side in (-1, 1))
    return max(0.0, min(low, rate)), min(1.0, max(high, rate))


def evaluation_metrics(
    episodes: list[Episode], infos: Aggregator, prefix: str = "eval/"
) -> dict[str, float]:
    """Summarise a pass. An unfinished episode counts with its return so far, and as no success."""
    means = EpisodeAggregator()
    means.update(episodes)
    infos.update(episodes)
    metrics: dict[str, float] = means.pop(prefix) | infos.pop(prefix)
    if len(episodes) > 1:
        interval = mean_interval([each.return_ for each in episodes])
        metrics[f"{prefix}return_low"], metrics[f"{prefix}return_high"] = interval
    if f"{prefix}success" in metrics:
        successes = sum(bool(each.success) for each in episodes)
        rate = metrics[f"{prefix}success"] = successes / len(episodes)
        interval = rate_interval(rate, len(episodes))
        metrics[f"{prefix}success_low"], metrics[f"{prefix}success_high"] = interval
    metrics[f"{prefix}episodes"] = len(episodes)
    metrics[f"{prefix}unfinished"] = sum(not episode.finished for episode in episodes)
    return metrics


class Timer:
    """Seconds of training and evaluating, in all and by phase, without any pause for a resume."""

    def __init__(self) -> None:
        self._phases: dict[str, float] = {}
        self._earlier = 0.0
        self._started: float | None = None

    @property
    def seconds(self) -> float:
        return self._earlier + (0 if self._started is None else clock.now() - self._started)

    def start(self) -> None:
        self._started = clock.now()

    def add(self, phase: str, seconds: float) -> None:
        if self._started is None:
            if phase != "evaluate":
                return
            self._earlier += seconds
        self._phases[phase] = self._phases.get(phase, 0) + seconds

    def phase(self, name: str) -> "_Phase":
        return _Phase(self, name)

    def metrics(self, frames: int) -> dict[str, float]:
        if not frames:
            return {}
        seconds = self.seconds
        phases = {f"time/{name}": spent for name, spent in self._phases.items()}
        fps = frames / (seconds - self._phases.get("evaluate", 0))
        return {"time/fps": fps, "time/seconds": seconds, **phases}

    def state_dict(self) -> State:
        return {"seconds": self.seconds, "phases": self._phases}

    def load_state_dict(self, state: State) -> None:
        self._earlier, self._phases = state["seconds"], state["phases"]


class _Phase:
    """Times a block. A generator would cost five times as much, three times in each update."""

    def __init__(self, timer: Timer, name: str) -> None:
        self._timer, self._name = timer, name

    def __enter__(self) -> None:
        self._started = clock.now()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._timer.add(self._name, clock.now() - self._started)
