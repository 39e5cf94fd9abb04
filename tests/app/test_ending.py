"""Whatever ends a run saves its latest whole update, and removes nothing that is not its own."""

import errno
import os
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from briskrl import Callback, Trainer, UserError
from briskrl.app import signals, snapshots
from briskrl.errors import Interrupted
from briskrl.storage.checkpoints import read_checkpoint
from tests import tasks
from tests.app.test_faults import started
from tests.forks import TRAINERS
from tests.helpers import (
    ROOT,
    Crash,
    CrashAt,
    KillAt,
    arguments,
    checkpoint_of,
    have_same_weights,
    run_forked,
    start_forked,
    summary_of,
    timeless_rows,
    wait_for,
)

RHYTHM = {"num_frames": 1024, "log_interval": 256, "eval_interval": 512, "eval_episodes": 2}


class Fuse:
    """Raises once, at the place and the frames that a test has armed it for."""

    armed = None

    @classmethod
    def pass_by(cls, place, frames):
        if cls.armed == (place, frames):
            cls.armed = None
            raise Crash


class Shrink(Callback):
    """Changes the weights and its own state, before and after it may raise."""

    def __init__(self):
        self.count = 0

    def on_rollout(self, run):
        Fuse.pass_by("on_rollout", run.frames)

    def on_update(self, run):
        Fuse.pass_by("on_update", run.frames)
        self.count += 1
        Fuse.pass_by("after counting", run.frames)
        with torch.no_grad():
            run.agent.actor[0].weight.mul_(1 - 0.01 / self.count)
        Fuse.pass_by("the end of on_update", run.frames)

    def on_evaluation(self, run):
        run.log("passes", self.count)
        Fuse.pass_by("on_evaluation", run.frames)


class Other(Callback):
    def on_update(self, run):
        run.log("noise", torch.rand(()))


class Fused(Trainer):
    @classmethod
    def evaluate(cls, run):
        metrics = super().evaluate()
        Fuse.pass_by("evaluate", run.frames)
        return metrics

    @classmethod
    def report(cls, run):
        Fuse.pass_by("report", run.frames)
        super().report()
        Fuse.pass_by("the end of report", run.frames)

    @classmethod
    def save_checkpoint(cls, run):
        Fuse.pass_by("save_checkpoint", run.frames)
        super().save_checkpoint()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "frames", "saved", "has_time_for_snapshots"),
    [
        ("on_rollout", 384, 256, True),
        ("on_update", 512, 512, True),
        ("on_update", 512, 512, False),
        ("on_update", 1024, 1024, False),
        ("after counting", 384, 384, False),
        ("the end of on_update", 384, 384, True),
        ("the end of on_update", 640, 512, False),
        ("evaluate", 512, 512, False),
        ("evaluate", 1024, 1024, False),
        ("on_evaluation", 512, 512, False),
        ("report", 256, 256, False),
        ("the end of report", 768, 768, False),
        ("the end of report", 512, 512, False),
        ("save_checkpoint", 1024, 1024, False),
    ],
)
def test_an_exception_anywhere_saves_and_the_resume_is_exact(
    fit, monkeypatch, capsys, place, frames, saved, has_time_for_snapshots
):
    monkeypatch.setattr(snapshots.Snapshots, "is_due", has_time_for_snapshots)
    monkeypatch.setattr(Fuse, "armed", (place, frames))
    with pytest.raises(Crash):
        fit(Fused, log_dir="a", callbacks=[Other, Shrink], **RHYTHM)
    assert f"failed, and saved at {saved:,} frames. To resume" in capsys.readouterr().err
    assert (summary_of("a")["status"], checkpoint_of("a")["frames"]) == ("failed", saved)
    resumed = Fused.train(log_dir="a", num_workers=0, num_threads=1)
    whole = fit(Fused, callbacks=[Other, Shrink], **RHYTHM)
    assert have_same_weights("a", whole["dir"])
    assert timeless_rows("a") == timeless_rows(whole["dir"])
    assert (resumed["best"], resumed["policy"]) == (whole["best"], whole["policy"])


def test_an_on_update_that_reads_the_rollout_is_never_called_without_it(fit, monkeypatch):
    class Reads(Callback):
        def on_update(self, run):
            Fuse.pass_by("here", run.frames)
            run.agent.actor[0].bias.data.add_(run.learner.rollouts.actions.mean())

    monkeypatch.setattr(Fuse, "armed", ("here", 384))
    with pytest.raises(Crash):
        fit(log_dir="a", callbacks=[Reads()])
    fit(log_dir="a", callbacks=[Reads()])
    assert have_same_weights("a", fit(callbacks=[Reads()])["dir"])


@pytest.mark.slow
def test_a_simulators_error_prints_the_command_last_and_that_continues(fit):
    settings = {"env": "tests.tasks:Faulty", "num_frames": 1024}
    kwargs = {"fault": "raise", "marker": "once", "at": 300}
    done = run_forked(*arguments(**settings), *(f"env_kwargs.{k}={v}" for k, v in kwargs.items()))
    assert done.returncode == 1 and "the simulator is on fire" in done.stderr
    command = shlex.split(done.stderr.splitlines()[-1])
    folder = next(each for each in command if each.startswith("log_dir=")).partition("=")[2]
    assert checkpoint_of(folder)["frames"] > 0
    assert TRAINERS.popen(command).wait(180) == 0
    assert have_same_weights(folder, fit(env_kwargs=kwargs, **settings)["dir"])


