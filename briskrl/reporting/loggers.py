"""What a logger is, and those that write `metrics.jsonl` and TensorBoard's files."""

import json
import os
from pathlib import Path
from typing import Protocol

from briskrl.storage.files import write_atomically, writing
from briskrl.storage.folder import Row, Summary, read_rows


class Logger(Protocol):
    def write(self, row: Row) -> None: ...

    def close(self, summary: Summary) -> None: ...


class JsonLinesLogger:
    """Appends to a file, after dropping the rows past `resumed_at` (None: all of them)."""

    def __init__(self, path: Path, resumed_at: int | None) -> None:
        rows = read_rows(path) if resumed_at is not None else []
        kept = [json.dumps(row) + "\n" for row in rows if row["frames"] <= resumed_at]
        write_atomically(path, "".join(kept).encode())
        self._path = path
        self._file = path.open("ab", buffering=0)

    def write(self, row: Row) -> None:
        line = json.dumps(row, allow_nan=False).encode() + b"\n"
        with writing(self._path):
            while line:  # a write is short when the disk fills up; the next one then raises
                line = line[self._file.write(line) :]

    def flush(self) -> None:
        """Put the rows on disk, before a checkpoint that follows them."""
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self, summary: Summary) -> None:
        self._file.close()


class TensorBoardLogger:
    """Writes event files, and has TensorBoard hide the rows past `resumed_at` (None: all)."""

    def __init__(self, folder: Path, resumed_at: int | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        first_hidden = 0 if resumed_at is None else resumed_at + 1
        self._writer = SummaryWriter(str(folder), purge_step=first_hidden, flush_secs=10)

    def write(self, row: Row) -> None:
        for key, value in row.items():
            if key != "frames":
                self._writer.add_scalar(key, value, row["frames"])

    def close(self, summary: Summary) -> None:
        self._writer.close()
