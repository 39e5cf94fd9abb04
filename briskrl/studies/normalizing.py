"""Put the scores of different tasks on one scale."""

import csv
import io
import math
from pathlib import Path

import numpy as np

from briskrl.errors import UserError, did_you_mean
from briskrl.settings.yaml_files import read_text
from briskrl.studies.groups import Group

Ranges = dict[str, tuple[float, float]]  # by task: the scores that become 0 and 1
_COLUMNS = ("task", "low", "high")


def ranges_of_runs(groups: list[Group], sign: int) -> Ranges:
    """Let 0 be the runs' mean first score, or any last score that is worse, and 1 the best."""
    ranges = {}
    for task in dict.fromkeys(group.task for group in groups):
        curves = [x.curve(g.metric)[1] * sign for g in groups if g.task == task for x in g.counted]
        first, last = (np.array([curve[end] for curve in curves]) for end in (0, -1))
        low, high = min(first.mean(), last.min()), last.max()
        ranges[task] = sign * (low if low < high else high - 1), sign * high
    return ranges


def read_ranges(path: Path, tasks: list[str], sign: int = 1) -> Ranges:
    """A task is named by its label, or by the environment with which that begins."""
    listed = _read_table(path)
    found = {task: listed.get(task) or listed.get(task.partition(" ")[0]) for task in tasks}
    if missing := [task for task in tasks if not found[task]]:
        hint = did_you_mean(missing[0], listed.keys() - set(tasks))
        raise UserError(f"{path} has no line for {', '.join(missing)}.{hint}")
    ranges = {task: ends for task, ends in found.items() if ends}
    for task, (low, high) in ranges.items():
        if sign * high < sign * low:
            raise UserError(
                f"In {path}, {task}'s high is worse than its low. Swap them, or if lower is better,"
                " put a minus before the metric's name."
            )
    return ranges


def _read_table(path: Path) -> Ranges:
    text = read_text(path).lstrip()
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    try:
        lines = list(csv.reader(io.StringIO(text, ""), delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV file: {error}.") from None
    header = [cell.strip().lower() for cell in lines[0]] if lines else []
    if any(header.count(name) != 1 for name in _COLUMNS):
        raise UserError(f"{path} must begin with a line that names the columns task, low and high.")
    listed: Ranges = {}
    for line in (each for each in lines[1:] if "".join(each).strip()):
        cells = dict(zip(header, map(str.strip, line), strict=False))
        task, where = cells.get("task", ""), f"{path}, in the line {delimiter.join(line)!r}"
        if "".join(line[len(header) :]).strip():
            raise UserError(f"{where}: there are more cells than columns.")
        low, high = (_number(cells.get(name, ""), where) for name in _COLUMNS[1:])
        if low == high:
            raise UserError(f"{where}: low and high must differ.")
        if listed.setdefault(task, (low, high)) != (low, high):
            raise UserError(f"{where}: an earlier line gives {task} another range.")
    return listed


def _number(text: str, where: str) -> float:
    try:
        number = float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{where}: {text!r} is not a number such as -1234.5, with no comma.")
    return number
