"""Split Gymnasium's batched infos by environment."""

import numpy as np

from briskrl.envs.infos import plain_info
from briskrl.episodes import SUCCESS_KEYS, SUM, Info


class LastValues:
    """Each environment's last value of each key in its episode.

    Args:
        shares_numbers: whether a single number is every environment's, as in a simulator's log.

    Attributes:
        sums: of the keys of `step_infos` that have been given.
    """

    def __init__(self, count: int, keeps_success: bool, shares_numbers: bool) -> None:
        self.sums: dict[str, np.ndarray] = {}
        self._shares_numbers = shares_numbers
        self._count, self._keeps_success = count, keeps_success
        self._values: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._nested: dict[str, LastValues] = {}

    def update(self, info: Info, rows: np.ndarray) -> None:
        for key, values in info.items():
            if not isinstance(key, str) or key.startswith(("_", "final_")) or key == "players":
                continue
            is_number = isinstance(values, int | float) or getattr(values, "shape", None) == ()
            if is_number and self._shares_numbers:
                values = np.full(self._count, values)
            if isinstance(values, dict):
                if key not in self._nested:
                    self._nested[key] = LastValues(self._count, False, self._shares_numbers)
                self._nested[key].update(values, rows & info.get(f"_{key}", True))
            elif isinstance(values, np.ndarray) and values.shape in self._shapes:
                if key not in self._values:
                    self._values[key] = np.empty(self._count, object), np.zeros(self._count, bool)
                last, present = self._values[key]
                fresh = rows & info.get(f"_{key}", True)
                if self._keeps_success and key in SUCCESS_KEYS:
                    fresh &= ~(present & last.astype(bool))
                last[fresh], present[fresh] = values.ravel()[fresh], True

    @property
    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        return (self._count,), (self._count, 1)

    def pop(self, index: int) -> Info:
        found = {key: inner for key, each in self._nested.items() if (inner := each.pop(index))}
        for key, (last, present) in self._values.items():
            if present[index]:
                found[key], present[index] = last[index], False
        for key, sums in self.sums.items():
            found[SUM + key], sums[index] = sums[index], 0
        return plain_info(found)
