"""The file through which a user changes a live run."""

import json
from collections import deque
from pathlib import Path

from briskrl.errors import UserError, did_you_mean, notify
from briskrl.settings.options import Option
from briskrl.settings.yaml_files import read_yaml
from briskrl.storage.files import write_atomically
from briskrl.storage.folder import read_rows

_LEAST = {"learning_rate": 0}
_ABOVE = {"clip_param": 0}
_TEMPLATE = """\
# Remove a line's # and save, and that value replaces the setting from the next update.
# A schedule that you chose still multiplies it, but the default decay of the learning rate ends.
"""


def _kind(name: str, value: float) -> type:
    """A learner's own whole number, such as a batch size, stays whole."""
    is_ours = name in ("learning_rate", "entropy_coef", "clip_param")
    return int if type(value) is int and not is_ours else float


class Steering:
    """Reads `steer.yaml` when it changes, and logs each edit with its frame in `steer.jsonl`.

    A run that is resumed from before an edit applies it again at the same frame.

    Args:
        frames: those at which this process starts.
    """

    def __init__(self, path: Path, settings: dict[str, float], frames: int = 0) -> None:
        self._path, self._seen = path, (0, 0, 0)
        self._log = path.with_suffix(".jsonl")
        self._edits = read_rows(self._log)
        self._to_replay = deque(edit for edit in self._edits if edit["frames"] >= frames)
        self._options = {
            name: Option(name, _kind(name, value), least=_LEAST.get(name), above=_ABOVE.get(name))
            for name, value in settings.items()
        }
        if not path.exists():
            lines = "".join(f"# {name}: {value:g}\n" for name, value in settings.items())
            write_atomically(path, (_TEMPLATE + lines).encode())

    def poll(self, frames: int) -> dict[str, float]:
        """Return the values that are to hold from these frames on, if there are new ones."""
        if self._to_replay:
            due: dict[str, float] = {}
            while self._to_replay and self._to_replay[0]["frames"] <= frames:
                due |= self._to_replay.popleft()["values"]
            return {name: value for name, value in due.items() if name in self._options}
        values = self._read()
        if values and not (self._edits and self._edits[-1]["values"] == values):
            self._edits.append({"frames": frames, "values": values})
            lines = "".join(json.dumps(edit) + "\n" for edit in self._edits)
            write_atomically(self._log, lines.encode())
        return values

    def _read(self) -> dict[str, float]:
        """Return the file's values if it has changed since the last call, and is sound."""
        try:
            status = self._path.stat()
        except OSError:  # some editors remove a file for a moment as they save it
            return {}
        before, self._seen = self._seen, (status.st_mtime_ns, status.st_size, status.st_ino)
        if before == self._seen:
            return {}
        try:
            values = read_yaml(self._path)
            for name in values.keys() - self._options.keys():
                hint = (
                    did_you_mean(name, self._options) or f" These can: {', '.join(self._options)}."
                )
                raise UserError(f"{name} cannot be steered.{hint}")
            return {name: self._options[name].check(value) for name, value in values.items()}
        except UserError as error:
            notify(f"the edit of {self._path.name} is ignored: {error}")
            return {}
