"""Read a wandb run's file: a 7-byte header, then a LevelDB log of protobuf records."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


def records(path):
    content, position, pieces = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(content):
        if (left := BLOCK - position % BLOCK) < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        position += HEADER + length
        pieces += content[position - length : position]
        if kind in (WHOLE, LAST):
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_runs(folder, kind="offline-run"):
    """Return each process's part of the folder's wandb run, oldest first."""
    runs = []
    for path in sorted(folder.glob(f"wandb/{kind}-*/*.wandb")):
        found = list(records(path))
        runs.append(
            {
                "run": next(each.run for each in found if each.HasField("run")),
                "history": [
                    values(each.history.item) for each in found if each.HasField("history")
                ],
                "files": [file.path for each in found for file in each.files.files],
                "artifacts": [each.artifact for each in found if each.HasField("artifact")],
                "summary": values(item for each in found for item in each.summary.update),
                "is_preempted": any(each.HasField("preempting") for each in found),
                "metrics": [each.metric for each in found if each.HasField("metric")],
            }
        )
    return runs


def rows_in(history):
    """Return the rows without the keys that wandb adds."""
    return [{key: x for key, x in row.items() if key[0] != "_"} for row in history]
