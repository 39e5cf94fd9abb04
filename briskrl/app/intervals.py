"""How often a run reports and evaluates, where the user has left that open."""

import math

from briskrl.app.routing import Router
from briskrl.settings import hydra_job

ROWS, EVALUATIONS = 100, 10


def with_intervals(router: Router) -> Router:
    """Give the hooks numbers for `auto`, which is what the run stores."""
    config, algorithm = router.config, router.schema.algorithm
    rows, passes = config["log_interval"], config["eval_interval"]
    if rows == "auto":
        rows = algorithm.longest_log_interval
        # In a row with few episodes, a lucky one could make `best.pt`, or reach `stop_at`.
        if config["best_metric"].lstrip("-").startswith("eval/"):
            rows = _shortened(rows, config["num_frames"], ROWS)
        elif config["stop_at"] is None:
            rows = _shortened(rows, config["num_frames"], EVALUATIONS)
    if passes == "auto":
        passes = _shortened(algorithm.longest_eval_interval, config["num_frames"], EVALUATIONS)
    elif passes and hydra_job.is_trial():
        passes = _shortened(passes, config["num_frames"], EVALUATIONS)
    return router.replace(log_interval=rows, eval_interval=passes)


def _shortened(interval: int, num_frames: int | None, count: int) -> int:
    return min(interval, math.ceil(num_frames / count)) if num_frames else interval
