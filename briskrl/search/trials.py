"""A search's trials. `search.json` says what each is, and its runs' folders say how it went."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from briskrl.app.code import changed_code, listed
from briskrl.app.provenance import describe_trainer
from briskrl.app.routing import Router
from briskrl.app.trial import Curve, final_score, first_half, score_of
from briskrl.errors import UserError
from briskrl.reporting.result import sign_of
from briskrl.search.space import Params, Space
from briskrl.settings.inherit import changes_between
from briskrl.settings.layers import nest_by_name
from briskrl.state import State
from briskrl.storage.files import write_atomically
from briskrl.studies.results import Result

RECORD = "search.json"


class TrialRun:
    """One seed of a trial. Its scores are negated if lower is better."""

    def __init__(self, folder: Path, seed: int, budget: int | None) -> None:
        self.folder, self.seed, self.result = folder, seed, Result.read(folder)
        self.metric = str(self.result.settings.get("best_metric", ""))
        sign = sign_of(self.metric)
        frames, values = self.result.curve(self.metric.lstrip("-")).tolist()
        curve: Curve = [(x, sign * y) for x, y in zip(frames, values, strict=True)]
        ends = (n + 1 for n, (frames, _) in enumerate(curve) if budget and frames >= budget)
        curve = curve[: next(ends, None)]
        half = first_half(curve, budget) if budget else []
        self.halfway = score_of(half) if half else None
        self.score = final_score(curve, self.result.frames, budget) if curve else None
        # A higher return is what breaking a limit buys. A paused run may yet meet it.
        is_over = self.result.status == "finished"
        self.broken_limits = str(self.result.summary.get("broken_limits", "")) if is_over else ""
        if self.broken_limits:
            self.score = None
        self._is_stopped_halfway = len(half) == len(curve) and self.result.status == "stopped"

    def is_paused(self, below: float | None) -> bool:
        """Whether the search has stopped it, and not a callback of the user's."""
        return self._is_stopped_halfway and below is not None and (self.halfway or 0) < below


@dataclass
class Trial:
    """Some settings, on some seeds.

    Attributes:
        params: empty for the starting settings.
        budget: its `num_frames`. If the user extends one of its runs, the rest does not count.
        pause_below: the score that it needs halfway.
    """

    number: int
    params: Params
    seeds: list[int]
    budget: int | None
    pause_below: float | None = None
    runs: list[TrialRun] = field(default_factory=list)

    def read(self, parent: Path) -> None:
        self.runs = [
            TrialRun(parent / f"trial-{self.number}-seed-{x}", x, self.budget) for x in self.seeds
        ]

    @property
    def paused(self) -> list[TrialRun]:
        return [run for run in self.runs if run.is_paused(self.pause_below)]

    @property
    def status(self) -> str:
        if not all(run.result.has_ended for run in self.runs):
            return "unfinished"
        if any(run.result.status == "failed" or run.score is None for run in self.runs):
            return "failed"
        return "paused" if self.paused else "finished"

    @property
    def score(self) -> float | None:
        scores = [run.score for run in self.runs if run.score is not None]
        return fmean(scores) if self.status == "finished" else None

    @property
    def error(self) -> str:
        return next(filter(None, (run.result.error or run.broken_limits for run in self.runs)), "")

    def values(self, space: Space) -> Params:
        return self.params or {key: x.own for key, x in space.items() if x.own is not None}


class Record:
    """What a search is, and the trials that it has begun."""

    def __init__(self, folder: Path, start: Router, space: Space, seeds: int | list[int]) -> None:
        self._path, options = folder / RECORD, start.schema.options
        inert = {key for key, each in options.items() if each.inert}
        given = {k: x for k, x in start.stored_settings().items() if k in start.given - inert}
        provenance = describe_trainer(start)
        about = {
            **nest_by_name(given, options),
            "hydra.sweeper.params": {key: str(each.distribution) for key, each in space.items()},
            "hydra.sweeper.seeds": seeds,
        }
        code = {key: provenance[key] for key in ("code", "versions")}
        self._identity: State = json.loads(json.dumps({"about": about, **code}))
        self.trials: list[Trial] = []
        if self._path.exists():
            self._load(start.config["resume_ignore"])

    def _load(self, ignored: list[str]) -> None:
        try:
            saved = json.loads(self._path.read_bytes())
            trials = [Trial(**each) for each in saved["trials"]]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self._path} is damaged. Give another log_dir.") from None
        for trial in trials:
            trial.read(self._path.parent)
        if not any(run.result.frames for trial in trials for run in trial.runs):
            return  # nothing was trained, so the user may have mended anything
        before, now = saved["about"], self._identity["about"]
        changes = [f"{key}: {x}" for key, x in changes_between(before, now, ignored).items()]
        if "code" not in ignored and (code := changed_code(saved, self._identity)):
            changes.append(f"the code of {listed(code)}")
        if changes:
            lines = "".join(f"\n  {each.replace(' in the run,', ' before,')}" for each in changes)
            raise UserError(
                f"{self._path.parent} holds a search that differs in:{lines}\nGive another log_dir."
                " If a change does not matter, name it in resume_ignore=[...]."
            )
        self.trials = trials

    def add(self, trials: list[Trial]) -> None:
        self.trials += trials
        kept = ("number", "params", "seeds", "budget", "pause_below")
        listing = [{key: getattr(each, key) for key in kept} for each in self.trials]
        write_atomically(
            self._path, json.dumps(self._identity | {"trials": listing}, indent=1).encode()
        )
        for trial in trials:
            trial.read(self._path.parent)
