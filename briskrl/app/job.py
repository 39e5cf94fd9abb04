"""What exists of a run before any part is built: its folder, its process and its counters."""

import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from briskrl.app.code import checks_for
from briskrl.app.intervals import with_intervals
from briskrl.app.limits import Limits
from briskrl.app.metrics import Reports
from briskrl.app.progress import Progress
from briskrl.app.provenance import describe_trainer
from briskrl.app.ranks import open_folder
from briskrl.app.resuming import progress_so_far, refuse_another_run
from briskrl.app.room import will_make_room, with_room
from briskrl.app.routing import Config, Router
from briskrl.app.signals import Signals
from briskrl.backends.checks import Checks
from briskrl.cores import shared_among
from briskrl.credentials import hide
from briskrl.curricula.buffer_file import NAME as BUFFER_FILE
from briskrl.distributed import ProcessGroup, joining, ranks_on_this_machine
from briskrl.errors import Interrupted, Mismatch, UserError, forget_notices, notify
from briskrl.reporting.report import ReportWriter
from briskrl.settings import hydra_job
from briskrl.settings.layers import nest_by_name
from briskrl.settings.resume_command import mark_saved
from briskrl.settings.yaml_files import dump_yaml
from briskrl.spaces.sets import Room
from briskrl.state import State
from briskrl.storage.files import write_atomically
from briskrl.storage.folder import (
    BEST,
    CONFIG,
    ENDED,
    ERROR,
    REPORT,
    RunFolder,
    Summary,
    checkpoints_in,
    claim_new,
    read_summary,
)
from briskrl.storage.verdict import read_verdict

_WAYS_ON = {
    "finished": "A larger num_frames extends it.",
    "stopped": "To continue it, run it alone, with that log_dir.",
}


@dataclass(frozen=True)
class Process:
    """What belongs to this process: its rank, its signal handlers, and what it must close."""

    group: ProcessGroup
    signals: Signals
    resources: ExitStack  # closes the environments, and restores threads and generators


@dataclass(frozen=True)
class Job:
    router: Router  # with the folder that was claimed, and under torchrun this rank's seed
    settings: Config  # as config.yaml and the checkpoints store them, without secrets
    folder: RunFolder
    shared_folder: Path  # `log_dir`, also on a rank whose own folder is a scratch one
    process: Process
    progress: Progress
    reports: Reports
    provenance: State  # it is completed once the parts are built
    checks: Checks
    has_work: bool = True  # false for a finished run whose folder is complete

    @property
    def config(self) -> Config:
        return self.router.config

    @property
    def _used_settings(self) -> Config:
        return {key: x for key, x in self.settings.items() if key not in self.provenance["unused"]}

    @property
    def settings_in_effect(self) -> Config:
        """With the defaults of the trainer's own options, and what its hooks have passed on."""
        return {**self._used_settings, **self.provenance["defaults"], **self.provenance["passed"]}

    def write_config(self) -> None:
        """Write `config.yaml`, without the keys that had no effect."""
        text = dump_yaml(nest_by_name(self._used_settings, self.router.schema.options))
        write_atomically(self.folder.path / CONFIG, text.encode())

    @contextmanager
    def recording_failure(
        self,
        on_end: Callable[[Summary], None] | None = None,
        save: Callable[[BaseException], None] | None = None,
    ) -> Iterator[None]:
        """The one way in which a run ends early: it is saved, and its folder and loggers say so."""
        try:
            yield
        except BaseException as error:
            with self.process.signals.saving():
                if isinstance(error, Mismatch) and self.folder.resume:
                    self.folder.write_summary(self.folder.resume.state["summary"])
                    raise
                cause = self._cause_of(error)
                goes_on = will_make_room(cause, self.folder.path, self.process.group.size)
                status = "interrupted" if goes_on or isinstance(cause, Interrupted) else "failed"
                if save:
                    self._save_on_the_way_out(save, cause)
            is_saved = self.folder.saved_frames is not None and self.process.group.rank == 0
            if is_saved and not goes_on:
                mark_saved(cause, self.folder.path)
                notify(
                    f"{status}, and saved at {self.folder.saved_frames:,} frames. To resume, run it"
                    f" again with log_dir={self.folder.path}"
                )
            # A full disk or a closed terminal, say, must not hide the first cause.
            if status == "failed":
                self._record(error)
            try:
                self.conclude(status, on_end)
            except Exception as later:
                if type(later) is not type(error):
                    notify(f"ending the run failed too: {type(later).__name__}: {later}")
            if cause is error:
                raise
            raise cause from error

    def _record(self, error: BaseException) -> None:
        text = f"{error}\n" if isinstance(error, UserError) else traceback.format_exc()
        with suppress(Exception):
            write_atomically(self.folder.path / ERROR, hide(text).encode(errors="replace"))

    def _cause_of(self, error: BaseException) -> BaseException:
        if isinstance(error, Interrupted):
            return error
        # A simulator may get the signal too, or raise its own exception in place of ours.
        if self.process.signals.received or isinstance(error, KeyboardInterrupt):
            return Interrupted(self.process.signals.received or signal.SIGINT)
        if isinstance(error, SystemExit):  # it would end a whole sweep, perhaps with status 0
            return UserError(f"Something called exit() during the run.\n{traceback.format_exc()}")
        return error

    def _save_on_the_way_out(
        self, save: Callable[[BaseException], None], cause: BaseException
    ) -> None:
        try:
            save(cause)
        except Exception as error:
            notify(f"the latest update could not be saved: {error}", any_rank=True)

    def conclude(self, status: str, on_end: Callable[[Summary], None] | None) -> None:
        """Call `on_end`, write the summary, and close the loggers, whichever of them raises."""
        self.process.signals.hold()
        summary = self.reports.summary(status)
        with ExitStack() as afterwards:
            # In reverse: the page, then the summary that says that all is written, then wandb.
            pages = [each for each in self.reports.loggers if isinstance(each, ReportWriter)]
            for logger in self.reports.loggers:
                if logger not in pages:
                    afterwards.callback(logger.close, summary)
            afterwards.callback(self.folder.write_summary, summary)
            for page in pages:
                afterwards.callback(page.close, summary)
            try:
                if on_end:
                    on_end(summary)
            except BaseException as error:
                if status in ENDED:  # so that repeating the command calls it again
                    self._record(error)
                    mark_saved(error, self.folder.path)
                raise


