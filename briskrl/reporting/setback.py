"""Tell when a run has ended well below its best."""

import math

from briskrl.storage.folder import BEST, Summary

_TOLERANCE = 0.1  # of the best value's size


def setback_in(summary: Summary, best_metric: str) -> str | None:
    """Return a sentence, if the last value of `best_metric` is over 10% worse than the best."""
    name, sign = best_metric.lstrip("-"), -1 if best_metric.startswith("-") else 1
    last, best = summary.get(name, math.nan), summary.get("best", math.nan)
    if not sign * (best - last) > _TOLERANCE * abs(best):
        return None
    return f"The last {name} is {last:.6g}, but the best was {best:.6g}: {BEST} has that policy."
