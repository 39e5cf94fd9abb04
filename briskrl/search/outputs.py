"""What a search prints, and the files that it leaves."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from briskrl.app.routing import Router
from briskrl.errors import counted
from briskrl.reporting import pages, plotting
from briskrl.reporting.result import sign_of
from briskrl.search import figures, sampling
from briskrl.search.confirmation import Confirmation, describe, interval, scores_of
from briskrl.search.space import Space
from briskrl.search.trials import Trial
from briskrl.settings.layers import leaves, nest_by_name
from briskrl.settings.resume_command import join, program
from briskrl.settings.yaml_files import dump_yaml
from briskrl.storage.files import write_atomically
from briskrl.studies.tables import number, to_csv

BEST_SETTINGS, TABLE, PAGE = "best.yaml", "search.csv", "search.html"
_SECONDS_BETWEEN_PAGES = 60
_METHOD = (
    "A trial's score is the mean of its last evaluations. The best of many such scores is too high,"
    " so the result is that of new seeds. Brackets hold Student's 95% intervals. The gain's is of"
    " the differences seed by seed, and is widened for the number of leading trials. Importance is"
    " a rough guide, and holds only within the ranges searched."
)


def _say(line: str) -> None:
    print(pages.printable(line), flush=True)


class Outputs:
    """`trials` is the search's own list, which grows."""

    def __init__(
        self, folder: Path, start: Router, space: Space, trials: list[Trial], count: int
    ) -> None:
        self._folder, self._space, self._trials, self._count = folder, space, trials, count
        self._start, self._drawn_at = start, time.monotonic()

    @property
    def _metric(self) -> str:
        """With its sign. A run may have chosen another than the settings' default."""
        found = (
            run.metric for trial in self._trials for run in trial.runs if run.score is not None
        )
        return str(next(found, self._start.config["best_metric"]))

    @property
    def _sign(self) -> int:
        return sign_of(self._metric)

    def _signed(self, score: float | None) -> float | None:
        return None if score is None else self._sign * score

    def _settings_of(self, trial: Trial) -> str:
        words = " ".join(f"{key}={value}" for key, value in trial.values(self._space).items())
        return words if trial.params else f"{words} (the starting settings)".strip()

    def start(self) -> None:
        ended = sum(each.status != "unfinished" for each in self._trials)
        done = f", of which {ended} are done" if ended else ""
        keys, trials = ", ".join(self._space), counted(self._count, "trial")
        _say(f"Searching {keys} for the best {self._metric} in {self._folder}: {trials}{done}.")

    def progress(self, ended: Sequence[Trial]) -> None:
        for trial in ended:
            earlier = self._trials[: trial.number + 1]
            best = max((each.score for each in earlier if each.score is not None), default=None)
            outcome = number(self._signed(trial.score)) or trial.status
            pieces = [f"[{trial.number + 1}/{self._count}] trial {trial.number}: {outcome}"]
            pieces += [] if best is None else [f"best {number(self._signed(best))}"]
            _say(" | ".join(filter(None, [*pieces, self._settings_of(trial), trial.error])))
        write_atomically(self._folder / TABLE, to_csv(self._records(None)))
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_PAGES:
            self._write_page(f"Unfinished: {len(self._trials)} of {self._count} trials.", None)

    def confirming(self, trials: Sequence[Trial]) -> None:
        others = counted(len(trials) - 1, "leading trial")
        seeds = counted(len(trials[0].seeds), "new seed")
        _say(f"Running the starting settings and {others} on {seeds}.")

    def confirmed(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            _say(f"trial {trial.number}: {self._outcome(trial)} | {self._settings_of(trial)}")

    def _outcome(self, confirmed: Trial) -> str:
        scores = scores_of(confirmed)
        failures = sum(run.result.status == "failed" for run in confirmed.runs)
        if not scores:
            return f"failed: {confirmed.error}"
        return describe(scores, self._sign) + (f", {failures} failed" if failures else "")

    def finish(
        self, confirmation: Confirmation | None, winner: Trial | None, tuned: Router | None
    ) -> None:
        """`tuned` has the winner's settings."""
        if confirmation:
            verdict = confirmation.verdict(self._sign)
        else:
            verdict = (
                f"Trial {winner and winner.number} had the best score. It was not run on new seeds,"
                " so that score is too high, and whether tuning helped is not known."
            )
        verdict += "".join(self._about_other_tasks())
        files = [TABLE, PAGE]
        if winner and tuned:
            settings = tuned.stored_settings()
            keys = tuned.given | {name.replace(".", "_") for name in self._space}
            own = {key: value for key, value in settings.items() if key in keys - {"seed"}}
            text = dump_yaml(nest_by_name(own, tuned.schema.options))
            lines = (
                verdict,
                f"Give this file as config_file to {tuned.owner.__name__}'s command line.",
            )
            heading = "".join(f"# {pages.printable(line)}\n" for line in lines)
            write_atomically(self._folder / BEST_SETTINGS, (heading + text).encode())
            files.insert(0, BEST_SETTINGS)
        write_atomically(self._folder / TABLE, to_csv(self._records(confirmation)))
        self._write_page(verdict, confirmation)
        _say(verdict)
        _say(f"Wrote {', '.join(files)} in {self._folder}")
        if BEST_SETTINGS in files:
            argument = join([f"config_file={self._folder / BEST_SETTINGS}"])
            _say(f"To use the result: {program()} {argument}")

    def _about_other_tasks(self) -> Iterator[str]:
        fixed = leaves(self._start.config["eval_env_kwargs"], "env_kwargs.")
        for key in self._space:
            if key.startswith("env_kwargs.") and key not in fixed:
                yield (
                    f" Each was scored on its own {key}, which may make the task easier. To score"
                    f" all on one task, set eval_{key}."
                )

    def _records(self, confirmation: Confirmation | None) -> list[dict[str, Any]]:
        confirmed = {x.number: scores_of(x) for x in confirmation.trials} if confirmation else {}
        records = []
        for trial in self._trials:
            scores = [self._sign * each for each in confirmed.get(trial.number, ())]
            low, high = interval(scores) or (None, None)
            results, values = [run.result for run in trial.runs], trial.values(self._space)
            records.append(
                {"trial": trial.number, "status": trial.status, "score": self._signed(trial.score)}
                | {key: values.get(key) for key in self._space}
                | {
                    "confirmed": fmean(scores) if scores else None,
                    "confirmed_low": low,
                    "confirmed_high": high,
                    "seeds": " ".join(map(str, trial.seeds)),
                    "frames": sum(each.frames for each in results),
                    "seconds": sum(each.summary.get("time/seconds", 0) for each in results),
                    "folders": " ".join(each.folder.name for each in results),
                    "error": trial.error,
                }
            )
        return records

    def _write_page(self, verdict: str, confirmation: Confirmation | None) -> None:
        metric, space, element = self._metric.lstrip("-"), self._space, pages.element
        parts = [element("p", pages.printable(verdict))]
        if confirmation:
            rows = [
                (
                    x.number,
                    number(self._signed(self._trials[x.number].score)),
                    self._outcome(x),
                    self._settings_of(x),
                )
                for x in confirmation.trials
            ]
            header = "trial", "in the search", "on new seeds", "settings"
            parts += [element("h2", "The result"), pages.table(header, rows)]
        shares = sampling.importances(self._trials, space)
        with plotting.new_figure(1, 1) as figure:
            figures.draw_search(figure, self._trials, space, shares, metric, self._sign)
            picture = pages.picture(plotting.render(figure), f"{metric} by trial, and by each key")
        parts += [element("h2", "Scores"), picture, element("h2", "The importance of each key")]
        if shares:
            parts.append(
                pages.table(("key", "importance"), [(k, f"{x:.0%}") for k, x in shares.items()])
            )
        else:
            parts.append(element("p", "It needs five trials, with different scores."))
        listed = [
            (
                x["trial"],
                number(x["score"]) or x["status"],
                *("" if x[k] is None else x[k] for k in space),
                x["folders"],
                x["error"],
            )
            for x in self._records(None)
        ]
        parts += [
            element("h2", "Trials"),
            pages.table(("trial", "score", *space, "runs", ""), listed),
        ]
        title = f"A search for the best {metric} on {self._start.stored_settings()['env']}"
        page = pages.page(pages.printable(title), *parts, element("p", _METHOD))
        write_atomically(self._folder / PAGE, page)
        self._drawn_at = time.monotonic()
