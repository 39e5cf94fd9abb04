"""`result.json`: which of its policies a finished run's folder stands for."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from briskrl.episodes import SUM
from briskrl.storage.checkpoints import digest_of
from briskrl.storage.files import write_atomically
from briskrl.storage.folder import BEST, CHECKPOINT, RESULT, Summary


class Verdict(NamedTuple):
    """The better of the last policy and the best one.

    Attributes:
        score: its `best_metric`, over the fresh passes; or without any, in the last evaluation.
        other_score: over the same passes, the last policy's; or if that has won, the next best.
    """

    file: str
    frames: int
    score: float
    other_score: float | None = None
    episodes: int = 0  # fresh ones, that each policy played
    metrics: dict[str, float] | None = None  # over those, what the method's limits are judged by

    def as_summary(self) -> Summary:
        facts = {f"policy/{key}": x for key, x in self._asdict().items() if x is not None}
        for name, value in facts.pop("policy/metrics", {}).items():
            if name.startswith(f"eval/{SUM}"):
                facts[name.replace("eval/", "policy/", 1)] = value
        return {"policy": facts.pop("policy/file"), **facts}


def _digests(folder: Path, winner: str) -> dict[str, str | None]:
    return {name: digest_of(folder / name) for name in (CHECKPOINT, BEST, Path(winner).name)}


def write_verdict(folder: Path, verdict: Verdict) -> None:
    record = verdict._asdict() | {"checkpoints": _digests(folder, verdict.file)}
    write_atomically(folder / RESULT, json.dumps(record, indent=1).encode() + b"\n")


def read_verdict(folder: Path) -> Verdict | None:
    """Return None if there is none, or if a checkpoint is no longer the one that was judged."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        record = json.loads((folder / RESULT).read_bytes())
        judged, verdict = record.pop("checkpoints"), Verdict(**record)
        digests = _digests(folder, verdict.file)
        # The loser may have been deleted, to save space.
        if digests[verdict.file] and all(digests[k] in (judged[k], None) for k in digests):
            return verdict
    return None
