"""A tape of a fixed batch, played over any number of rows. Workers import this, so no torch."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from briskrl.backends.tape.portable import PortableTape
from briskrl.backends.tape.program import Play

Arrays = dict[str, np.ndarray]


class Chunked:
    """Since every batch has the same size, a row's results do not depend on how many there are.

    Args:
        inputs, results: the tape's arrays, each (batches, rows of a batch, ...).
    """

    def __init__(self, inputs: Arrays, results: Arrays) -> None:
        self._size = next(iter(results.values())).shape[1]
        self._inputs, self._results = _by_row(inputs), _by_row(results)

    def __call__(self, play: Play, given: Mapping[str, np.ndarray]) -> Arrays | None:
        """Return views, which the next call overwrites; or None if the tape declines."""
        count = len(next(iter(given.values())))
        for name, array in given.items():
            self._inputs[name][:count] = array
        if any(map(play, range(-(-count // self._size)))):
            return None
        return {name: array[:count] for name, array in self._results.items()}


def _by_row(arrays: Arrays) -> Arrays:
    return {k: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for k, x in arrays.items()}


class PortableChunked(NamedTuple):
    """What a worker needs in order to do the same."""

    tape: PortableTape
    inputs: Arrays
    results: Arrays
