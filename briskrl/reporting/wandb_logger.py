"""Send reports to Weights & Biases: online when logged in, else to files in the run's folder."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from briskrl.errors import notify


class WandbLogger:
    """A failure of wandb is reported once, and training goes on without it."""

    def __init__(self, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        self._run: Any = None
        with self._tolerating():
            import wandb

            mode = config["wandb_mode"]
            if mode == "auto":
                mode = os.environ.get("WANDB_MODE", "online")
            if mode == "online" and not wandb.login(prompt=False, verify=False):
                mode = "offline"
            if mode == "offline":
                os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            # Or wandb takes our module `agents` for an LLM library, and prints advice about it.
            os.environ.setdefault("WANDB_DISABLE_WEAVE", "true")
            project = config["wandb_project"] or os.environ.get("WANDB_PROJECT", "briskrl")
            self._run = wandb.init(
                project=re.sub(r"[/\\#?%:]", "-", project),
                entity=config["wandb_entity"],
                name=config["name"] or folder.name,
                group=config["group"],
                tags=[str(tag) for tag in config["wandb_tags"]],
                config=config,
                dir=folder,
                id=run_id,
                resume="allow" if mode == "online" else None,
                mode=mode,
                reinit="create_new",  # leave alone a run that the user's own script has open
                settings=wandb.Settings(silent=True, console="off"),
            )
            # An axis of our own may go back, as it does on a resume. wandb's `step` may not.
            self._run.define_metric("frames")
            self._run.define_metric("*", step_metric="frames")
            if mode == "online":
                notify(f"dashboard at {self._run.url}")

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            notify(f"wandb failed, and the run goes on without it: {type(error).__name__}: {error}")

    def write(self, row: dict[str, Any]) -> None:
        if self._run:
            with self._tolerating():
                self._run.log(dict(row))

    def write_video(self, key: str, path: Path, frames: int) -> None:
        if self._run:
            with self._tolerating():
                import wandb

                self._run.log({"frames": frames, key: wandb.Video(str(path), format="mp4")})

    def close(self, summary: dict[str, Any]) -> None:
        if self._run:
            with self._tolerating():
                self._run.summary.update(summary)
                self._run.finish(exit_code=int(summary["status"] == "failed"))
