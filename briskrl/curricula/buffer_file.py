"""`failure_buffer.jsonl`: one line of {"seed": ..., "task": ...} for each episode."""

import json
from pathlib import Path
from typing import Any

from briskrl.credentials import NOT_STORED
from briskrl.curricula.replay import LevelBuffer
from briskrl.curricula.tasks import TaskTable, key_of
from briskrl.errors import UserError
from briskrl.settings.stored_form import stored
from briskrl.settings.trust import risks_in
from briskrl.settings.yaml_files import read_text
from briskrl.storage.files import write_atomically

NAME = "failure_buffer.jsonl"


def dump_buffer(folder: Path, buffer: LevelBuffer, table: TaskTable) -> None:
    entries = buffer.entries()
    tasks = {n: stored(table.given[n]) for n in {n for _, n in entries}}
    lines = [json.dumps({"seed": seed, "task": tasks[n]}) for seed, n in entries]
    write_atomically(folder / NAME, "".join(f"{line}\n" for line in lines).encode())


def load_buffer(path: Path, buffer: LevelBuffer, table: TaskTable) -> None:
    """Add a file's episodes, or those of a run's folder."""
    path = path / NAME if path.is_dir() else path
    own = {key_of(stored(task)): task for task in table.given}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            record: Any = json.loads(line)
            seed, task = record["seed"], record.get("task")
        except (ValueError, KeyError, TypeError):
            seed = task = None
        if type(seed) is not int or not 0 <= seed < 2**63:
            raise UserError(
                f'{path}, line {number}: expected {{"seed": 12, "task": ...}}, not {line}'
            )
        task = own.get(key_of(task), task)
        if task not in table and (
            NOT_STORED in line or "${" in line or any(risks_in("task", task))
        ):
            raise UserError(
                f"{path}, line {number}: its task imports code or held a secret, and is not this"
                " run's."
            )
        buffer.add((seed, 0 if task is None else table.number(task)))
    buffer.update([])
