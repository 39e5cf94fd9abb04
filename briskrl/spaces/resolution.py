"""Notice an observation whose changes are lost in float32, as a timestamp's are."""

from collections.abc import Callable
from typing import Any

import numpy as np

from briskrl.errors import warn
from briskrl.spaces.observations import ObservationLayout

Write = Callable[[int, object], None]

_OBSERVATIONS = 256  # how many are checked, at the start of a run
_ROUNDING = 1e-14  # a smaller relative change is only the rounding of float64
_LEAST_STEPS = 8  # how many float32 values an entry's range should span


class Resolution:
    """Follows the range of each entry, in the environment's own precision."""

    def __init__(self, layout: ObservationLayout) -> None:
        self._parts = [part for part in layout.parts if part.field == "vector"]
        self._lows = np.full(layout.vector_size, np.inf)
        self._highs = -self._lows
        self.is_done, self._count = False, 0

    def see(self, observation: Any, batch: tuple[int, ...] = ()) -> None:
        """Warn of any finding, once enough have been seen."""
        self._count += batch[0] if batch else 1
        for part in self._parts:
            lows, highs = self._lows[part.columns], self._highs[part.columns]
            values = part.read(observation, batch).reshape(-1, len(lows))
            np.minimum(lows, values.min(axis=0), out=lows)
            np.maximum(highs, values.max(axis=0), out=highs)
        self.is_done = self._count >= _OBSERVATIONS
        if self.is_done and (finding := self._finding()):
            warn(finding)

    def _finding(self) -> str | None:
        with np.errstate(all="ignore"):
            spreads, sizes = self._highs - self._lows, np.maximum(-self._lows, self._highs)
            is_coarse = spreads < _LEAST_STEPS * np.spacing(sizes.astype(np.float32))
        # Near 1 it is a cosine or the like, whose last digits nothing needs.
        is_lost = is_coarse & (spreads > _ROUNDING * sizes) & ((sizes > 100) | (sizes < 1e-30))
        for part in self._parts:
            if is_lost[part.columns].any():
                entry = is_lost[part.columns].argmax()
                size, spread = sizes[part.columns][entry], spreads[part.columns][entry]
                return (
                    f"entry {entry} of the {part.name} is near {size:.3g} and varies by"
                    f" {spread:.3g}, which float32 cannot hold. Centre and scale it in the"
                    " environment."
                )
        return None


def watching(write: Write, layout: ObservationLayout, when_done: Callable[[Write], None]) -> Write:
    """Return a `write` that also looks at the first observations, and then hands `write` back."""
    resolution = Resolution(layout)

    def write_and_watch(row: int, observation: object) -> None:
        write(row, observation)
        if not resolution.is_done:
            resolution.see(observation)
        else:
            when_done(write)

    return write_and_watch
