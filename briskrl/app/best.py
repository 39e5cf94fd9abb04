"""Whether the score of a resumed run's `best.pt` can be compared with the scores to come."""

from pathlib import Path

from briskrl.app.routing import Config
from briskrl.errors import UserError, notify
from briskrl.storage.checkpoints import read_checkpoint
from briskrl.storage.files import write_atomically
from briskrl.storage.folder import BEST

_WHAT_A_PASS_MEASURES = (
    "eval_episodes",
    "eval_seeds",
    "eval_steps",
    "eval_deterministic",
    "eval_env_kwargs",
    "self_play_eval_opponents",
)


def best_so_far(folder: Path, settings: Config, goes_on: bool) -> float | None:
    """Return the score of `best.pt`, which may be newer than the newest checkpoint.

    If the score is now measured otherwise, there is none, and a run that goes on keeps a copy.
    """
    path = folder / BEST
    try:
        state = read_checkpoint(path)
    except UserError:
        return None
    keys = ["best_metric"]
    if settings["best_metric"].lstrip("-").startswith("eval/"):
        keys += _WHAT_A_PASS_MEASURES
    if settings["best_metric"].count("/") > 1:
        keys.append("eval_suites")
    then = state["settings"]
    changed = [key for key in keys if key in then and then[key] != settings[key]]
    if not changed:
        best: float | None = state["best"]
        return best
    if goes_on:
        kept = path.with_name(f"best-{state['frames']}.pt")
        write_atomically(kept, path.read_bytes())
        notify(f"{changed[0]} has changed, so {BEST} starts afresh. The old one is {kept.name}.")
    return None
