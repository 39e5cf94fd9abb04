"""A replay buffer: a ring, a way to select from it, a reader of batches, and perhaps hindsight."""

import numpy as np

from briskrl.replay.archive import Archive
from briskrl.replay.batches import SequenceReader, TransitionReader
from briskrl.replay.hindsight import Hindsight
from briskrl.replay.ring import Ring
from briskrl.replay.selection import Arrays, Uniform
from briskrl.replay.writer import RingWriter
from briskrl.rollouts import RolloutStorage
from briskrl.state import State
from briskrl.storage.chunks import Chunk, Contents


class ReplayBuffer:
    """`draw` chooses on the host, and `reader` gathers on the ring's device, as a part of the loss.

    Attributes:
        frames: how many it has been given, in all.
    """

    def __init__(
        self,
        ring: Ring,
        selection: Uniform,
        reader: TransitionReader | SequenceReader,
        hindsight: Hindsight | None = None,
    ) -> None:
        self.ring, self.selection, self.reader, self.hindsight = ring, selection, reader, hindsight
        self.frames = 0
        self._writer, self._archive = RingWriter(ring), Archive(ring)

    @property
    def size(self) -> int:
        """How many steps can be drawn; or with memory, how many sequences."""
        return int(np.count_nonzero(self.ring.is_drawable[: self.ring.filled]))

    @property
    def capacity(self) -> int:
        return self.ring.shape.capacity

    @property
    def nbytes(self) -> int:
        return self.ring.shape.nbytes

    def add(self, rollouts: RolloutStorage) -> None:
        self._writer.add(rollouts)
        self.frames += rollouts.frames

    def draw(self, count: int, generator: np.random.Generator) -> Arrays:
        drawn = self.selection.draw(count, generator)
        if self.hindsight:
            drawn |= self.hindsight.relabel(drawn["rows"], generator)
        return drawn

    def example(self, count: int) -> Arrays:
        """Return arrays like `draw`'s, though the ring is empty."""
        relabelled = self.hindsight.example(count) if self.hindsight else {}
        return self.selection.example(count) | relabelled

    def chunks(self) -> list[Chunk]:
        """With `state_dict`, all that a resume needs."""
        return self._archive.chunks()

    def state_dict(self) -> State:
        own = {"frames": self.frames, "selection": self.selection.state_dict()}
        hindsight = {"hindsight": self.hindsight.state_dict()} if self.hindsight else {}
        return own | hindsight | self._archive.state_dict()

    def load(self, state: State, chunks: Contents, has_gaps: bool = False) -> None:
        """`has_gaps` says that some of its chunks are lost."""
        self.frames = state["frames"]
        if self.hindsight and "hindsight" in state:
            self.hindsight.load_state_dict(state["hindsight"])
        self._archive.load(state, chunks, has_gaps)
        self.selection.load_state_dict(state["selection"])
