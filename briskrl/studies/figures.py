"""The figures of a comparison, at the width of a paper's page.

Their layout is in inches and by hand, since matplotlib's own would draw every panel twice.
"""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from briskrl.reporting import pages, plotting
from briskrl.studies.aggregate import Aggregate
from briskrl.studies.groups import Group
from briskrl.studies.statistics import performance_profile

WIDTH = 6.75
_LETTER, _LINE = 0.066, 0.14  # the room that a letter and a line of text take
# The palette of Okabe and Ito, which colour-blind readers can tell apart, without its yellow.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
Styles = Mapping[str, dict[str, Any]]


def styles_of(methods: Sequence[str]) -> Styles:
    """Lines differ in their dashes too, for a print in grey."""
    return {
        name: {"color": COLORS[n % len(COLORS)], "linestyle": _DASHES[n % len(_DASHES)]}
        for n, name in enumerate(methods)
    }


def short(label: str) -> str:
    return pages.printable(label.removeprefix("algorithm="))


def wrapped(text: str, inches: float) -> str:
    return textwrap.fill(text, int(inches / _LETTER), max_lines=4, placeholder="...")


def _legend(figure: Figure, styles: Styles, height: float) -> float:
    """Make the figure this high above its legend, and return the legend's height."""
    width = figure.get_figwidth()
    labels = [wrapped(short(name), width - 0.8) for name in styles]
    widest = max(len(line) for label in labels for line in label.split("\n")) * _LETTER + 0.6
    columns = max(1, min(len(labels), int(width / widest)))
    lines = math.ceil(len(labels) / columns) * max(label.count("\n") + 1 for label in labels)
    below = 0.1 + 1.2 * _LINE * lines if len(labels) > 1 else 0
    figure.set_figheight(height + below)
    if below:
        handles = [Line2D([], [], **style) for style in styles.values()]
        figure.legend(handles, labels, loc="lower center", ncols=columns, frameon=False)
    return below


def _axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    across, up = figure.get_size_inches()
    return figure.add_axes((left / across, bottom / up, width / across, height / up))


def _band(axis: Axes, x: np.ndarray, estimates: np.ndarray, style: dict[str, Any]) -> None:
    value, low, high = estimates
    axis.plot(x, value, marker="o" if len(x) == 1 else "", **style)
    axis.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)


def draw_curves(figure: Figure, groups: Sequence[Group], styles: Styles, x: str) -> None:
    """Draw a panel for each task."""
    tasks = list(dict.fromkeys(group.task for group in groups))
    columns = {1: 1, 2: 2, 4: 2}.get(len(tasks), 3 if len(tasks) <= 9 else 4)
    rows, width = math.ceil(len(tasks) / columns), (WIDTH - 0.2) / columns
    titles = [wrapped(pages.printable(task), width - 0.4) for task in tasks]
    heading = 0.1 + _LINE * max(title.count("\n") + 1 for title in titles)
    height = min(0.7 * (width - 0.6), 2.6)
    step = height + heading + 0.25
    bottom = _legend(figure, styles, rows * step + 0.2) + 0.45
    for number, (task, title) in enumerate(zip(tasks, titles, strict=True)):
        row, column = divmod(number, columns)
        left, low = 0.7 + column * width, bottom + (rows - 1 - row) * step
        axis = _axes(figure, left, low, width - 0.62, height)
        for group in (each for each in groups if each.task == task):
            grid, *estimates = group.band(x)
            alpha = 0.5 if group.is_partial else 1
            _band(axis, grid, np.array(estimates), styles[group.label] | {"alpha": alpha})
        axis.set_title(title, y=1)
        axis.set_ylabel("" if column else wrapped(pages.printable(groups[0].metric), height + 0.3))
        axis.set_xlabel(x.removeprefix("time/") if number + columns >= len(tasks) else "")
        axis.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axis.margins(x=0.02)
        if x == "frames":
            plotting.count_axis(axis)


def draw_aggregates(
    figure: Figure, aggregates: Sequence[Aggregate], styles: Styles, baseline: str
) -> None:
    """Draw each method's IQM, mean and probability of improvement, as intervals."""
    labels = [wrapped(short(each.method), 2.2) for each in aggregates]
    left = 0.25 + _LETTER * max(len(line) for label in labels for line in label.split("\n"))
    height = len(labels) * (0.12 + _LINE * max(label.count("\n") + 1 for label in labels)) + 0.1
    width = (WIDTH - left) / 3
    panels = {
        "iqm": ("IQM", "normalised score"),
        "mean": ("Mean", "normalised score"),
        "improvement": ("Improvement", wrapped(f"P(better than {short(baseline)})", width)),
    }
    bottom = 0.45 + _LINE * panels["improvement"][1].count("\n")
    figure.set_figheight(bottom + height + 0.3)
    for column, (field, (title, unit)) in enumerate(panels.items()):
        axis = _axes(figure, left + column * width, bottom, width - 0.25, height)
        for row, each in enumerate(aggregates):
            (value, low, high), color = getattr(each, field), styles[each.method]["color"]
            if field != "improvement" or each.method != baseline:
                axis.barh(row, high - low, 0.55, low, color=color, alpha=0.55)
                axis.vlines(value, row - 0.275, row + 0.275, color="black", linewidth=1)
        axis.use_sticky_edges = False
        axis.set(title=title, xlabel=unit, ylim=(len(labels) - 0.4, -0.6))
        axis.set_yticks(range(len(labels)), [""] * len(labels) if column else labels)
        axis.tick_params(axis="y", length=0)
        axis.grid(False, axis="y")
        axis.spines["left"].set_visible(False)
        axis.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        if field == "improvement":
            axis.set_xlim(-0.03, 1.03)
            axis.axvline(0.5, color="grey", linewidth=0.6, linestyle="--")


def draw_profiles(figure: Figure, aggregates: Sequence[Aggregate], styles: Styles) -> None:
    scores = np.concatenate([task for each in aggregates for task in each.scores])
    low, high = min(0, scores.min()), max(1, scores.max())
    thresholds = np.linspace(low - (high - low) / 50, high + (high - low) / 50, 209)
    figure.set_figwidth(4.5)
    own = {each.method: styles[each.method] for each in aggregates}
    axis = _axes(figure, 0.6, _legend(figure, own, 2.9) + 0.45, 3.75, 2.3)
    for each in aggregates:
        _band(axis, thresholds, performance_profile(each.scores, thresholds), own[each.method])
    axis.set(xlabel="normalised score", ylabel="share of runs above it", ylim=(-0.02, 1.02))
    axis.margins(x=0)
