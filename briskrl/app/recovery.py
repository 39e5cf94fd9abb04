"""What the loop does for workers that may be lost."""

from collections.abc import Mapping

from briskrl.envs.pool import Pool
from briskrl.episodes import Episode
from briskrl.stage import Stage

RESTARTS = "env/restarts"


class Recovery(Stage):
    """Reports the restarts, and between rounds spreads the shards over a cluster's new workers.

    Args:
        earlier: the restarts before this process continued the run.
    """

    def __init__(self, pool: Pool, earlier: float) -> None:
        self._pool, self._earlier = pool, int(earlier)

    def before_round(self, frames: int) -> dict[str, float]:
        if not self._pool.identity.offers_state:  # a new worker would get an older state
            self._pool.crew.rebalance()
        return {}

    def after_round(self, episodes: list[Episode], losses: Mapping[str, float]) -> dict[str, float]:
        return {RESTARTS: self._earlier + self._pool.crew.restarts.count}
