"""Whether the score of a resumed run's `best.pt` can be compared with the scores to come."""

import re
from pathlib import Path

from briskrl.app.code import edited_code
from briskrl.app.progress import Best
from briskrl.app.routing import Config
from briskrl.app.schema import OPTIONS
from briskrl.errors import UserError, notify
from briskrl.settings.options import SCORE
from briskrl.state import State
from briskrl.storage.checkpoints import digest_of, read_checkpoint
from briskrl.storage.files import unused_name, write_atomically
from briskrl.storage.folder import BEST, SET_ASIDE

_OF_THE_SCORE = {key for key, each in OPTIONS.items() if SCORE in each.shapes}


def _measured_by(settings: Config) -> Config:
    """Return the settings that give `best_metric` its meaning."""
    measure = {key: settings[key] for key in ("best_metric", "constraints")}
    section, _, name = settings["best_metric"].lstrip("-").partition("/")
    if section == "eval":
        measure |= {key: value for key, value in settings.items() if key in _OF_THE_SCORE}
        # In `eval/SUITE/return`, only that suite counts.
        measure["eval_suites"] = settings["eval_suites"].get(name.partition("/")[0])
    return measure


def best_so_far(folder: Path, settings: Config, record: State | None, goes_on: bool) -> Best:
    """Return the score of `best.pt`, which may be newer than the newest checkpoint.

    If the score would now be another, there is none, and a run that goes on keeps a copy.

    Args:
        record: the present provenance, unless a change of code is said not to matter.
    """
    path = folder / BEST
    try:
        state = read_checkpoint(path)
    except UserError:
        return Best()
    then, now = _measured_by({**settings, **state["settings"]}), _measured_by(settings)
    changed = [key for key in now if then.get(key) != now[key]]
    if record is not None:
        changed += [f"the code of {name}" for name in edited_code(state["provenance"], record)]
    if not changed:
        return Best(state["best"], state["best_excess"])
    if goes_on:
        set_best_aside(folder, state["frames"], f"{changed[0]} has changed")
    return Best()


def set_best_aside(folder: Path, frames: int, reason: str) -> None:
    path, kept = folder / BEST, folder / f"best-{frames}.pt"
    if not (kept.exists() and digest_of(kept) == digest_of(path)):
        write_atomically(kept := unused_name(kept), path.read_bytes())
    notify(f"{reason}, so {BEST} starts afresh. The old one is {kept.name}.")


def set_aside(folder: Path) -> list[Path]:
    """Return what `set_best_aside` has kept, the latest first."""
    found = [each for each in folder.glob("best-*.pt") if re.fullmatch(SET_ASIDE, each.name)]
    return sorted(found, key=lambda each: -int(each.stem.split("-")[1]))


def has_same_settings(state: State, settings: Config) -> bool:
    """Whether a checkpoint is of the same experiment. Free keys and exempted ones may differ."""
    exempt = {each.partition(".")[0] for each in settings["resume_ignore"]}
    return all(
        repr(state["settings"].get(key, value)) == repr(value)
        for key, value in settings.items()
        if not (key in exempt or (key in OPTIONS and OPTIONS[key].free))
    )


def best_of_lost_attempt(folder: Path, settings: Config, record: State) -> Best:
    """Return the score that an attempt without a checkpoint reached, if this one repeats it."""
    try:
        state = read_checkpoint(folder / BEST)
    except UserError:
        return Best()
    if not state["frames"]:
        return Best()
    if has_same_settings(state, settings):
        return best_so_far(folder, settings, record, goes_on=True)
    set_best_aside(folder, state["frames"], "the settings have changed")
    return Best()
