"""A callback that logs a metric of its own, stops the run, and is saved with it.

python trainer.py 'callbacks=[{_target_: examples.callback.StopOnStreak, length: 20}]'
"""

from briskrl import Callback


class StopOnStreak(Callback):
    """Finish once `length` training episodes in a row have returned `least` or more."""

    def __init__(self, length: int = 10, least: float = 100) -> None:
        self.length, self.least, self.streak = length, least, 0

    def on_episode(self, run, episode) -> None:
        self.streak = self.streak + 1 if episode.return_ >= self.least else 0
        run.log("streak", self.streak)
        if self.streak >= self.length:
            run.stop()

    def state_dict(self) -> dict:
        return {"streak": self.streak}

    def load_state_dict(self, state: dict) -> None:
        self.streak = state["streak"]
