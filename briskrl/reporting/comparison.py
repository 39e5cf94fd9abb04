"""Group runs by the settings that differ, and summarise each group over its seeds."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from briskrl.errors import UserError, did_you_mean
from briskrl.fingerprints import BUILT_IN_CODE, REGISTRATION, digest
from briskrl.migrations import migrate_settings, unknown_provenance
from briskrl.settings.layers import leaves
from briskrl.settings.presets import choices_of, read_preset
from briskrl.settings.yaml_files import read_yaml
from briskrl.state import State
from briskrl.storage.folder import (
    CONFIG,
    ERROR,
    METRICS,
    Row,
    is_run_folder,
    read_provenance,
    read_rows,
    read_summary,
)

# Settings that tell runs apart without making them different experiments.
_LABELS = {"seed", "name", "group", "wandb", "use_wandb", "tensorboard", "html_report", "render"}
_LABELS |= {"log_interval", "save_interval", "save_minutes", "keep_checkpoints", "resume_ignore"}
_RESAMPLES, _POINTS = 2000, 100


def _interquartile_mean(values: np.ndarray) -> np.ndarray:
    """As SciPy's `trim_mean`, which is slow to import, and slow on thousands of short rows."""
    count = values.shape[-1]
    middle = np.sort(values, axis=-1)[..., count // 4 : count - count // 4]
    return np.where(np.isnan(values).any(axis=-1), np.nan, middle.mean(axis=-1))


Statistic = Callable[[np.ndarray], np.ndarray]  # over the last axis
STATISTICS: dict[str, Statistic] = {
    "mean": lambda values: values.mean(axis=-1),
    "IQM": _interquartile_mean,
}


@dataclass
class Result:
    """One run, as its folder has it."""

    folder: Path
    settings: dict[str, object]
    rows: list[Row]
    status: str  # finished, unfinished, failed or unreadable
    detail: str
    provenance: State = field(default_factory=unknown_provenance)

    @classmethod
    def read(cls, folder: Path, defaults: Mapping[str, object]) -> "Result":
        rows, status = read_rows(folder / METRICS), read_summary(folder).get("status")
        status = status if status in ("finished", "failed") else "unfinished"
        detail = f"at {rows[-1]['frames'] if rows else 0:,} frames"
        if status == "failed" and (folder / ERROR).exists():
            lines = (folder / ERROR).read_text(errors="replace").strip().splitlines()
            detail += "".join(f": {line}" for line in lines[-1:])
        try:
            settings = leaves(read_yaml(folder / CONFIG))  # unresolved: it may be anyone's
        except UserError as error:
            if status == "failed":
                return cls(folder, {}, [], status, detail)
            return cls(folder, {}, [], "unreadable", f"because: {error}")
        settings, record = migrate_settings(settings, read_provenance(folder))
        settings = {**defaults, **settings, **leaves(record["defaults"])}
        return cls(folder, settings, rows, status, detail, record)

    def uses(self, key: str) -> bool:
        unused = self.provenance["unused"]
        return key.partition(".")[0] not in unused and key.replace(".", "_") not in unused

    @property
    def trainer(self) -> str:
        return str(self.provenance["trainer"] or "Trainer")

    def own_code(self, without: Collection[str]) -> str:
        """Return a digest of the code that has trained it, without these entries."""
        record = self.provenance
        earlier = [each["code"] for each in record["earlier"] if each["changed"]]
        codes = [*earlier, record["code"] or record.get("bytecode", {})]
        return digest([sorted(x for x in code.items() if x[0] not in without) for code in codes])

    @property
    def built_in_code(self) -> tuple[str, str] | None:
        """The version of briskrl, and the digest of the files in it that users edit."""
        record = self.provenance
        return (
            (record["versions"].get("briskrl"), record["code"][BUILT_IN_CODE])
            if record["code"]
            else None
        )

    def curve(self, metric: str, x: str) -> np.ndarray:
        """Return the x and the metric of each report that has it, as (2, reports)."""
        return np.array([(row.get(x, 0), row[metric]) for row in self.rows if metric in row]).T


def find_results(
    folders: Iterable[Path], defaults: Mapping[str, object] | None = None
) -> list[Result]:
    """Read the training runs in or under these folders.

    Args:
        defaults: by dotted name, the values of the keys that an earlier release lacked.
    """
    found: dict[Path, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder.")
        for parent, children, _ in os.walk(folder):
            children[:] = sorted(each for each in children if each not in ("wandb", ".hydra"))
            if is_run_folder(Path(parent)):
                found.setdefault(Path(parent).resolve(), Path(parent))
    results = [Result.read(each, defaults or {}) for each in found.values()]
    results = [each for each in results if each.settings.get("mode", "train") == "train"]
    if not results:
        raise UserError(f"There is no training run in {', '.join(map(str, folders))}.")
    return results


def choose_metric(results: list[Result], wanted: str | None) -> str:
    known = [{key for row in each.rows for key in row} for each in results if each.rows]
    metric = wanted or ("eval/return" if all("eval/return" in k for k in known) else "train/return")
    if not any(metric in keys for keys in known):
        states = "".join(f"\n  {each.folder} is {each.status} {each.detail}" for each in results)
        hint = did_you_mean(metric, set().union(*known)) or states
        raise UserError(f"No run has reported {metric}.{hint}")
    return metric


def interval(values: np.ndarray, statistic: Statistic) -> np.ndarray:
    """Return the statistic over the last axis, and its 95% percentile bootstrap interval."""
    count = values.shape[-1]
    if values.ndim > 1:  # one point at a time, since all resamples of a curve may take gigabytes
        return np.stack([interval(each, statistic) for each in values], axis=-1)
    resampled = values[..., np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))]
    return np.array([statistic(values), *np.quantile(statistic(resampled), [0.025, 0.975], -1)])