@contextmanager
def open_job(router: Router) -> Iterator[Job]:
    """Join any other ranks and lock the folder."""
    config = router.config
    forget_notices()
    settings = router.stored_settings()
    router = with_intervals(router)
    with ExitStack() as stack:
        group = stack.enter_context(router.build(joining))
        router = router.replace(log_dir=_folder_for(config["log_dir"], config["mode"]))
        shared_folder = router.config["log_dir"]
        router, folder = stack.enter_context(open_folder(router, group, settings))
        if folder.resume:
            router = with_room(router, Room(folder.resume.state["layout"]["capacities"]))
        trainers = hydra_job.jobs_on_this_machine() * ranks_on_this_machine()
        stack.enter_context(shared_among(trainers))
        process = Process(group, stack.enter_context(Signals()), resources=stack)

        provenance = describe_trainer(router)
        refuse_another_run(folder, settings, router)
        progress = progress_so_far(folder, settings, provenance, Limits(router.method.limits()))
        latest = folder.resume.state["summary"] if folder.resume else {"backend": "torch"}
        reports = Reports(progress, latest | {"log_dir": str(folder.path)})
        has_work = not (progress.finished and group.gather(_is_complete(folder.path, config))[0])
        if config["cluster"] is not None and has_work:
            from briskrl.cluster.connection import connected  # Dask is an extra

            cluster = stack.enter_context(connected(config["cluster"], config["env_timeout"]))
            router = router.replace(cluster=cluster)
        job = Job(
            router=router,
            settings=settings,
            folder=folder,
            shared_folder=shared_folder,
            process=process,
            progress=progress,
            reports=reports,
            provenance=provenance,
            checks=checks_for(router.owner, provenance["code"]),
            has_work=has_work,
        )
        if not has_work:
            reports.verdict = read_verdict(folder.path)
            folder.write_summary(reports.summary(progress.ending))
            way = _WAYS_ON[progress.ending]
            notify(f"{folder.path} {progress.ending} at {progress.frames:,} frames. {way}")
        else:
            # It is written now for a run that fails to build, and again by `build_training`, which
            # knows the unused keys. A continued run keeps its old file until it has been accepted.
            if not (folder.resume and (folder.path / CONFIG).exists()):
                job.write_config()
            (folder.path / ERROR).unlink(missing_ok=True)
            if read_summary(folder.path):  # in case this process is killed
                folder.write_summary(reports.summary("interrupted"))
        yield job
        if process.signals.received:  # too late to stop this run, but a sweep must not go on
            raise Interrupted(process.signals.received)


def _is_complete(folder: Path, config: Config) -> bool:
    """Whether a finished run has left all that follows its last checkpoint."""
    expected = {REPORT: config["html_report"], BUFFER_FILE: config["failure_buffer_size"]}
    has_files = all((folder / name).exists() for name in expected if expected[name])
    return (
        has_files and not (folder / ERROR).exists() and read_summary(folder).get("status") in ENDED
    )


def _folder_for(log_dir: Path | None, mode: str) -> Path:
    if log_dir is None:
        return hydra_job.new_folder()
    is_training_run = checkpoints_in(log_dir) or (log_dir / BEST).exists()
    return claim_new(log_dir / mode) if mode != "train" and is_training_run else log_dir
