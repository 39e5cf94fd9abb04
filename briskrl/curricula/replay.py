"""Buffers of episodes to play again. An entry is a seed and a task's number."""

import random
from collections import deque
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from briskrl.episodes import Episode
from briskrl.sampling.scheduler import Replays
from briskrl.state import State

Entry = tuple[int, int]


class LevelBuffer(Protocol):
    """What `build_failure_buffer` returns."""

    needs_scores: bool = False  # whether it reads `Episode.score`
    probability: float  # that the next episode is a replay

    def entries(self) -> list[Entry]: ...

    def add(self, entry: Entry) -> None: ...

    def draw(self, generator: random.Random) -> Entry: ...

    def update(self, episodes: Iterable[Episode]) -> None:
        """Take a rollout's finished episodes."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


def needs_success(buffer: LevelBuffer | None) -> bool:
    """A buffer that reads neither scores nor success says so by `needs_success = False`."""
    return buffer is not None and getattr(buffer, "needs_success", not buffer.needs_scores)


def replay_probability(fresh: float, replayed: float, target: float) -> float:
    """Solve (1 - p) fresh + p replayed = target, for success rates, with p at most 1/2."""
    return min(0.5, max(0.0, fresh - target) / max(fresh - replayed, 0.05))


class FailureBuffer:
    """Failed episodes, replayed just often enough to hold the overall success rate at `target`."""

    needs_scores = False
    _WINDOW = 200  # episodes in each running success rate

    def __init__(self, size: int, target: float) -> None:
        self._size, self._target = size, target
        self._failures: dict[Entry, None] = {}  # a set that keeps its order, oldest first
        self._fresh: deque[bool] = deque(maxlen=self._WINDOW)
        self._replayed: deque[bool] = deque(maxlen=self._WINDOW)
        self.update([])

    def entries(self) -> list[Entry]:
        return list(self._failures)

    def add(self, entry: Entry) -> None:
        self._failures[entry] = None
        if len(self._failures) > self._size:
            del self._failures[next(iter(self._failures))]

    def draw(self, generator: random.Random) -> Entry:
        return generator.choice(self._choices)

    def freeze(self) -> Replays | None:
        """Return a snapshot for workers to draw from, unless a subclass has its own `draw`."""
        is_plain = type(self).draw is FailureBuffer.draw
        return Replays(self.probability, self._choices) if is_plain else None

    def update(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            assert episode.seed is not None
            entry = episode.seed, episode.task_number
            (self._replayed if episode.replayed else self._fresh).append(bool(episode.success))
            if episode.success:
                self._failures.pop(entry, None)
            elif not episode.replayed:
                self.add(entry)
        fresh, replayed = (sum(each) / max(1, len(each)) for each in (self._fresh, self._replayed))
        self.probability = (
            replay_probability(fresh, replayed, self._target) if self._failures else 0.0
        )
        self._choices = self.entries() if self.probability else []

    def state_dict(self) -> State:
        entries = np.array(self.entries(), np.int64)
        return {"entries": entries, "fresh": self._fresh, "replayed": self._replayed}

    def load_state_dict(self, state: State) -> None:
        self._failures = dict.fromkeys(map(tuple, state["entries"].tolist()))
        self._fresh, self._replayed = state["fresh"], state["replayed"]
        self.update([])


class LevelReplay:
    """Prioritized Level Replay (Jiang, Grefenstette and Rocktäschel 2021, arXiv:2010.03934).

        P(i) = (1 - staleness) h(i) / sum(h) + staleness (c - C(i)) / sum(c - C)

    where h(i) = rank(i) ^ (-1 / temperature), ranking by the mean absolute advantage of the level's
    latest episode; c counts episodes, and C(i) is c when the level was last played. Seeds never run
    out, so replays are a fixed `share`, and a full buffer drops its lowest scores.
    """

    needs_scores = True

    def __init__(self, size: int, share: float, temperature: float, staleness: float) -> None:
        self._size, self._share = size, share
        self._temperature, self._staleness = temperature, staleness
        self._levels: dict[Entry, tuple[float, int]] = {}  # the score, and C
        self._count = 0
        self.update([])

    def entries(self) -> list[Entry]:
        return list(self._levels)

    def add(self, entry: Entry) -> None:
        self._levels.setdefault(entry, (float("inf"), self._count))  # first, until it has a score

    def draw(self, generator: random.Random) -> Entry:
        return generator.choices(self._choices, cum_weights=self._cumulative)[0]

    def freeze(self) -> Replays | None:
        """As `FailureBuffer.freeze`."""
        is_plain = type(self).draw is LevelReplay.draw
        return Replays(self.probability, self._choices, self._cumulative) if is_plain else None

    def update(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            assert episode.seed is not None
            self._count += 1
            self._levels[episode.seed, episode.task_number] = episode.score, self._count
        best_first = sorted(self._levels, key=lambda entry: -self._levels[entry][0])
        self._choices = best_first[: self._size]
        self._levels = {entry: self._levels[entry] for entry in self._choices}
        self.probability = self._share if self._choices else 0.0
        self._cumulative = np.cumsum(self.distribution()).tolist()

    def distribution(self) -> np.ndarray:
        """Return P, in the order of `entries`, which is by rank."""
        by_rank = np.arange(1.0, len(self._levels) + 1) ** (-1 / self._temperature)
        ages = np.array([self._count - played for _, played in self._levels.values()], float)
        ages = ages if ages.any() else np.ones_like(ages)
        return (1 - self._staleness) * by_rank / by_rank.sum() + self._staleness * ages / ages.sum()

    def state_dict(self) -> State:
        entries, levels = np.array(self.entries(), np.int64), np.array(list(self._levels.values()))
        return {"entries": entries, "levels": levels, "count": self._count}

    def load_state_dict(self, state: State) -> None:
        pairs = zip(state["entries"].tolist(), state["levels"].tolist(), strict=True)
        self._levels = {tuple(entry): (score, int(played)) for entry, (score, played) in pairs}
        self._count = state["count"]
        self.update([])
