"""The figure of a search's page."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from briskrl.reporting.pages import printable
from briskrl.search.space import Space
from briskrl.search.trials import Trial
from briskrl.studies.figures import COLORS, WIDTH, wrapped

_COLUMNS = 3
_MARKS: dict[str, dict[str, Any]] = {
    "a trial": {"color": COLORS[0], "marker": "o", "s": 14, "alpha": 0.7, "linewidths": 0},
    "the starting settings": {"color": COLORS[1], "marker": "D", "s": 22, "zorder": 3},
    "paused or failed": {"color": "grey", "marker": "x", "s": 14, "linewidths": 0.8},
}


def draw_search(
    figure: Figure,
    trials: Sequence[Trial],
    space: Space,
    importances: Mapping[str, float],
    metric: str,
    sign: int,
) -> None:
    """Draw the scores against the trials' numbers, and against each key."""
    columns = min(_COLUMNS, len(space) + 1)
    rows = math.ceil((len(space) + 1) / columns)
    figure.set(size_inches=(WIDTH, 1.9 * rows + 0.4), layout_engine="constrained")
    first, *others = figure.subplots(rows, columns, sharey=True, squeeze=False).flat
    _scatter(first, trials, {each.number: each.number for each in trials}, sign)
    first.set(xlabel="trial", ylabel=printable(metric))
    first.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    keys = sorted(space, key=lambda key: -importances.get(key, 0))
    for axis, key in zip(others, keys, strict=False):
        ends: Any = space[key].distribution
        places: dict[int, Any] = {x.number: x.values(space).get(key) for x in trials}
        if hasattr(ends, "choices"):
            choices = list(dict.fromkeys([*ends.choices, *places.values()]))
            places = {number: choices.index(value) for number, value in places.items()}
            labels = [wrapped(printable(str(each)), 0.9) for each in choices]
            is_crowded = len(labels) * max(map(len, labels)) > 22
            axis.set_xticks(range(len(choices)), labels, rotation=45 * is_crowded)
            axis.set_xlim(-0.5, len(choices) - 0.5)
        else:
            numbers = {n: x for n, x in places.items() if isinstance(x, int | float)}
            places = {n: x for n, x in numbers.items() if x > 0 or not ends.log}
            if ends.log:
                axis.set_xscale("log")
                steps = (1,) if ends.high > 30 * ends.low else (1, 2, 5)
                axis.xaxis.set(
                    major_locator=LogLocator(subs=steps),
                    major_formatter="{x:g}",
                    minor_formatter=NullFormatter(),
                )
        _scatter(axis, trials, places, sign)
        share = f" ({importances[key]:.0%})" if key in importances else ""
        axis.set_xlabel(wrapped(printable(key) + share, 2))
    for axis in others[len(keys) :]:
        axis.remove()
    figure.legend(
        *first.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )


def _scatter(axis: Axes, trials: Sequence[Trial], places: Mapping[int, float], sign: int) -> None:
    """A trial with no score is drawn at the worst one."""
    worst = min((each.score for each in trials if each.score is not None), default=0)
    usual, own, unscored = _MARKS
    points: dict[str, list[tuple[float, float]]] = {}
    for trial in (each for each in trials if each.number in places):
        kind = unscored if trial.score is None else usual if trial.params else own
        score = worst if trial.score is None else trial.score
        points.setdefault(kind, []).append((places[trial.number], sign * score))
    for kind, pairs in points.items():
        axis.scatter([x for x, _ in pairs], [y for _, y in pairs], label=kind, **_MARKS[kind])
