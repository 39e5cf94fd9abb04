"""64 environments whose steps wait 5 ms: `python -m benchmarks.waiting`."""

import tempfile
import time

import psutil

from benchmarks.waiting_env import SECONDS, WaitingCartPole
from briskrl import Callback, train

NUM_ENVS = 64
WAYS = {
    "default": {},
    "`worker_restarts=100`": {"worker_restarts": 100},
    "`env_threads=true`": {"env_threads": True},
    "both": {"env_threads": True, "worker_restarts": 100},
}


class Stopwatch(Callback):
    """Times these updates, with their rollouts, and then stops the run."""

    def __init__(self, first: int, last: int) -> None:
        self._first, self._last, self._updates = first, last, 0

    def on_update(self, run) -> None:
        self._updates += 1
        now = time.perf_counter(), run.frames
        if self._updates == self._first - 1:
            self._start = now
        if self._updates == self._last:
            self.fps = (now[1] - self._start[1]) / (now[0] - self._start[0])
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            self.megabytes = sum(each.memory_info().rss for each in processes) / 1e6
            self.where = run.envs.description
            run.stop()

    def state_dict(self) -> dict:
        return {}

    def load_state_dict(self, state: dict) -> None:
        pass


def main() -> None:
    print(f"| settings | where | frames/s, of {NUM_ENVS / SECONDS:,.0f} | MB resident |")
    print("|---|---|--:|--:|")
    for name, own in WAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            watch = Stopwatch(first=4, last=10)
            settings = {"eval_interval": None, "use_wandb": False, "html_report": False, **own}
            train(
                env=WaitingCartPole,
                num_envs=NUM_ENVS,
                callbacks=[watch],
                log_dir=folder,
                **settings,
            )
        print(f"| {name} | {watch.where} | {watch.fps:,.0f} | {watch.megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
