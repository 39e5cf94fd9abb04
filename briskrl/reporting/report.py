"""`report.html`: a run's curves, settings and warnings in one page."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from briskrl import clock
from briskrl.errors import notify_once, warnings_so_far
from briskrl.reporting import pages
from briskrl.reporting.curves import Point, draw_curves
from briskrl.reporting.diagnostics import Rows, warnings_of
from briskrl.reporting.result import describe_result
from briskrl.reporting.terminal import describe_outcome
from briskrl.settings.layers import leaves
from briskrl.spaces.actions import ActionLayout
from briskrl.state import State
from briskrl.storage.files import write_atomically
from briskrl.storage.folder import ERROR, METRICS, REPORT, Row, Summary, read_rows

SECONDS_BETWEEN_PAGES, _SHARE_OF_TIME = 10.0, 0.005
_MOST_PANELS, _MOST_POINTS = 24, 500
_NOT_DRAWN = ("frames", "time/", "eval/episodes", "eval/unfinished", "loss/grad_norm")


class ReportWriter:
    """A logger that writes the page now and then, from the rows of all the run's processes."""

    def __init__(
        self,
        folder: Path,
        actions: ActionLayout,
        settings: Mapping[str, object],
        provenance: State,
        summary: Callable[[str], Summary],
    ) -> None:
        """`summary` takes a status."""
        self._folder, self._actions = folder, actions
        self._settings, self._provenance, self._summary = settings, provenance, summary
        self._due_at = clock.now() + SECONDS_BETWEEN_PAGES

    def write(self, row: Row) -> None:
        if (started := clock.now()) >= self._due_at:
            self.close(self._summary("running"))
            pause = (clock.now() - started) / _SHARE_OF_TIME
            self._due_at = clock.now() + max(SECONDS_BETWEEN_PAGES, pause)

    def close(self, summary: Summary) -> None:
        try:
            write_atomically(self._folder / REPORT, self._page(summary))
        except Exception as error:  # the run itself is safe, and must not be called a failure
            notify_once(f"{REPORT} was not written: {type(error).__name__}: {error}")

    def _page(self, summary: Summary) -> bytes:
        rows = read_rows(self._folder / METRICS)
        settings, record = leaves(self._settings), self._provenance
        made_by = {"trainer": record["trainer"], **record["parts"], **record["versions"]}
        made_by |= {f"git {key}": value for key, value in (record["git"] or {}).items()}
        causes = [each[0].upper() + each[1:] for each in warnings_so_far()]
        warnings = [*causes, *warnings_of(rows, summary, self._actions)]
        if (error := self._folder / ERROR).exists():
            warnings.insert(0, error.read_text(errors="replace").strip())
        numbers = [(k, f"{v:.6g}") for k, v in sorted(summary.items()) if not isinstance(v, str)]
        is_training = settings.get("mode", "train") == "train"
        outcome = f"{record['environment']}: {describe_outcome(summary, is_training)}."
        if is_training:
            outcome += f" {describe_result(summary, str(settings['best_metric']))}"
        return pages.page(
            settings["name"] or self._folder.name,
            pages.element("p", outcome if warnings else f"{outcome} No warnings."),
            pages.notes(warnings),
            *(pages.element("h2", "Curves"), _curves(rows)),
            pages.element("h2", "Time by phase"),
            pages.table(("phase", "seconds", "share"), _phases(summary)),
            *(pages.element("h2", "Last values"), pages.table(("metric", "value"), numbers)),
            *(pages.element("h2", "Settings"), pages.table(("key", "value"), settings.items())),
            *(pages.element("h2", "Made by"), pages.table(("part", "name"), made_by.items())),
        )


def _phases(summary: Summary) -> Iterator[tuple[str, str, str]]:
    spent = {key: summary.get(f"time/{key}", 0) for key in ("env", "collect", "update")}
    phases = {
        "environments": spent["env"],
        "acting and storing": spent["collect"] - spent["env"],
        "learning": spent["update"],
        "evaluating": summary.get("time/evaluate", 0),
        "saving": summary.get("time/save", 0),
    }
    if total := summary.get("time/seconds"):
        phases["the rest"] = max(0, total - sum(phases.values()))
        yield from ((name, f"{each:.2f}", f"{each / total:.0%}") for name, each in phases.items())


def _curves(rows: Rows) -> str:
    present = dict.fromkeys(key for row in rows for key in row)
    usual = [key for keys in pages.SECTIONS.values() for key in keys if key in present]
    keys = [
        key
        for key in dict.fromkeys([*usual, *present])
        if key == "time/fps" or not (key.startswith(_NOT_DRAWN) or key.endswith(("_low", "_high")))
    ][:_MOST_PANELS]
    if not keys:
        return pages.element("p", "Nothing was reported.")
    curves = {}
    for key in keys:
        ends = f"{key}_low", f"{key}_high"
        chosen = [row for row in rows if key in row]
        stride = math.ceil(len(chosen) / _MOST_POINTS)
        curves[key] = [
            Point(row["frames"], row[key], *(row[end if end in row else key] for end in ends))
            for row in chosen[::-stride]  # backwards, so that the last report is always drawn
        ]
    return pages.picture(draw_curves(curves), f"Against frames: {', '.join(keys)}", "svg+xml")
