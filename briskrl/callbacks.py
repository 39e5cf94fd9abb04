"""Callbacks: your own code, run between the phases of training."""

from briskrl.app.run import Run
from briskrl.episodes import Episode
from briskrl.rollouts import RolloutStorage
from briskrl.storage.folder import Summary


class Callback:
    """Override the methods that you need. Any of them may leave out its second parameter.

    Its attributes are saved with the run, unless it has `state_dict` and `load_state_dict`.
    """

    def on_start(self, run: Run) -> None:
        """Before the first step of this process; on a resume, after the state has been loaded."""

    def on_episode(self, run: Run, episode: Episode) -> None:
        """After a rollout, once for each training episode that ended in it."""

    def on_rollout(self, run: Run, rollouts: RolloutStorage) -> None:
        """After a rollout, before it is learnt from."""

    def on_targets(self, run: Run, rollouts: RolloutStorage) -> None:
        """After GAE, before any gradient step: change `advantages`, `returns` or `extras` here."""

    def on_update(self, run: Run, metrics: dict[str, float]) -> None:
        """After an update, with its `loss/` metrics."""

    def on_evaluation(self, run: Run, metrics: dict[str, float]) -> None:
        """After an evaluation pass, with its `eval/` metrics."""

    def on_end(self, run: Run, summary: Summary) -> None:
        """When the run has finished, been interrupted or failed: see `summary["status"]`."""
