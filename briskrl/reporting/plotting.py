"""Matplotlib figures in one style."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PLOTS: Any = {
    "text.parse_math": False,  # or a $ in a name would start a formula
    "pdf.fonttype": 42,  # journals refuse Type 3
    "svg.hashsalt": "briskrl",
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}


@contextmanager
def new_figure(width: float, height: float) -> Iterator["Figure"]:
    """Yield a figure that needs no display, and leaves a notebook's own settings alone."""
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_PLOTS):
        yield Figure((width, height))


def count_axis(axis: "Axes") -> None:
    """Label the x axis as 50k and 1M."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axis.xaxis.set(
        major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(4, steps=[1, 2, 2.5, 5, 10])
    )


def render(figure: "Figure", kind: str = "png") -> bytes:
    drawn = io.BytesIO()
    figure.savefig(drawn, format=kind, dpi=160)
    return drawn.getvalue()
