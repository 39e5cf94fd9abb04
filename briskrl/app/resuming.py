"""Whether a job may go on with what its folder holds, and how far that had come."""

from briskrl.app.best import best_of_lost_attempt, best_so_far
from briskrl.app.code import changed_code, edited_code, listed
from briskrl.app.limits import Limits
from briskrl.app.own_settings import continued_checkpoint, refuse_other_settings, stored_run
from briskrl.app.progress import Pending, Progress
from briskrl.app.routing import Config, Router
from briskrl.errors import UserError, notify
from briskrl.settings import hydra_job
from briskrl.state import State
from briskrl.storage.folder import ENDED, RunFolder, has_trained


def refuse_another_run(folder: RunFolder, settings: Config, router: Router) -> None:
    """Raise if the folder holds a result that is gone, or a run with other settings."""
    schema = router.schema
    if folder.resume:
        refuse_other_settings(stored_run(schema, folder.resume), settings, schema)
    elif settings["mode"] == "train":
        folder.check_can_start()
        earlier = continued_checkpoint(folder.path, router.checkpoints)
        if earlier and has_trained(folder.path):
            refuse_other_settings(stored_run(schema, earlier), settings, schema)


def progress_so_far(
    folder: RunFolder, settings: Config, provenance: State, limits: Limits
) -> Progress:
    progress = Progress(
        settings["num_frames"], settings["best_metric"], settings["stop_at"], limits=limits
    )
    if not folder.resume:
        if settings["mode"] == "train":
            progress.best = best_of_lost_attempt(folder.path, settings, provenance)
        return progress
    state = folder.resume.state
    progress.frames = progress.previous_frames = state["frames"]
    progress.stopped = state["stopped"] and _stays_stopped(state, settings)
    progress.has_reached_goal = progress.stopped and state["has_reached_goal"]
    if state["pending"]:
        progress.pending = Pending(**state["pending"])
        progress.previous_frames = progress.pending.previous_frames
    goes_on = not progress.finished or progress.pending is not None
    record = None if "code" in settings["resume_ignore"] else provenance
    if record:
        _check_code(folder, state, record, goes_on)
    progress.best = best_so_far(folder.path, settings, record, goes_on)
    return progress


def _stays_stopped(state: State, settings: Config) -> bool:
    """A run that `run.stop` has ended goes on, but a grid that is repeated leaves it alone."""
    changed = {key for key in settings if state["settings"].get(key) != settings[key]}
    if changed & {"num_frames", "stop_at"}:
        return False
    if state["has_reached_goal"] or state["pending"]:
        return True
    return hydra_job.is_grid_job() and "callbacks" not in changed


def _check_code(folder: RunFolder, state: State, provenance: State, goes_on: bool) -> None:
    """A result is never passed off as that of other code."""
    if not (changed := changed_code(state["provenance"], provenance)):
        return
    if not goes_on:
        raise UserError(
            f"{folder.path} finished with other code for: {listed(changed)}. Its result is not this"
            " code's, and is kept. Give another log_dir; or if the change does not matter, add"
            " resume_ignore=[code]."
        )
    notify(f"the run in {folder.path} began with other code for: {listed(changed)}.")
    if state["summary"]["status"] in ENDED and edited_code(state["provenance"], provenance):
        folder.keep_newest()
