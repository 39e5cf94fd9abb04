"""Draw a rollout's minibatches: of single steps, or for an agent with memory, of sequences."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from briskrl.devices import generator_from, to_device

Array = Any  # a tensor or a NumPy array
Moments = tuple[float, float]  # the advantages' mean and deviation over all ranks' minibatches


class Minibatch(NamedTuple):
    """Which steps of a rollout to learn from."""

    rows: Array  # step * num_envs + env. A tensor, if they were shuffled on an accelerator
    sequences: int = 0  # with memory, `rows` is (steps, sequences), flattened
    real: np.ndarray | None = None  # the positions in `rows` that count, if some steps are void
    moments: Moments | None = None


@dataclass(frozen=True)
class Shuffle:
    """One epoch's minibatches. A `size` is in steps, and may be a fraction.

    Attributes:
        void: (steps, envs), the steps that are not learnt from.
        is_padded: whether each column is one agent's moves in a game, and then void steps.
        device: where torch is to shuffle. If None, or if any step is void, NumPy does.
    """

    void: np.ndarray
    generator: np.random.Generator
    is_padded: bool
    device: torch.device | None

    def of_steps(self, size: float) -> Iterator[Minibatch]:
        if self.device and not self.void.any():
            rows = self._permutation_on(self.device, self.void.size)
        else:
            rows = (~self.void).ravel().nonzero()[0]
            self.generator.shuffle(rows)
        if self.is_padded:
            size = int(size)
            rows = _in_whole_batches(rows, size)
        return map(Minibatch, _split(rows, size))

    def of_sequences(self, size: float) -> Iterator[Minibatch]:
        """Keep steps in order, in the longest sequences that fit a minibatch."""
        steps, num_envs = self.void.shape
        length = math.ceil(steps / math.ceil(steps / int(size)))
        offsets = np.arange(length)[:, None] * num_envs
        if self.is_padded:
            yield from self._of_padded_sequences(offsets, max(1, int(size) // length))
            return
        # If the length does not divide the rollout, the last sequence starts early and overlaps.
        first_steps = np.arange(0, steps, length).clip(max=steps - length)
        first_rows = (first_steps[:, None] * num_envs + np.arange(num_envs)).ravel()
        if self.device and not self.void.any():
            order = self._permutation_on(self.device, len(first_rows))
            for piece in _split(_on(self.device, first_rows)[order], size / length):
                yield Minibatch((_on(self.device, offsets) + piece).ravel(), len(piece))
            return
        for piece in _split(self.generator.permutation(first_rows), size / length):
            rows = (offsets + piece).ravel()
            void = self.void.ravel()[rows]
            if not void.all():
                yield Minibatch(rows, len(piece), np.flatnonzero(~void) if void.any() else None)

    def _of_padded_sequences(self, offsets: np.ndarray, sequences: int) -> Iterator[Minibatch]:
        """Cover each column's moves with sequences. Real steps are repeated in place of void."""
        length, num_envs = len(offsets), self.void.shape[1]
        first_rows = [
            min(step, max(0, moves - length)) * num_envs + column
            for column, moves in enumerate((~self.void).sum(axis=0).tolist())
            for step in range(0, moves, length)
        ]
        shuffled = self.generator.permutation(np.array(first_rows, np.int64))
        for piece in _split(_in_whole_batches(shuffled, sequences), sequences):
            rows = (offsets + piece).ravel()
            real = self.generator.permutation(np.flatnonzero(~self.void.ravel()[rows]))
            yield Minibatch(rows, sequences, np.resize(real, len(rows)))

    def _permutation_on(self, device: torch.device, count: int) -> Array:
        generator = generator_from(self.generator, device)
        order = torch.randperm(count, generator=generator, device=device)
        return order.numpy() if order.is_cpu else order


def _on(device: torch.device, array: np.ndarray) -> Array:
    return array if device.type == "cpu" else to_device(array, device)


def _in_whole_batches(shuffled: np.ndarray, size: int) -> np.ndarray:
    """Drop or repeat a few items to fill whole minibatches, since each size needs a new tape."""
    batches = max(1, round(len(shuffled) / size)) if len(shuffled) else 0
    return np.resize(shuffled, batches * size)


def _split(items: Array, size: float) -> Iterable[Array]:
    if size == int(size) and not len(items) % size:
        return items.reshape(-1, int(size))
    count = math.ceil(len(items) / size - 1e-9)
    return (items[round(number * size) : round((number + 1) * size)] for number in range(count))
