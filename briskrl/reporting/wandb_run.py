"""The wandb run of a briskrl run: which one it is, what it holds, and how it ends.

If a sweep agent's trial calls `train` several times, its run gets all their rows, the first call's
config and the last call's summary.
"""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import wandb
import yaml

from briskrl.errors import notify
from briskrl.reporting import wandb_client as client
from briskrl.reporting.wandb_labels import labels
from briskrl.settings import hydra_job
from briskrl.storage.folder import BEST, CONFIG, Summary

_MOST_METADATA_KEYS = 100  # of an artifact


class WandbRun:
    def __init__(
        self, folder: Path, run_id: str, config: Mapping[str, Any], recorded: dict[str, Any]
    ) -> None:
        self._folder, self._config = folder, config
        self._arguments = labels(config, folder)
        self._arguments |= {"id": run_id, "dir": folder, "config": recorded}
        self._run: wandb.Run | None = None
        self._is_borrowed = False

    def open(self) -> None:
        try:
            self._open()
        except client.CORE_IS_GONE:  # since an earlier run in this process
            self._reopen()

    def _open(self) -> None:
        self._mode = client.choose_mode(self._config["wandb_mode"])
        if self._mode == "disabled":
            if not wandb.run:  # a callback may still call `wandb.log`
                self._run = wandb.init(mode="disabled")
            return
        theirs = client.open_run()
        if "WANDB_SWEEP_ID" in os.environ:  # a sweep agent scores only the run that it registered
            self._arguments["id"] = os.environ.get("WANDB_RUN_ID", self._arguments["id"])
            if theirs and theirs.id == self._arguments["id"]:
                self._borrow(theirs)
                return
        # `wandb.log` writes to our run, unless the user's script has one of its own.
        self._arguments["reinit"] = "create_new" if theirs else "return_previous"
        run = self._start()
        if not run.offline:
            notify(f"dashboard at {run.url}")

    def _borrow(self, run: wandb.Run) -> None:
        """Log to a run that the user's script has started, and will finish."""
        self._run, self._is_borrowed = run, True
        run.config.setdefaults(self._arguments["config"])
        run.tags = tuple(dict.fromkeys([*(run.tags or ()), *self._arguments["tags"]]))
        if self._config["name"]:
            run.name = self._config["name"]
        self._arguments |= {"name": run.name, "group": run.group or None, "tags": run.tags}
        self._describe(run)

    def _start(self) -> wandb.Run:
        run = client.start(self._mode, self._arguments)
        self._run, self._is_borrowed = run, False
        if run.offline:  # its parts must reach the server in order
            self._mode = "offline"
        if wandb.run is run:  # a callback may be the first to find that wandb-core has gone
            wandb.log = self.log
        self._describe(run)
        return run

    def _reopen(self) -> wandb.Run:
        """Continue the run with a new wandb-core. Slurm's SIGTERM, for one, ends the old one."""
        client.forget_core()
        try:
            return self._start()
        except Exception:
            self._run = None
            raise

    def _describe(self, run: wandb.Run) -> None:
        # An axis of our own may go back, as it does on a resume. wandb's `step` may not.
        run.define_metric("frames")
        run.define_metric("*", step_metric="frames")
        files = Path(run.dir) / "hydra"  # wandb has a `config.yaml` of its own
        files.mkdir(parents=True, exist_ok=True)
        shutil.copy(self._folder / CONFIG, files)
        (files / "overrides.yaml").write_text(yaml.safe_dump(hydra_job.overrides()))
        for path in files.iterdir():
            run.save(path, base_path=run.dir, policy="now", glob=False)

    def _send(self, action: Callable[[wandb.Run], None]) -> None:
        if not self._run:
            return
        try:
            action(self._run)
        except client.CORE_IS_GONE:
            action(self._reopen())

    def log(
        self, data: dict[str, Any], step: int | None = None, commit: bool | None = None
    ) -> None:
        self._send(lambda run: run.log(data, step, commit))

    def write_video(self, key: str, path: Path, frames: int) -> None:
        self._send(
            lambda run: run.log({"frames": frames, key: wandb.Video(str(path), format="mp4")})
        )

    def close(self, summary: Summary) -> None:
        try:
            if self._config["wandb_save_best"] and (self._folder / BEST).exists():
                self._send(lambda run: self._save_best(run, summary))
        finally:
            self._send(lambda run: self._end(run, summary))

    def _save_best(self, run: wandb.Run, summary: Summary) -> None:
        keys = sorted(summary, key=lambda key: "/" in key)  # `best` and `frames` before metrics
        metadata = {key: summary[key] for key in keys[:_MOST_METADATA_KEYS]}
        artifact = wandb.Artifact(f"best-{run.id}", "model", metadata=metadata)
        for name in (BEST, CONFIG):
            artifact.add_file(str(self._folder / name))
        try:
            run.log_artifact(artifact)
        except wandb.errors.CommError:  # online, wandb takes one only if the server answers
            if self._is_borrowed:
                raise
            self._end(run, summary)
            self._mode = "offline"
            run = self._start()
            run.log_artifact(artifact)
            notify(f"{BEST} is recorded offline. {client.how_to_sync(run)}")

    def _end(self, run: wandb.Run, summary: Summary) -> None:
        try:
            run.summary.update(summary)
            if summary["status"] == "interrupted":
                run.mark_preempting()  # it counts only with an exit code that is not 0
        finally:
            if not self._is_borrowed:
                client.finish(run, int(summary["status"] in ("failed", "interrupted")))
