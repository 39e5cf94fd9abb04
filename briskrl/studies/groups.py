"""Group runs by task and method, and summarise each group over its seeds."""

from dataclasses import dataclass

import numpy as np

from briskrl.studies.labels import grouped, label_results
from briskrl.studies.results import Numbers, Result
from briskrl.studies.statistics import resampled_weights, with_interval

_POINTS = 100


@dataclass
class Group:
    """The runs in one row of the table.

    Attributes:
        methods: the label of each run's settings and code.
        counted: one run for each method and seed. A failed or stopped one counts by its last score,
            and an unfinished one only if none has ended.
        repeats: those that another run with their seed has displaced.
    """

    task: str
    label: str
    results: list[Result]
    metric: str
    methods: dict[Result, str]

    def __post_init__(self) -> None:
        usable = [each for each in self.results if each.last(self.metric) is not None]
        ended = [each for each in usable if each.has_ended]
        by_seed = {
            (self.methods[each], repr(each.settings["seed"])): each
            for each in sorted(ended or usable, key=lambda each: each.status == "finished")
        }
        kept, self.is_partial = set(by_seed.values()), not ended
        self.counted = [each for each in usable if each in kept]
        self.repeats = [each for each in ended or usable if each not in kept]

    def last(self, x: str = "frames") -> Numbers:
        """Return each counted run's last x and last value, as (2, runs)."""
        return np.array([each.curve(self.metric, x)[:, -1] for each in self.counted]).T

    def band(self, x: str = "frames") -> Numbers:
        """Return a grid of x, and there the runs' mean and its interval, as (4, points).

        A run that has ended keeps its last value, so the curve ends at the table's mean.
        """
        curves = [each.curve(self.metric, x) for each in self.counted]
        places = np.unique(np.concatenate([xs for xs, _ in curves]))
        grid = places if len(places) <= _POINTS else np.linspace(places[0], places[-1], _POINTS)
        values = np.array([np.interp(grid, *curve) for curve in curves])
        return np.vstack([grid, with_interval(resampled_weights([len(curves)]) @ values)])


def group_results(results: list[Result], metric: str, by: str = "settings") -> list[Group]:
    """Group each task's runs by "settings" and code, by the "folder" around them, or by "name"."""
    results = [each for each in results if each.settings]
    labels = label_results(results)
    methods = {each: label.method for each, label in labels.items()}

    def row_of(result: Result) -> tuple[str, str]:
        names = {
            "settings": methods[result],
            "folder": str(result.folder.parent),
            "name": str(result.settings["name"] or result.folder),
        }
        return labels[result].task, names[by]

    rows = grouped(results, row_of)
    order = {name: n for n, name in enumerate(dict.fromkeys(name for _, name in rows))}
    return [
        Group(task, name, rows[task, name], metric, methods)
        for task, name in sorted(rows, key=lambda row: (row[0], order[row[1]]))
    ]
