"""When an evaluation pass is due."""

from briskrl.app.job import Job
from briskrl.app.run import Run
from briskrl.errors import notify_once, warn
from briskrl.migrations import former_defaults
from briskrl.settings import hydra_job
from briskrl.state import State

_FRAMES_PER_PASS_FRAME = 4  # so that evaluation takes a fifth of all frames
_STEPS_PER_PASS_STEP = 10  # training steps of a simulator, for each step of evaluation


class Cadence:
    """Decides when a pass is due. With `eval_interval=auto` it leaves out costly ones."""

    def __init__(self, job: Job) -> None:
        self._progress, self._interval = job.progress, job.config["eval_interval"]
        given = None if hydra_job.is_trial() else job.settings["eval_interval"]
        self._is_auto = given == "auto"
        self._spares_simulator = given in ("auto", former_defaults(1)["eval_interval"])
        self._longest, self._ranks = job.router.method.longest_eval_interval, job.process.group.size
        self._played_at = self._pause = 0  # in frames
        self._is_simulator = False

    def is_due(self) -> bool:
        progress = self._progress
        if progress.frames == 0 or progress.finished:
            return True
        is_turn = progress.is_due(self._interval)
        has_waited = progress.frames >= self._played_at + self._pause
        if self._is_simulator:
            return is_turn and has_waited
        if not self._is_auto or self._pause <= self._interval:
            return is_turn
        # Some passes are played whatever they cost. The pause is kept before those too.
        certain = (progress.frames // self._longest + 1) * self._longest
        has_room = progress.previous_frames + self._pause <= min(certain, progress.num_frames or 0)
        return (is_turn and has_waited and has_room) or progress.is_due(self._longest)

    def record(self, run: Run) -> None:
        """Take in the cost of the pass that has just been played."""
        lengths = [each.length for played in run.eval_episodes.values() for each in played]
        self._played_at, self._pause = self._progress.previous_frames, 0
        self._is_simulator = bool(run.envs.device)
        if not self._is_simulator:
            self._pause = _FRAMES_PER_PASS_FRAME * sum(lengths)
            return
        # A step there costs the same whether it serves 10 evaluation episodes or all environments.
        frames = max(lengths, default=0) * run.envs.num_envs * self._ranks
        if self._spares_simulator and self._interval < _STEPS_PER_PASS_STEP * frames:
            self._played_at, self._pause = run.frames, _STEPS_PER_PASS_STEP * frames
            notify_once(
                f"with a simulator, a pass waits until training has taken {_STEPS_PER_PASS_STEP}"
                " times the steps of the last one. An eval_interval of your own is kept to."
            )
        elif run.suites and run.suites.disturbs_training and self._interval < frames:
            warn(
                "each pass restarts training's episodes before they can end. Raise eval_interval"
                f" well above {frames:,}."
            )

    def state_dict(self) -> State:
        return {"played_at": self._played_at, "pause": self._pause, "simulator": self._is_simulator}

    def load_state_dict(self, state: State) -> None:
        if self._spares_simulator:  # else the user has given an interval since
            self._played_at, self._pause = state["played_at"], state["pause"]
            self._is_simulator = state["simulator"]
