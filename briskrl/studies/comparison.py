"""A comparison's tables and notes: for each task, and across tasks."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from briskrl.errors import UserError, counted
from briskrl.studies.aggregate import Aggregate, aggregate, choose_baseline
from briskrl.studies.figures import short
from briskrl.studies.groups import Group, group_results
from briskrl.studies.labels import grouped
from briskrl.studies.normalizing import Ranges, ranges_of_runs, read_ranges
from briskrl.studies.results import Result, choose_metric
from briskrl.studies.statistics import STATISTICS, estimate
from briskrl.studies.tables import latex_estimate, latex_text, number, span, to_latex

Record = dict[str, Any]
Cells = tuple[list[str], list[list[str]]]  # a header, and rows
AXES = {"frames": "frames", "time/seconds": "seconds"}
_ESTIMATES = {"iqm": "IQM", "mean": "mean", "improvement": "P(improvement)"}


class ByTask:
    """Each method's last scores on each task.

    Attributes:
        scored: the groups in which some run counts.
        comparable: those without the unfinished ones, unless all are.
        sign: -1 if the runs' `best_metric` says that lower is better.
    """

    def __init__(self, results: list[Result], metric: str | None, by: str) -> None:
        self.results, self.metric = results, choose_metric(results, metric and metric.lstrip("-"))
        named = {metric, *(each.settings.get("best_metric") for each in results)}
        self.sign = -1 if f"-{self.metric}" in named else 1
        self.groups = group_results(results, self.metric, by)
        self.scored = [group for group in self.groups if group.counted]
        if not self.scored:
            raise UserError("\n  ".join(["No run can be read.", *map(Result.describe, results)]))
        self.comparable = [group for group in self.scored if not group.is_partial] or self.scored
        self.tasks = list(dict.fromkeys(group.task for group in self.scored))
        self.records = list(map(_record_of, self.groups))
        self.title = f"The last {self.metric}, over seeds"

    def cells(self) -> Cells:
        header = ["task", "settings", "runs", "mean", "95% interval", "IQM", "95% interval"]
        rows = [[*header, *AXES.values()]]
        for record in self.records:
            runs = f"{record['counted']} of {record['runs']}"
            if record["failed"]:
                runs += f", {record['failed']} failed"
            elif not record["finished"]:
                runs += ", none finished"
            row = [record["task"], record["settings"], runs]
            for name in STATISTICS:
                value, low, high = (record[name + end] for end in ("", " low", " high"))
                row += [number(value), span(low, high, like=value)]
            for name, form in (("frames", ",.0f"), ("seconds", ",.1f")):
                row.append("" if record[name] is None else format(record[name], form))
            rows.append(row)
        has_tasks = len({group.task for group in self.groups}) > 1
        first, *others = (row if has_tasks else row[1:] for row in rows)
        return first, others

    def notes(self) -> Iterator[str]:
        counting = {each for group in self.scored for each in group.counted}
        for each in self.results:
            if each.status != "finished":
                effect = "It counts by its last score" if each in counting else "It does not count"
                yield f"{each.describe().rstrip('.')}. {effect}."
        for group in self.scored:
            for each in group.repeats:
                yield f"{each.folder} is left out: a later run has its seed"
            if len(mixed := dict.fromkeys(group.methods[each] for each in group.counted)) > 1:
                yield f"{group.label} mixes: {'; '.join(mixed)}"

        for task in self.tasks:
            own = [group for group in self.scored if group.task == task]
            budgets = {x.settings["num_frames"] for group in own for x in group.counted}
            if len(budgets) > 1 and not any("num_frames=" in group.label for group in own):
                listed = ", ".join(sorted(map(str, budgets)))
                yield f"On {task}, runs have different num_frames: {listed}"
        for folder in dict.fromkeys(each.folder.parent for each in self.results):
            if (folder / "search.json").exists():
                yield f"{folder} is a search, whose best trials score too high. See its confirm/"

    def latex(self) -> bytes:
        """Tasks go down and methods across, unless there are more methods than tasks."""
        cells: dict[tuple[str, str], str] = {}
        for task in self.tasks:
            pairs = zip(self.groups, self.records, strict=True)
            own = [
                (group, record) for group, record in pairs if group.task == task and group.counted
            ]
            ended = [record for group, record in own if not group.is_partial] or [own[0][1]]
            best = max(self.sign * record["mean"] for record in ended)
            for group, record in own:
                numbers = (number(record[f"mean{end}"], best) for end in ("", " low", " high"))
                is_best = len(own) > 1 and self.sign * record["mean"] == best
                mark = (
                    r"$^\ddagger$" if group.is_partial else r"$^\dagger$" * bool(record["failed"])
                )
                cells[task, record["settings"]] = latex_estimate(numbers, is_best) + mark
        methods = list(dict.fromkeys(method for _, method in cells))
        rows = [["", *(latex_text(short(method)) for method in methods)]]
        for task in self.tasks:
            rows.append([latex_text(task), *(cells.get((task, x), "--") for x in methods)])
        if len(methods) > max(3, len(self.tasks)):
            rows = [list(column) for column in zip(*rows, strict=True)]
        counts = " or ".join(map(str, sorted({len(group.counted) for group in self.scored})))
        comments = [f"{self.title}: the mean of {counts}, and its 95% interval."]
        comments.append(
            "A dagger marks a mean with a failed run, and a double one unfinished runs."
        )
        return to_latex([*comments, *self.notes()], rows[0], rows[1:])


def _record_of(group: Group) -> Record:
    """An interval needs at least two runs."""
    statuses = [each.status for each in group.results]
    record: Record = {"task": group.task, "settings": group.label, "runs": len(statuses)}
    record |= {"counted": len(group.counted)}
    record |= {status: statuses.count(status) for status in ("finished", "failed")}
    for name, statistic in STATISTICS.items():
        found = estimate([group.last()[1]], statistic) if group.counted else None
        ends = found[1:] if found and len(group.counted) > 1 else (None, None)
        record |= {name: found and found.value, f"{name} low": ends[0], f"{name} high": ends[1]}
    for x, name in AXES.items():
        record[name] = float(group.last(x)[0].mean()) if group.counted else None
    return record


@dataclass(frozen=True)
class AcrossTasks:
    """The methods that have a score on every task."""

    aggregates: list[Aggregate]
    baseline: str
    ranges: Ranges
    scale: str  # in words

    @classmethod
    def of(
        cls, table: ByTask, normalize: Path | None, baseline: str | None
    ) -> "AcrossTasks | None":
        methods = {
            k: x
            for k, x in grouped(table.comparable, lambda group: group.label).items()
            if len(x) == len(table.tasks)
        }
        if not methods:
            return None
        if normalize:
            ranges, scale = read_ranges(normalize, table.tasks, table.sign), f"by {normalize}"
        else:
            ranges = ranges_of_runs(table.scored, table.sign)
            scale = "from the untrained score (or a worse last one) to the best run's"
        chosen = choose_baseline(methods, baseline)
        return cls(aggregate(methods, ranges, chosen), chosen, ranges, scale)

    @property
    def title(self) -> str:
        tasks = counted(len(self.ranges), "task")
        return f"Across {tasks}, normalised {self.scale}. The baseline is {self.baseline}"

    @property
    def records(self) -> list[Record]:
        return [
            {"method": each.method, "tasks": len(each.scores), "runs": each.runs}
            | {
                name + end: value if each.runs > len(each.scores) or not end else None
                for name in _ESTIMATES
                for end, value in zip(("", "_low", "_high"), getattr(each, name), strict=True)
            }
            for each in self.aggregates
        ]

    def _numbers(self, record: Record, name: str) -> list[str]:
        if name == "improvement" and record["method"] == self.baseline:
            return []
        values = (record[name + end] for end in ("", "_low", "_high"))
        return [f"{value:.3f}" for value in values if value is not None]

    def cells(self) -> Cells:
        header = [cell for title in _ESTIMATES.values() for cell in (title, "95% interval")]
        rows = []
        for record in self.records:
            rows.append([record["method"], str(record["runs"])])
            for numbers in (self._numbers(record, name) for name in _ESTIMATES):
                rows[-1] += ["".join(numbers[:1]), " to ".join(numbers[1:])]
        return ["method", "runs", *header], rows

    def latex(self) -> bytes:
        rows = []
        for record in self.records:
            numbers = (self._numbers(record, name) for name in _ESTIMATES)
            cells = [latex_estimate(each) if each else "--" for each in numbers]
            rows.append([latex_text(short(record["method"])), *cells])
        return to_latex([f"{self.title}."], ["", *_ESTIMATES.values()], rows)


def about_missing_tasks(table: ByTask) -> Iterator[str]:
    for method, groups in grouped(table.comparable, lambda group: group.label).items():
        if missing := sorted({*table.tasks} - {group.task for group in groups}):
            yield (
                f"{method} is not compared across tasks: no run of it has ended on"
                f" {', '.join(missing)}. If it is tuned for each task, group it --by name or folder"
            )