def test_weights_that_are_not_finite_are_never_saved(fit):
    class Spoil(Callback):
        def on_update(self, run):
            if run.frames == 384:
                run.agent.critic[0].weight.data[0, 0] = torch.inf

    with pytest.raises(UserError, match="finite"):
        fit(log_dir="a", callbacks=[Spoil()], save_interval=128)
    for path in Path("a").glob("*.pt"):
        assert all(each.isfinite().all() for each in read_checkpoint(path)["agent"].values())
    assert checkpoint_of("a")["frames"] >= 256


def test_an_on_end_that_raises_is_called_again_by_a_repeat(fit, monkeypatch):
    class Uploads(Callback):
        def on_end(self, run):
            Fuse.pass_by("on_end", run.frames)
            Path("uploaded").touch()

    monkeypatch.setattr(Fuse, "armed", ("on_end", 512))
    with pytest.raises(Crash):
        fit(log_dir="a", callbacks=[Uploads()])
    fit(log_dir="a", callbacks=[Uploads()])
    assert Path("uploaded").exists() and not Path("a/error.txt").exists()


def test_the_summary_of_a_failed_run_agrees_with_its_rows(fit, monkeypatch):
    monkeypatch.setattr(snapshots.Snapshots, "is_due", False)
    monkeypatch.setattr(Fuse, "armed", ("the end of report", 512))
    with pytest.raises(Crash):
        fit(Fused, log_dir="a", **RHYTHM)
    assert timeless_rows("a")[-1].items() <= summary_of("a").items()


def test_a_failure_removes_no_checkpoint(fit):
    with pytest.raises(Crash):
        fit(log_dir="a", save_interval=256, num_frames=1024, callbacks=[CrashAt(640)])
    names = sorted(path.name for path in Path("a").glob("*.pt"))
    assert names == ["checkpoint-256.pt", "checkpoint-512.pt", "checkpoint.pt"]
    fit(log_dir="a", num_frames=1024, callbacks=[])
    assert len(list(Path("a").glob("*.pt"))) == 2


def test_a_run_that_fails_at_once_can_be_given_other_settings(fit):
    with pytest.raises(UserError, match="on fire"):
        fit(log_dir="a", env=tasks.Faulty, env_kwargs={"fault": "raise", "at": 80})
    assert fit(log_dir="a", env=tasks.Task)["status"] == "finished"


@pytest.mark.parametrize("gamma", [0.99, 0.9])
def test_an_attempt_that_left_no_checkpoint_keeps_its_best_policy(fit, gamma):
    class Scripted(Trainer):
        @classmethod
        def evaluate(cls, run):
            return {"eval/return": run.frames}

    with pytest.raises(Crash):
        fit(Scripted, log_dir="a", eval_interval=128, callbacks=[KillAt(512)])
    before = Path("a/best.pt").read_bytes()
    with pytest.raises(Crash):
        fit(Scripted, log_dir="a", eval_interval=128, callbacks=[KillAt(256)], gamma=gamma)
    assert Path("a", "best.pt" if gamma == 0.99 else "best-384.pt").read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGXCPU", "SIGUSR2", "SIGALRM"])
def test_every_signal_that_can_be_caught_saves(name):
    number, log = getattr(signal, name), Path("a/metrics.jsonl")
    Path("main.py").write_text(
        f"import signal, briskrl\nsignal.signal({number}, signal.SIG_DFL)\nbriskrl.Trainer.cli()"
    )
    words = arguments(log_dir="a", num_frames=None, log_interval=128, num_workers=1)
    process = start_forked(*words, script="main.py", stderr=subprocess.PIPE, process_group=0)
    try:
        wait_for(lambda: log.exists() and log.stat().st_size)
        process.stderr.close()  # the terminal is gone too
        os.killpg(process.pid, number)
        assert process.wait(30) in (128 + number, 120)  # Python's own, if it cannot flush
    finally:
        process.kill()
    assert summary_of("a")["status"] == "interrupted" and checkpoint_of("a")["frames"] > 0


def test_under_nohup_a_hangup_is_ignored(fit):
    class HangUp(Callback):
        def on_update(self, run):
            signal.raise_signal(signal.SIGHUP)

    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert fit(callbacks=[HangUp()])["status"] == "finished"
    finally:
        signal.signal(signal.SIGHUP, before)


def test_output_that_cannot_be_written_saves(fit, monkeypatch):
    class Closed:
        def isatty(self):
            return False

        def write(self, text):
            raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    with monkeypatch.context() as patch, pytest.raises(BrokenPipeError):
        patch.setattr("sys.stdout", Closed())
        patch.setattr("sys.stderr", Closed())
        fit(log_dir="a", log_interval=256)
    assert checkpoint_of("a")["frames"] == 256
    fit(log_dir="a")
    assert timeless_rows("a") == timeless_rows(fit(log_interval=256)["dir"])


