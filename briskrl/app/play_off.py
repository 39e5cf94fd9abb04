"""Rank a few policies on the same fresh episodes, with as few evaluations as settle it."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, stdev

from scipy.special import stdtrit

from briskrl.app.limits import UNFINISHED, Metrics
from briskrl.app.progress import Progress

_FEWEST_PASSES, _MOST_PASSES = 3, 12
# A cost is meant to be near its limit, so it takes more to tell which side it is on. Those beyond
# `_MOST_PASSES` may have this share of the run's frames.
_FEWEST_WITH_LIMITS, _MOST_WITH_LIMITS, _SHARE_OF_FRAMES = 6, 100, 0.25
# The passes stop once it is this sure that choosing the leader loses under this share of its score.
_CONFIDENCE, _TOLERANCE = 0.95, 0.02


class PlayOff:
    """Among players that are equal, the first wins.

    Args:
        latest: the run's last metrics.
    """

    def __init__(self, players: Sequence[str], progress: Progress, latest: Metrics) -> None:
        self._progress, self._metric = progress, progress.best_metric.lstrip("-")
        self._limits = progress.limits.of(latest)
        self._passes: dict[str, list[Metrics]] = {player: [] for player in players}

    def play(self, evaluate: Callable[[str, int], Metrics]) -> bool:
        """Return whether every pass gave a score.

        Args:
            evaluate: from a player and the number of a pass to its metrics, with `eval/episodes`.
        """
        fewest, most = _FEWEST_PASSES, _MOST_PASSES
        if self._limits:
            fewest, most = _FEWEST_WITH_LIMITS, _MOST_WITH_LIMITS
        for played in range(1, most + 1):
            for player, passes in self._passes.items():
                passes.append(evaluate(player, played - 1))
                if not math.isfinite(passes[-1].get(self._metric, math.nan)):
                    return False
            if played >= fewest and self._is_settled():
                break
            if played >= _MOST_PASSES and self._frames() > _SHARE_OF_FRAMES * self._progress.frames:
                break
        return True

    def ranking(self) -> list[str]:
        """Return the players, the best first."""
        rank, limits = self._progress.rank, self._progress.limits
        return sorted(self._passes, key=lambda x: rank(self.score(x), limits.excess(self.means(x))))

    def score(self, player: str) -> float:
        return fmean(self._scores(player))

    def means(self, player: str) -> dict[str, float]:
        """Return the metrics by which limits are judged."""
        keys = "eval/return", UNFINISHED, *(each.metric for each in self._limits)
        return {key: fmean(each.get(key, 0.0) for each in self._passes[player]) for key in keys}

    def episodes(self, player: str) -> int:
        return sum(int(each["eval/episodes"]) for each in self._passes[player])

    def _scores(self, player: str) -> list[float]:
        return [float(each[self._metric]) for each in self._passes[player]]

    def _frames(self) -> float:
        passes = (each for own in self._passes.values() for each in own)
        return sum(each["eval/episodes"] * each.get("eval/length", math.inf) for each in passes)

    def _is_settled(self) -> bool:
        leader, *others = self.ranking()
        pairs = [(self._scores(leader), self._scores(other)) for other in others]
        for limit in self._limits:
            for passes in self._passes.values():
                pairs.append(([limit.value_in(x) for x in passes], [limit.most] * len(passes)))
        return all(_is_decided(first, second) for first, second in pairs)


def _is_decided(first: list[float], second: list[float]) -> bool:
    count = len(first)
    gaps = [one - other for one, other in zip(first, second, strict=True)]
    margin = stdtrit(count - 1, _CONFIDENCE) * stdev(gaps) / math.sqrt(count)
    scale = max(abs(fmean(first)), abs(fmean(second)))
    return bool(margin - abs(fmean(gaps)) <= _TOLERANCE * scale)
