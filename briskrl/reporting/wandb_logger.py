"""Send reports to Weights & Biases: online when logged in, else to files in the run's folder."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from briskrl.errors import notify
from briskrl.storage.folder import Row, Summary

if TYPE_CHECKING:
    from briskrl.reporting.wandb_run import WandbRun


class WandbLogger:
    """A failure of wandb, even of its import, is reported once and never stops training."""

    def __init__(
        self, folder: Path, run_id: str, config: Mapping[str, Any], recorded: dict[str, Any]
    ) -> None:
        """`config` says where to log, and `recorded` is what wandb keeps as the run's config."""
        self._run: WandbRun | None = None
        self._has_failed = False
        with self._tolerating():
            from briskrl.reporting import wandb_run  # importing wandb takes over half a second

            self._run = wandb_run.WandbRun(folder, run_id, config, recorded)
            self._run.open()

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                notify(f"wandb failed, and the run goes on: {type(error).__name__}: {error}")
            self._has_failed = True

    def write(self, row: Row) -> None:
        if self._run:
            with self._tolerating():
                self._run.log(dict(row))

    def write_video(self, key: str, path: Path, frames: int) -> None:
        if self._run:
            with self._tolerating():
                self._run.write_video(key, path, frames)

    def close(self, summary: Summary) -> None:
        if self._run:
            with self._tolerating():
                self._run.close(summary)
