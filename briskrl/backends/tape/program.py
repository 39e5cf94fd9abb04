"""A finished tape, and what plays it. Workers import this, so it must not import torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from briskrl.backends.tape.helpers import Helpers
from briskrl.backends.tape.native import player
from briskrl.backends.tape.native.library import address_of, entry_point

Play = Callable[[int], int]  # from a step's number to whether the tape has given up


def aligned(shape: tuple[int, ...], dtype: type | np.dtype = np.float32) -> np.ndarray:
    """Return zeros that start on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


class Changes(IntEnum):
    """How often a buffer's contents change, and so how often they are computed."""

    NEVER = 0
    WITH_WEIGHTS = 1
    EACH_STEP = 2


class Place(NamedTuple):
    region: int
    offset: int


class Region(NamedTuple):
    """Memory outside the arena: a constant, a weight, an input or a result."""

    memory: np.ndarray
    changes: Changes
    port: str | None


class Stretch(NamedTuple):
    """Instructions that are played in one call, with addresses still relative to their regions."""

    words: np.ndarray
    relocations: np.ndarray  # pairs of a position in `words` and a region
    kernels: dict[int, str]  # by position in `words`
    threads: int


class Call(NamedTuple):
    """An operation that PyTorch does, on these places and sizes."""

    bind: Callable[[list[np.ndarray]], Play]
    operands: list[tuple[Place, int]]


class Program(NamedTuple):
    """With no `Call` in it, this is plain data."""

    stages: Sequence[Sequence[Stretch | Call]]  # one for each of `Changes`
    arena_size: int
    regions: Sequence[Region]

    def moved(self, moves: Mapping[int, np.ndarray]) -> "Program":
        """Return one that uses other memory of the same layout, by the address of what it had."""
        regions = [
            each._replace(memory=moves.get(each.memory.ctypes.data, each.memory))
            for each in self.regions
        ]
        return self._replace(regions=regions)

    @property
    def threads(self) -> int:
        return max([1, *(each.threads for each in self.stages[-1] if isinstance(each, Stretch))])


class Player:
    """A program with its arena.

    Attributes:
        refresh: computes what depends on the weights alone. Its argument means nothing.
    """

    def __init__(self, program: Program, helpers: Helpers | None = None) -> None:
        self.program, self._helpers = program, helpers
        self._memory = [aligned((program.arena_size,), np.uint8)]
        self._memory += [region.memory for region in program.regions]
        self._addresses = [each.ctypes.data for each in self._memory]
        self._tables: list[np.ndarray] = []
        set_up, self.refresh, self.play = (
            _in_turn([self._link(each) for each in stage]) for stage in program.stages
        )
        set_up(0)

    @property
    def table(self) -> np.ndarray | None:
        """What `play` reads, if it is one native call."""
        parts = self.program.stages[-1]
        return self._tables[-1] if len(parts) == 1 and isinstance(parts[0], Stretch) else None

    def _link(self, part: Stretch | Call) -> Play:
        if isinstance(part, Call):
            flat = [
                (self._memory[n].reshape(-1).view(np.uint8), at, size)
                for (n, at), size in part.operands
            ]
            return part.bind([memory[at : at + size] for memory, at, size in flat])
        table = aligned(part.words.shape, np.int64)
        table[:], (positions, regions) = part.words, part.relocations.T
        table[positions] += np.array([*self._addresses, table.ctypes.data])[regions]
        table[list(part.kernels)] = list(map(address_of, part.kernels.values()))
        self._tables.append(table)
        if part.threads > 1 and self._helpers:
            table[player.BOARD] = self._helpers.admit(self, table)
        return entry_point("play", table)


def alternating(first: np.ndarray, second: np.ndarray, start: int, end: int) -> int:
    """Play two players' tables in turn, for these steps. Return the first that fails, or `end`."""
    record = np.array([first.ctypes.data, second.ctypes.data, end])
    return entry_point("alternate", record)(start)


def _in_turn(parts: list[Play]) -> Play:
    if len(parts) == 1:
        return parts[0]
    return lambda step: any(part(step) for part in parts)
