"""A part that acts between the loop's steps: learned rewards, a curriculum, the schedules."""

from collections.abc import Mapping

from briskrl.episodes import Episode

Metrics = Mapping[str, float]


class Stage:
    """Its methods are called in this order.

    What those around a round return is reported as it is. What the two within return is averaged.

    Attributes:
        phase: the name under which the two within a round are timed.
    """

    phase: str | None = None

    def start(self, is_new: bool) -> None:
        """Called once all is loaded, before the first round of this process."""

    def before_round(self, frames: int) -> Metrics:
        return {}

    def after_collect(self) -> Metrics:
        """Called for each rollout, before the learner or a callback sees it."""
        return {}

    def after_updates(self, frames: int) -> Metrics:
        """Called before this rank's episodes go to the others."""
        return {}

    def after_round(self, episodes: list[Episode], losses: Metrics) -> Metrics:
        """Called with the episodes and the mean statistics of all ranks."""
        return {}
