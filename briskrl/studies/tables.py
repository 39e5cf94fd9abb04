"""Tables for a terminal, a spreadsheet and a paper. In each, what users have named stays text."""

import csv
import io
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from briskrl.reporting.pages import printable

_IN_LATEX = {mark: f"\\{mark}" for mark in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # or they would be an argument of the line before
}


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    if not sys.stdout.isatty():  # rich takes a second for a thousand rows
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        print(printable(title), *lines, sep="\n ", flush=True)
        return
    table = Table(title=Text(printable(title)), title_justify="left", box=None)
    for name in cells[0]:
        table.add_column(Text(name), overflow="fold")
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    Console().print(table)


def to_csv(records: Sequence[Mapping[str, object]]) -> bytes:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        is_formula = value.lstrip().startswith(("=", "+", "-", "@"))  # to a spreadsheet
        return "'" * is_formula + printable(value)

    text, columns = io.StringIO(), list(dict.fromkeys(key for each in records for key in each))
    rows: list[Sequence[object]] = [
        columns,
        *([each.get(key) for key in columns] for each in records),
    ]
    csv.writer(text).writerows([map(cell, row) for row in rows])
    return text.getvalue().encode()


def number(value: float | None, like: float | None = None) -> str:
    """Write four significant digits, or as many decimals as that gives `like`."""
    if value is None:
        return ""
    size = abs(value if like is None else like)
    if not 1e-4 <= size < 1e9:
        return f"{value:.4g}"
    return f"{value:.{max(0, 3 - math.floor(math.log10(size)))}f}"


def span(low: float | None, high: float | None, like: float | None = None) -> str:
    return "" if low is None else f"{number(low, like)} to {number(high, like)}"


def latex_text(text: str) -> str:
    escaped = "".join(_IN_LATEX.get(mark, mark) for mark in printable(text))
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would be a dash


def latex_estimate(numbers: Iterable[str], is_best: bool = False) -> str:
    """`numbers` are a value, and the ends of any interval."""
    value, *ends = filter(None, numbers)
    middle = rf"$\mathbf{{{value}}}$" if is_best else f"${value}$"
    return rf"{middle} {{\footnotesize$[{', '.join(ends)}]$}}" if ends else middle


def to_latex(
    comments: Iterable[str], header: Sequence[str], rows: Iterable[Sequence[str]]
) -> bytes:
    """Return a `tabular` of cells that are LaTeX already."""
    first, *body = (" & ".join(row) + r" \\" for row in (header, *rows))
    lines = [f"% {printable(each)}" for each in (*comments, r"It needs \usepackage{booktabs}.")]
    lines += [rf"\begin{{tabular}}{{{'l' * len(header)}}}", r"\toprule", first, r"\midrule"]
    return "\n".join([*lines, *body, r"\bottomrule", r"\end{tabular}", ""]).encode()
