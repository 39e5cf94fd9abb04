"""List runs with their task, status and score: `python -m briskrl.runs [FOLDER...]`."""

import argparse
import sys
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from briskrl.errors import UserError, counted
from briskrl.storage.folder import CONFIG, METRICS, SUMMARY
from briskrl.studies.labels import Label, label_results
from briskrl.studies.results import Result, find_results
from briskrl.studies.tables import number, print_table

if TYPE_CHECKING:
    import pandas

_COLUMNS = ("folder", "task", "method", "seed", "status", "frames", "metric", "score", "modified")


def load_runs(folder: str | Path | Iterable[str | Path] = ".") -> "pandas.DataFrame":
    """Return a row for each training run under one or more folders, the oldest first.

    After the columns of `python -m briskrl.runs` come the run's settings and its summary.
    """
    import pandas  # slow to import

    folders = [folder] if isinstance(folder, str | Path) else folder
    records = _records([Path(each).expanduser() for each in folders])
    return pandas.DataFrame(records, columns=None if records else _COLUMNS)


def _records(folders: Iterable[Path]) -> list[dict[str, Any]]:
    results = find_results(folders)
    labels = label_results([each for each in results if each.settings])
    records = [_record_of(each, labels.get(each, Label("", ""))) for each in results]
    return sorted(records, key=lambda record: record["modified"])


def _record_of(result: Result, label: Label) -> dict[str, Any]:
    """The score is the last value of the run's `best_metric`, or without any of `train/return`."""
    metric = str(result.settings.get("best_metric", "eval/return")).lstrip("-")
    if result.last(metric) is None:
        metric = "train/return"
    files = [result.folder / name for name in (METRICS, SUMMARY, CONFIG, "")]
    record = {
        "folder": str(result.folder),
        "task": label.task,
        "method": label.method,
        "seed": result.settings.get("seed"),
        "status": result.status,
        "frames": result.frames,
        "metric": metric,
        "score": result.last(metric),
        "modified": datetime.fromtimestamp(next(filter(Path.exists, files)).stat().st_mtime),
    }
    used = {key: value for key, value in result.settings.items() if result.uses(key)}
    return record | {k: x for k, x in (result.summary | used).items() if k not in record}


def main() -> None:
    parser = argparse.ArgumentParser("python -m briskrl.runs", description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=[Path()], help="default: .")
    try:
        records = _records(each.expanduser() for each in parser.parse_args().folders)
    except UserError as error:
        sys.exit(f"briskrl: {error}")
    if not records:
        print("There is no training run here.")
        return
    rows = [
        [
            f"{each['modified']:%Y-%m-%d %H:%M}",
            each["task"],
            str(each.get("algorithm", "")),
            "" if each["seed"] is None else str(each["seed"]),
            each["status"],
            f"{each['frames']:,}",
            number(each["score"]),
            "" if each["score"] is None else each["metric"],
            each["folder"],
        ]
        for each in records
    ]
    header = (
        "modified",
        "task",
        "algorithm",
        "seed",
        "status",
        "frames",
        "score",
        "metric",
        "folder",
    )
    print_table(f"{counted(len(rows), 'run')}, the newest last", header, rows)


if __name__ == "__main__":
    main()
