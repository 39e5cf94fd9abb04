"""Notice a batched environment that goes on with episodes that have ended."""

import numpy as np

from briskrl.errors import UserError

_STREAK = 8


class ResetWatch:
    """Follows the first episodes of a source that does not say whether it resets by itself.

    If it does not, an environment reports an ending at every step after its first one. If it does,
    that pattern (a longer episode, then 8 episodes of one step) has a chance of at most 5%. So the
    source is refused when over half of its environments show the pattern.
    """

    def __init__(self, num_envs: int) -> None:
        self._first_ends = np.zeros(num_envs, np.int64)
        self._has_gone_on = np.zeros(num_envs, bool)
        self._steps, self.is_satisfied = 0, False

    def restart(self) -> None:
        self._first_ends[:] = self._has_gone_on[:] = self._steps = 0

    def see(self, ended: np.ndarray) -> None:
        """Take one step's flags."""
        if self.is_satisfied:
            return
        self._steps += 1
        first = self._first_ends
        first[ended & (first == 0)] = self._steps
        since = np.where(first > 0, self._steps - first, -1)
        self._has_gone_on |= ~ended & (since > 0) & (since <= _STREAK)
        is_judged = since >= _STREAK
        if 2 * (is_judged & ~self._has_gone_on & (first > 1)).sum() > is_judged.sum():
            raise UserError(
                "its episodes stay ended, step after step, so it does not reset them. Reset each in"
                ' the step that ends it, and give the last observations as info["final_obs"]. If it'
                ' does, say so: metadata = {"autoreset_mode": "SameStep"}.'
            )
        self.is_satisfied = bool(2 * is_judged.sum() > len(first))