@dataclass
class Group:
    """The runs in one row of the table.

    One run counts for each method and seed. Unfinished runs count only if none has finished.

    Attributes:
        methods: by its folder, the label of each run's settings and code.
    """

    label: str
    results: list[Result]
    metric: str
    methods: dict[Path, str]

    def __post_init__(self) -> None:
        usable = [each for each in self.results if each.curve(self.metric, "frames").size]
        finished = [each for each in usable if each.status == "finished"]
        by_seed = {
            (self.methods[each.folder], repr(each.settings.get("seed"))): each
            for each in finished or usable
        }
        self.counted, self.is_partial = list(by_seed.values()), not finished
        kept = {each.folder for each in self.counted}
        self.repeats = [each for each in finished or usable if each.folder not in kept]

    def last(self, x: str = "frames") -> np.ndarray:
        """Return each counted run's last x and last value, as (2, runs)."""
        return np.array([each.curve(self.metric, x)[:, -1] for each in self.counted]).T

    def band(self, x: str, statistic: Statistic) -> np.ndarray:
        """Return the mean x, the statistic and its interval, at equal shares of each run's frames.

        So it ends at the table's figures, though runs differ in speed or length.
        """
        points = []
        for each in self.counted:
            frames, values = each.curve(self.metric, "frames")
            grid = np.linspace(frames[0], frames[-1], _POINTS)
            points.append(
                [np.interp(grid, frames, y) for y in (each.curve(self.metric, x)[0], values)]
            )
        xs, ys = np.transpose(points, (1, 2, 0))
        return np.vstack([xs.mean(axis=-1), interval(ys, statistic)])


def _follows_algorithm(key: str, results: list[Result]) -> bool:
    """Whether a method sets or declares this key, and all runs of each algorithm agree in it."""
    values = {(each.settings.get("algorithm"), repr(each.settings.get(key))) for each in results}
    records = [each.provenance for each in results]
    is_own = any(key in (*each["of_algorithm"], *each["own_options"]) for each in records)
    return (is_own or key in _preset_keys()) and len(values) == len(dict(values))


@cache
def _preset_keys() -> set[str]:
    presets = (read_preset(f"algorithm/{name}").settings for name in choices_of("algorithm"))
    return {key for preset in presets for key in leaves(preset)} - {"algorithm"}


def _method_labels(results: list[Result]) -> dict[Path, str]:
    """Name each run by what tells it from the others: its trainer, its settings, or its code."""
    keys = dict.fromkeys(key for each in results for key in each.settings)
    varied = [
        key
        for key in keys
        if key.partition(".")[0] not in _LABELS
        and len({repr(each.settings.get(key)) for each in results if each.uses(key)}) > 1
    ]
    if "algorithm" in varied:
        varied = [key for key in varied if not _follows_algorithm(key, results)]
    has_trainers = len({each.trainer for each in results}) > 1
    alike: dict[str, list[Result]] = {}
    for each in results:
        words = [f"{key}={each.settings.get(key, 'unset')}" for key in varied if each.uses(key)]
        if has_trainers:
            words.insert(0, each.trainer)
        alike.setdefault(" ".join(words), []).append(each)

    labels = {}
    for label, members in alike.items():
        built_in = {each.built_in_code for each in members if each.built_in_code}
        is_edited = len(built_in) > len(dict(built_in))  # within one version
        without = {BUILT_IN_CODE}
        if not all(each.provenance["code"] for each in members):  # format 1 did not record it
            without.add(REGISTRATION)
        codes = [
            digest(each.own_code(without), is_edited and each.built_in_code)[:6] for each in members
        ]
        envs = [each.provenance["environment"] or "" for each in members]
        for each, code, env in zip(members, codes, envs, strict=True):
            words = [label, env if len(set(envs) - {""}) > 1 else ""]
            words.append(f"code={code}" if len(set(codes)) > 1 else "")
            labels[each.folder] = " ".join(filter(None, words)) or "all runs"
    return labels


def group_results(results: list[Result], metric: str, by: str = "settings") -> list[Group]:
    """Group by "settings" and code; by "folder", the one that holds the run's; or by "name"."""
    results = [each for each in results if each.settings]
    methods = _method_labels(results)
    members: dict[str, list[Result]] = {}
    for each in results:
        labels = {
            "settings": methods[each.folder],
            "folder": str(each.folder.parent),
            "name": str(each.settings.get("name") or each.folder),
        }
        members.setdefault(labels[by], []).append(each)
    return [Group(label, members[label], metric, methods) for label in members]
