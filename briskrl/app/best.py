"""Whether the score of a resumed run's `best.pt` can be compared with the scores to come."""

from pathlib import Path

from briskrl.app.routing import Config
from briskrl.config import OPTIONS
from briskrl.errors import UserError, notify
from briskrl.storage.checkpoints import read_checkpoint
from briskrl.storage.files import write_atomically
from briskrl.storage.folder import BEST

# Every key of evaluation may change a pass's score, but for these two.
_OF_THE_SCORE = {key for key in OPTIONS if "eval_" in key} - {"eval_interval", "eval_num_envs"}


def _measured_by(settings: Config) -> Config:
    """Return the settings that give `best_metric` its meaning."""
    measure = {"best_metric": settings["best_metric"]}
    section, _, name = settings["best_metric"].lstrip("-").partition("/")
    if section == "eval":
        measure |= {key: value for key, value in settings.items() if key in _OF_THE_SCORE}
        # In `eval/SUITE/return`, only that suite counts.
        measure["eval_suites"] = settings["eval_suites"].get(name.partition("/")[0])
    return measure


def best_so_far(folder: Path, settings: Config, goes_on: bool) -> float | None:
    """Return the score of `best.pt`, which may be newer than the newest checkpoint.

    If the score is now measured otherwise, there is none, and a run that goes on keeps a copy.
    """
    path = folder / BEST
    try:
        state = read_checkpoint(path)
    except UserError:
        return None
    then, now = _measured_by({**settings, **state["settings"]}), _measured_by(settings)
    changed = [key for key in now if then.get(key) != now[key]]
    if not changed:
        best: float | None = state["best"]
        return best
    if goes_on:
        kept = path.with_name(f"best-{state['frames']}.pt")
        write_atomically(kept, path.read_bytes())
        notify(f"{changed[0]} has changed, so {BEST} starts afresh. The old one is {kept.name}.")
    return None