@pytest.mark.parametrize("raises", [False, True])
def test_a_signal_is_obeyed_though_the_environment_swallows_it(fit, monkeypatch, capsys, raises):
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(signals, "_INSISTING_SECONDS", 0.05)
    slow_steps = []

    class Swallows(tasks.Task):
        taken = 0

        def step(self, action):
            self.taken += 1
            if self.taken > 1200:
                if not slow_steps:
                    signal.raise_signal(signal.SIGINT)
                    assert "SIGINT received" in capsys.readouterr().err
                slow_steps.append(1)
                try:
                    time.sleep(5)
                except BaseException:
                    if raises:
                        raise RuntimeError("the integrator failed") from None
            return super().step(action)

    with pytest.raises(Interrupted):
        fit(env=Swallows, log_dir="a", num_envs=1, rollout_steps=500, num_frames=5000)
    assert len(slow_steps) <= 3 and summary_of("a")["status"] == "interrupted"
    assert checkpoint_of("a")["frames"] > 0


def test_a_second_ctrl_c_saves_too(fit):
    class Twice(Callback):
        def on_rollout(self, run):
            for _ in range(2 * (run.frames == 384)):
                signal.raise_signal(signal.SIGINT)
            assert run.frames < 384, "it waited for the update"

    with pytest.raises(Interrupted):
        fit(log_dir="a", callbacks=[Twice()])
    assert checkpoint_of("a")["frames"] == 256


def test_a_simulators_own_handler_is_called_after_the_save(fit):
    seen = []

    class Grabs(tasks.Task):
        def __init__(self):
            super().__init__()
            signal.signal(signal.SIGTERM, lambda *_: seen.append(checkpoint_of("a")["frames"]))

    class Terminate(Callback):
        def on_update(self, run):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted):
        fit(env=Grabs, log_dir="a", callbacks=[Terminate()])
    assert seen == [128]


@pytest.mark.slow
def test_ctrl_c_in_a_hydra_app_of_ones_own_is_no_error():
    words = "++num_frames=1e8", "++use_wandb=false", "++num_workers=0", "++log_interval=1000"
    script, pipe = ROOT / "examples/project/train.py", subprocess.PIPE
    with start_forked(*words, script=script, stderr=pipe, text=True) as process:
        wait_for(lambda: any(x.stat().st_size > 2000 for x in Path().rglob("metrics.jsonl")))
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=30)[1]
    assert process.returncode == 130 and "Traceback" not in errors
    (saved,) = Path().rglob("checkpoint.pt")
    frames = read_checkpoint(saved)["frames"]
    again = [*shlex.split(errors.splitlines()[-1]), f"++num_frames={frames + 1}"]
    assert TRAINERS.popen(again).wait(180) == 0
    assert read_checkpoint(saved)["frames"] > frames


@pytest.mark.slow
def test_the_jobs_of_a_sweep_whose_parent_is_killed_save_and_end():
    words = "sweep=joblib", "hydra.launcher.n_jobs=2", "seed=1,2,3"
    with started(*words, *arguments(log_dir="a", num_frames=None, log_interval=128)) as process:
        logs = [Path(f"a/seed={seed}/metrics.jsonl") for seed in (1, 2)]
        wait_for(lambda: all(each.exists() and each.stat().st_size for each in logs))
        children = psutil.Process(process.pid).children()
        process.kill()
        wait_for(lambda: all((each.parent / "summary.json").exists() for each in logs))
    for each in logs:
        assert summary_of(each.parent)["status"] == "interrupted"
        assert checkpoint_of(each.parent)["frames"] > 0
    for child in children:
        with suppress(psutil.NoSuchProcess):
            assert child.status() == "zombie"


def test_only_files_that_the_run_wrote_are_removed(fit):
    class Keeps(Callback):
        def on_update(self, run):
            if run.frames == 256:
                torch.save({"mine": 1}, run.log_dir / "checkpoint-1.pt")
                torch.save({"mine": 2}, run.log_dir / "checkpoint-999999.pt")
                shutil.copy(run.log_dir / "checkpoint.pt", run.log_dir / "checkpoint-128.pt")

    settings = {"log_dir": "a", "save_interval": 128, "callbacks": [Keeps()]}
    fit(**settings, num_frames=768)
    Path("a/checkpoint.pt").write_bytes(b"damaged")
    fit(**settings, num_frames=1024)
    names = {path.stem.removeprefix("checkpoint") for path in Path("a").glob("*.pt")}
    assert names == {"", "-1", "-128", "-896", "-999999"}


def test_a_copy_of_a_run_gets_its_own_id_and_a_moved_run_keeps_its(fit):
    def id_after_resume(folder):
        fit(log_dir=folder, num_frames=1024)
        return Path(folder, ".briskrl").read_text()

    fit(log_dir="a")
    own = Path("a/.briskrl").read_text()
    shutil.copytree("a", "copy")
    assert id_after_resume("copy") == id_after_resume("copy") != own
    os.rename("a", "moved")
    assert id_after_resume("moved") == own
