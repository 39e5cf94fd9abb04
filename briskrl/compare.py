"""Compare runs over their seeds and tasks: `python -m briskrl.compare FOLDER...`."""

import argparse
import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from briskrl.errors import UserError
from briskrl.reporting import pages, plotting
from briskrl.storage.files import write_atomically, writing
from briskrl.studies import figures
from briskrl.studies.comparison import AcrossTasks, ByTask, about_missing_tasks
from briskrl.studies.results import find_results
from briskrl.studies.tables import number, print_table, to_csv

_FORMATS = ("png", "pdf", "svg", "tex")
_METHOD = (
    "IQM is the mean of the middle half of the runs. Intervals are 95% percentile bootstraps over"
    " the runs of each task, and too narrow with fewer than about five. Curves show the mean, in"
    " which a run that has ended keeps its last score. P(improvement) is the chance that a run"
    " beats one of the baseline's on a random task."
)


class _Outputs:
    """The files and the parts of the page, until all are ready."""

    def __init__(self, formats: Collection[str]) -> None:
        self.formats, self.files, self.parts = formats, dict[str, bytes](), list[str]()

    def add_table(self, name: str, table: ByTask | AcrossTasks) -> None:
        header, rows = table.cells()
        print_table(table.title, header, rows)
        self.parts.append(pages.element("h2", pages.printable(table.title)))
        self.parts.append(pages.table(header, [list(map(pages.printable, row)) for row in rows]))
        self.files[f"{name}.csv"] = to_csv(table.records)
        if "tex" in self.formats:
            self.files[f"{name}.tex"] = table.latex()

    def add_figure(self, name: str, description: str, draw: Callable[[Figure], None]) -> None:
        with plotting.new_figure(figures.WIDTH, 1) as figure:
            draw(figure)
            for kind in dict.fromkeys(["png", *(x for x in self.formats if x != "tex")]):
                self.files[f"{name}.{kind}"] = plotting.render(figure, kind)
        self.parts.append(pages.picture(self.files[f"{name}.png"], description))


def compare(
    folders: list[Path],
    metric: str | None,
    output: Path,
    by: str = "settings",
    normalize: Path | None = None,
    baseline: str | None = None,
    formats: Collection[str] = (),
) -> None:
    if not (results := find_results(folders)):
        raise UserError(f"There is no training run in {', '.join(map(str, folders))}.")
    table, across = ByTask(results, metric, by), None
    if len(table.tasks) > 1 or normalize or baseline:
        across = AcrossTasks.of(table, normalize, baseline)
    styles = figures.styles_of(list(dict.fromkeys(group.label for group in table.scored)))
    curves = partial(figures.draw_curves, groups=table.scored, styles=styles)

    outputs = _Outputs(formats)
    outputs.add_table("compare", table)
    outputs.add_figure("compare", f"{table.metric} against frames", partial(curves, x="frames"))
    if across:
        outputs.add_table("aggregate", across)
        drawn: dict[str, Any] = {"aggregates": across.aggregates, "styles": styles}
        intervals = partial(figures.draw_aggregates, **drawn, baseline=across.baseline)
        outputs.add_figure("aggregate", "The table above, as intervals", intervals)
        outputs.add_figure(
            "profiles", "Performance profiles", partial(figures.draw_profiles, **drawn)
        )
        ranges = [(task, number(low), number(high)) for task, (low, high) in across.ranges.items()]
        outputs.parts.append(pages.table(("task", "normalised to 0", "to 1"), ranges))
    notes = [pages.printable(line) for line in (*table.notes(), *about_missing_tasks(table))]
    for line in notes:
        print(line)
    outputs.parts.append(pages.element("h2", "Against time"))
    outputs.add_figure(
        "seconds", f"{table.metric} against seconds", partial(curves, x="time/seconds")
    )

    parts = pages.notes(notes), *outputs.parts, pages.element("p", _METHOD)
    files = {"compare.html": pages.page("A comparison of runs", *parts), **outputs.files}
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(output / name, content)
    print(pages.printable(f"Wrote {', '.join(files)} in {output}"))


def _formats(text: str) -> list[str]:
    formats = text.lower().replace(",", " ").split()
    if not formats or set(formats) - set(_FORMATS):
        raise argparse.ArgumentTypeError(f"choose from {','.join(_FORMATS)}")
    return formats


def _path(text: str) -> Path:
    return Path(text).expanduser()


def main() -> None:
    parser = argparse.ArgumentParser("python -m briskrl.compare", description=__doc__)
    add = parser.add_argument
    add("folders", nargs="+", type=_path, help="runs, or folders that hold runs")
    add("--metric", help="default: eval/return, or without it train/return")
    add("--output", type=_path, help="default: the folder, if one is given; else .")
    add(
        "--by",
        choices=("settings", "folder", "name"),
        default="settings",
        help="what the runs of a method share: settings and code, the folder around them, or name",
    )
    add("--normalize", type=_path, metavar="FILE", help="a CSV file of task,low,high")
    add("--baseline", metavar="NAME", help="the method that the others should improve on")
    add("--format", type=_formats, default=[], help="besides png, any of pdf,svg,tex")
    given = parser.parse_args()
    output = given.output or (given.folders[0] if len(given.folders) == 1 else Path())
    try:
        compare(
            given.folders,
            given.metric,
            output,
            given.by,
            given.normalize,
            given.baseline,
            given.format,
        )
    except UserError as error:
        sys.exit("briskrl: " + "\n".join(map(pages.printable, str(error).split("\n"))))


if __name__ == "__main__":
    main()
