"""Compare runs over their seeds: `python -m briskrl.compare FOLDER...`."""

import argparse
import csv
import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from briskrl.app.schema import OPTIONS
from briskrl.errors import UserError
from briskrl.reporting import pages
from briskrl.reporting.comparison import (
    STATISTICS,
    Group,
    choose_metric,
    find_results,
    group_results,
    interval,
)
from briskrl.settings.layers import leaves
from briskrl.storage.files import write_atomically, writing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AXES = {"frames": "frames", "time/seconds": "seconds"}
_HEADER = ("settings", "runs", "mean", "95% interval", "IQM", "95% interval", "frames", "seconds")


def record_of(group: Group) -> dict[str, Any]:
    """Return a group's row of the table. An interval needs at least two runs."""
    record = {"settings": group.label, "runs": len(group.results), "counted": len(group.counted)}
    record["finished"] = sum(each.status == "finished" for each in group.results)
    for name, statistic in STATISTICS.items():
        value = low = high = None
        if group.counted:
            value, low, high = interval(group.last()[1], statistic).tolist()
        if len(group.counted) == 1:
            low = high = None
        record |= {name: value, f"{name} low": low, f"{name} high": high}
    for x, name in _AXES.items():
        record[name] = float(group.last(x)[0].mean()) if group.counted else None
    return record


def _cells(record: dict[str, Any]) -> list[str]:
    runs = f"{record['counted']} of {record['runs']}"
    if not record["finished"]:
        runs += ", none finished"
    cells = [pages.printable(record["settings"]), runs]
    for name in STATISTICS:
        value, low, high = (record[name + end] for end in ("", " low", " high"))
        cells += ["" if value is None else f"{value:.4g}"]
        cells += ["" if low is None else f"{low:.4g} to {high:.4g}"]
    return cells + [
        "" if record[name] is None else format(record[name], form)
        for name, form in (("frames", ",.0f"), ("seconds", ",.1f"))
    ]


def _csv(records: list[dict[str, Any]]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]))
    writer.writeheader()
    for record in records:
        label = pages.printable(record["settings"])
        is_formula = label.startswith(("=", "+", "-", "@"))  # to a spreadsheet
        writer.writerow(record | {"settings": f"'{label}" if is_formula else label})
    return text.getvalue().encode()


def _draw(figure: "Figure", groups: list[Group], metric: str) -> None:
    figure.set_layout_engine("constrained")
    axes = figure.subplots(len(STATISTICS), len(_AXES), sharey=True, sharex="col")
    for row, (name, statistic) in zip(axes, STATISTICS.items(), strict=True):
        for axis, (x, x_name) in zip(row, _AXES.items(), strict=True):
            for number, group in enumerate(groups):
                grid, middle, low, high = group.band(x, statistic)
                style = ":" if group.is_partial else ("-", "--", "-.")[number // 10 % 3]
                axis.plot(grid, middle, style, color=f"C{number}", marker=".", markevery=[-1])
                axis.fill_between(grid, low, high, color=f"C{number}", alpha=0.15, linewidth=0)
            axis.set(xlabel=x_name, ylabel=f"{name} of {pages.printable(metric)}")
        pages.count_axis(row[0])
    labels = [
        pages.printable(each.label)[:150] + (" (unfinished)" if each.is_partial else "")
        for each in groups
    ]
    figure.legend(axes[0, 0].lines, labels, loc="outside lower left", frameon=False)


def compare(folders: list[Path], metric: str | None, output: Path, by: str = "settings") -> None:
    results = find_results(folders, leaves({x.name: x.default for x in OPTIONS.values()}))
    metric = choose_metric(results, metric)
    groups = group_results(results, metric, by)
    records = [record_of(group) for group in groups]
    cells = list(map(_cells, records))
    notes = [
        pages.printable(f"{each.folder} is {each.status} {each.detail}")
        for each in results
        if each.status != "finished"
    ]
    repeats = [each.folder for group in groups for each in group.repeats]
    notes += [
        pages.printable(f"{folder} is left out: a later run has its seed") for folder in repeats
    ]
    for group in groups:
        if len(mixed := dict.fromkeys(group.methods[each.folder] for each in group.counted)) > 1:
            notes.append(pages.printable(f"{group.label} mixes: {'; '.join(mixed)}"))
    title = f"The last {pages.printable(metric)}, over seeds"

    console = Console(width=None if sys.stdout.isatty() else 1000)
    table = Table(*_HEADER, title=Text(title), title_justify="left", box=None)
    table.columns[0].overflow = "fold"
    for row in cells:
        table.add_row(*map(Text, row))
    console.print(table)
    for line in notes:
        print(line)

    drawn = [group for group in groups if group.counted]
    with writing(output), pages.new_figure(11, 6.5 + 0.2 * len(drawn)) as figure:
        output.mkdir(parents=True, exist_ok=True)
        _draw(figure, drawn, metric)
        figure.savefig(output / "compare.png", dpi=110)
        curves = pages.image(figure, f"{metric} against frames and seconds")
    method = (
        "IQM is the mean of the middle half of the runs. Intervals are percentile bootstraps over"
        " runs, and too narrow with fewer than about five. Unfinished and failed runs count only"
        " where no run of the same settings has finished."
    )
    parts = pages.table(_HEADER, cells), pages.notes(notes), curves, pages.element("p", method)
    write_atomically(output / "compare.html", pages.page(title, *parts))
    write_atomically(output / "compare.csv", _csv(records))
    print(pages.printable(f"Wrote compare.html, compare.png and compare.csv in {output}"))


def main() -> None:
    parser = argparse.ArgumentParser("python -m briskrl.compare", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="runs, or folders that hold runs")
    parser.add_argument("--metric", help="default: eval/return, or without it train/return")
    parser.add_argument("--output", type=Path, help="default: the folder, if one is given; else .")
    parser.add_argument(
        "--by",
        choices=("settings", "folder", "name"),
        default="settings",
        help="what the runs of a row share: settings and code, the folder around them, or name",
    )
    options = parser.parse_args()
    folders = [folder.expanduser() for folder in options.folders]
    output = options.output or (folders[0] if len(folders) == 1 else Path())
    try:
        compare(folders, options.metric, output.expanduser(), options.by)
    except UserError as error:
        sys.exit("briskrl: " + "\n".join(map(pages.printable, str(error).split("\n"))))


if __name__ == "__main__":
    main()
