"""The ring as chunks that never change, so that a checkpoint writes only what is new."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from briskrl.replay.ring import EXTRA, Ring
from briskrl.spaces.sets import padded
from briskrl.state import State
from briskrl.storage.chunks import Chunk, Contents

_LARGEST_CHUNK = 2**23  # bytes. The newest chunk is made again for each snapshot, until it is full
_FEWEST_CHUNKS = 16  # in a full buffer, so that little is kept on disk that has left it


def chunk_length(length: int, nbytes: int) -> int:
    """Return how many positions go in one chunk, for a buffer of this length and size."""
    return max(1, min(length // _FEWEST_CHUNKS, _LARGEST_CHUNK * length // nbytes))


class _Stretch(NamedTuple):
    """A chunk, and the range of positions that it holds."""

    chunk: Chunk
    firsts: np.ndarray  # each environment's first position in the chunk
    ends: np.ndarray  # and the one after its last

    def holds_any_from(self, positions: np.ndarray) -> bool:
        return bool((self.ends > np.maximum(self.firsts, positions)).any())


class Archive:
    """Saves and loads a ring.

    Slots before an environment's head never change, so they go in chunks. The heads' own slots are
    in `state_dict`.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring, shape = ring, ring.shape
        self._chunk_length = chunk_length(shape.length, shape.nbytes)
        self._closed: list[_Stretch] = []
        self._open: _Stretch | None = None
        self._ends = ring.heads.copy()  # of what is closed

    def chunks(self) -> list[Chunk]:
        """Return those that hold the ring as it is now, oldest first."""
        heads, oldest = self._ring.heads, self._ring.oldest
        if self._open and self._open.chunk.is_written:
            self._close(self._open)
        self._open = None
        while ((firsts := np.maximum(self._ends, oldest)) < heads).any():
            stretch = self._stretch(firsts, np.minimum(firsts + self._chunk_length, heads))
            if (stretch.ends == heads).all():
                self._open = stretch
                break
            self._close(stretch)
        self._closed = [each for each in self._closed if each.holds_any_from(oldest)]
        return [each.chunk for each in (*self._closed, self._open) if each]

    def _close(self, stretch: _Stretch) -> None:
        self._closed.append(stretch)
        self._ends = stretch.ends

    def _stretch(self, firsts: np.ndarray, ends: np.ndarray) -> _Stretch:
        arrays = self._read(*self._ring.between(firsts, ends))
        return _Stretch(Chunk.of(arrays | {"firsts": firsts, "ends": ends}), firsts, ends)

    def _read(self, positions: np.ndarray, envs: np.ndarray) -> dict[str, np.ndarray]:
        rows = self._ring.rows(positions, envs)
        return {name: self._ring.get(name, rows) for name in self._ring.arrays}

    def state_dict(self) -> State:
        ring = self._ring
        newest = self._read(ring.heads, np.arange(len(ring.heads)))
        extras = {"extras_from": ring.extras_from} if ring.extras_from else {}
        return {"heads": ring.heads, "is_cut": ring.is_cut, "newest": newest} | extras

    def load(self, state: State, chunks: Contents, has_gaps: bool = False) -> None:
        ring = self._ring
        ring.heads[:], ring.is_cut[:] = state["heads"], state["is_cut"]
        extras_from = state.get("extras_from", {})
        ring.hold_extras({name: state["newest"][EXTRA + name] for name in extras_from})
        ring.extras_from |= extras_from
        ring.offer_extras()
        oldest, held_from, reached = ring.oldest, ring.oldest, np.zeros_like(ring.heads)
        gaps = []
        for chunk, arrays in chunks:
            firsts, ends = arrays["firsts"], arrays["ends"]
            positions, envs = ring.between(firsts, ends)
            kept = positions >= oldest[envs]
            # A chunk from before an extra was given lacks it, or has an earlier one of its name.
            lacking = [EXTRA + name for name, since in extras_from.items() if (ends <= since).all()]
            for name in ring.arrays.keys() - lacking:
                self._put(name, ring.rows(positions[kept], envs[kept]), arrays[name][kept])
            # An old chunk that is kept for one environment may lie before a gap in another's slots.
            # A larger ring has room for both sides, but only what follows the gap is whole.
            held_from = np.where(firsts > reached, np.maximum(firsts, oldest), held_from)
            gaps.append((np.maximum(reached, oldest), firsts))
            reached = ends
            self._close(_Stretch(chunk, firsts, ends))
        for name, values in state["newest"].items():
            self._put(name, ring.rows(ring.heads, np.arange(len(ring.heads))), values)
        if has_gaps:
            for firsts, ends in (*gaps, (np.maximum(reached, oldest), ring.heads)):
                self._bridge(firsts, ends, state["newest"])
            held_from = oldest
            self._closed, self._ends = [], oldest  # slots have changed, so all is written anew
        ring.mark_drawable(held_from, held_from)

    def _put(self, name: str, rows: np.ndarray, values: np.ndarray) -> None:
        """A set may have had less room when it was saved."""
        self._ring.put(name, rows, padded(values, self._ring.get(name, rows[:0]).shape[1:]))

    def _bridge(
        self, firsts: np.ndarray, ends: np.ndarray, filler: Mapping[str, np.ndarray]
    ) -> None:
        """Fill lost slots with ones that are no steps, and cut the episodes around them."""
        ring, history = self._ring, self._ring.shape.history
        ends = np.where(firsts < ends, ends, -1 - history)  # for these, every range below is empty
        positions, envs = ring.between(firsts, ends)
        for name, values in filler.items():
            self._put(name, ring.rows(positions, envs), values[envs])
        # The slot before has lost its result, and those after have lost their earlier frames.
        resumed = np.minimum(ends + history, ring.heads)
        cut = ring.rows(*ring.between(np.maximum(firsts - 1, ring.oldest), resumed))
        ring.put("is_step", cut, np.zeros(len(cut), bool))
        envs = np.flatnonzero(ends >= 0)
        ring.put("starts", ring.rows(resumed[envs], envs), np.ones(len(envs), bool))
        ring.is_cut |= ends + history >= ring.heads
