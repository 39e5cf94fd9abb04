"""Open a run, and leave its folder in order however it ends."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from briskrl.app.ranks import own_folder
from briskrl.app.routing import Router
from briskrl.app.run import Run
from briskrl.app.signals import Signals
from briskrl.callbacks import Callbacks
from briskrl.cores import shared_among
from briskrl.distributed import joining, ranks_on_this_machine
from briskrl.errors import Interrupted, UserError, did_you_mean, notify
from briskrl.imports import instantiate
from briskrl.settings import hydra_job
from briskrl.settings.inherit import refuse_changes
from briskrl.settings.layers import interpolate, merge, nest
from briskrl.settings.options import Option
from briskrl.settings.yaml_files import dump_yaml, plain, read_yaml
from briskrl.storage.files import write_atomically
from briskrl.storage.folder import (
    CHECKPOINT,
    CONFIG,
    ERROR,
    checkpoints_in,
    claim_new,
    read_summary,
)


@contextmanager
def open_run(router: Router, options: Mapping[str, Option]) -> Iterator[Run]:
    """Lock the run's folder and yield the run, which is `finished` if there is nothing to do."""
    config = router.config
    settings = plain({k: v for k, v in config.items() if k not in ("log_dir", "config_file")})

    def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
        return nest({options[key].name if key in options else key: flat[key] for key in flat})

    callbacks = Callbacks(instantiate(config["callbacks"]))
    with ExitStack() as stack:
        group = stack.enter_context(joining(config))
        config["log_dir"] = _folder_for(config["log_dir"], config["mode"])
        router._routes = router.replace(log_dir=config["log_dir"])._routes
        fixed = {k: v for k, v in settings.items() if k not in options or not options[k].free}
        folder = stack.enter_context(own_folder(router, group, fixed))
        stack.enter_context(
            shared_among(hydra_job.jobs_on_this_machine() * ranks_on_this_machine())
        )
        run = Run(folder, settings, callbacks, stack.enter_context(Signals()), group)
        free = [each.name for each in options.values() if each.free] + config["resume_ignore"]
        # A key that the run's release did not have yet was at its default.
        defaults = {key: each.default for key, each in options.items() if key in settings}
        if folder.resume:
            state = folder.resume[1]
            saved = nested(defaults | state["settings"])
            refuse_changes(folder.path, saved, nested(settings), free)
            run.take_counters(state)
        elif config["mode"] == "train":
            folder.check_can_start()
            if folder.holds_progress():
                saved = merge(nested(defaults), interpolate(read_yaml(folder.path / CONFIG)))
                refuse_changes(folder.path, saved, nested(settings), free)
        if run.finished:
            folder.write_summary(run.summary("finished"))
            notify(
                f"{folder.path} finished at {run.frames:,} frames. A larger num_frames extends it."
            )
            yield run
            return
        write_atomically(folder.path / CONFIG, dump_yaml(nested(settings)).encode())
        (folder.path / ERROR).unlink(missing_ok=True)
        if read_summary(folder.path):  # as it must read if this process is killed
            folder.write_summary(run.summary("interrupted"))
        with ExitStack() as run.resources, _concluding(run, router):
            yield run


def _folder_for(log_dir: Path | None, mode: str) -> Path:
    if log_dir is None:
        return hydra_job.new_folder()
    is_training_run = checkpoints_in(log_dir) or (log_dir / "best.pt").exists()
    return claim_new(log_dir / "eval") if mode == "eval" and is_training_run else log_dir


@contextmanager
def _concluding(run: Run, router: Router) -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        if run.roll_back():
            router.call("save_checkpoint", run=run, path=run.log_dir / CHECKPOINT)
        if checkpoints_in(run.log_dir) and not run.rank:
            stop.folder = run.log_dir
            notify(f"interrupted, and saved at {run.frames:,} frames in {run.log_dir}.")
        _conclude(run, "interrupted")
        raise
    except BaseException as error:
        text = f"{error}\n" if isinstance(error, UserError) else traceback.format_exc()
        with suppress(Exception):  # a full disk, say, must not hide the first cause
            write_atomically(run.log_dir / ERROR, text.encode())
        with suppress(Exception):
            _conclude(run, "failed")
        if isinstance(error, SystemExit):  # it would end a whole sweep, perhaps with status 0
            raise UserError(f"Something called exit() during the run.\n{text}") from error
        raise
    metric = run.settings["best_metric"]
    if run.frames and run.best is None and (metric != "eval/return" or run.eval_envs):
        hint = did_you_mean(metric.lstrip("-"), run.latest)
        notify(f"best_metric={metric} was never reported, so there is no best.pt.{hint}")
    _conclude(run, "finished")


def _conclude(run: Run, status: str) -> None:
    run.signals.hold()
    summary = run.summary(status)
    with ExitStack() as last:
        for logger in run.loggers:
            last.callback(logger.close, summary)
        last.callback(run.folder.write_summary, summary)
        if run.started:
            run.callbacks.fire("on_end", run, summary)
