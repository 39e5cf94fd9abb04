"""What a run does for workers that may be lost."""

from briskrl.app.metrics import Reports
from briskrl.envs.pool import Pool
from briskrl.stage import Stage

RESTARTS = "env/restarts"


class Recovery(Stage):
    """Reports the restarts, and between rounds spreads the shards over a cluster's new workers."""

    def __init__(self, pool: Pool, reports: Reports) -> None:
        self._pool, earlier = pool, int(reports.latest.get(RESTARTS, 0))
        reports.counters[RESTARTS] = lambda: earlier + pool.crew.restarts.count

    def before_round(self, frames: int) -> dict[str, float]:
        if not self._pool.identity.offers_state:  # a new worker would get an older state
            self._pool.crew.rebalance()
        return {}
