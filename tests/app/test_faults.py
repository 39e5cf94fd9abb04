"""Signals, and environments that go wrong, in real processes."""

import os
import shlex
import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest

from briskrl import Callback, UserError
from tests import tasks
from tests.forks import TRAINERS
from tests.helpers import (
    Watch,
    arguments,
    checkpoint_of,
    have_same_weights,
    rows,
    start_forked,
    summary_of,
    timeless_rows,
    wait_for,
)


@contextmanager
def started(*args):
    """Run the trainer as a process group of its own, and check that all of it ends."""
    process = start_forked(*args, stderr=subprocess.PIPE, text=True, process_group=0)

    def survivors():
        found = []
        for each in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.Error):
                found += [each] * (
                    os.getpgid(each.pid) == process.pid and each.status() != "zombie"
                )
        return found

    try:
        yield process
        wait_for(lambda: not survivors(), 10)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_and_prints_the_command_that_continues(fit, tmp_path, number):
    folder = tmp_path / "my run"
    settings = {"num_frames": 10**7, "log_interval": 256, "num_workers": 2, "eval_interval": 10**6}
    with started(*arguments(log_dir=folder, **settings)) as process:
        wait_for(
            lambda: (
                (folder / "metrics.jsonl").exists()
                and (folder / "metrics.jsonl").stat().st_size > 3000
            )
        )
        os.killpg(process.pid, number)
        _, errors = process.communicate(timeout=30)
    assert process.returncode == 128 + number
    assert "Traceback" not in errors
    frames = checkpoint_of(folder)["frames"]
    assert frames >= rows(folder)[-1]["frames"] > 0
    assert (summary_of(folder)["status"], summary_of(folder)["frames"]) == ("interrupted", frames)

    again = [*shlex.split(errors.splitlines()[-1]), f"num_frames={frames + 512}", "num_workers=0"]
    assert TRAINERS.popen(again).wait(180) == 0
    whole = fit(**settings | {"num_frames": frames + 512, "num_workers": 0})["dir"]
    assert have_same_weights(folder, whole)
    assert timeless_rows(folder) == timeless_rows(whole)


@pytest.mark.slow
def test_a_signal_does_not_wait_for_an_environment_that_hangs(fit, tmp_path, num_workers):
    settings = {"env": "tests.tasks:Faulty", "num_frames": 2048, "num_workers": num_workers}
    kwargs = {"fault": "hang", "marker": "hung", "at": 300}
    with started(
        *arguments(log_dir="a", **settings), *(f"env_kwargs.{k}={v}" for k, v in kwargs.items())
    ) as process:
        wait_for((tmp_path / "hung").exists)
        process.terminate()
        process.communicate(timeout=30)
    assert (process.returncode, summary_of("a")["status"]) == (143, "interrupted")
    assert checkpoint_of("a")["frames"] == summary_of("a")["frames"]
    fit(log_dir=tmp_path / "a", env_kwargs=kwargs, **settings)
    assert have_same_weights("a", fit(env_kwargs=kwargs, **settings)["dir"])


def test_a_second_ctrl_c_exits_at_once(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import pathlib, time\nclass Stuck:\n"
        "    def on_update(self, run): pathlib.Path('training').touch()\n"
        "    def on_end(self, run): pathlib.Path('ending').touch(); time.sleep(1e6)\n"
    )
    with started(
        *arguments(log_dir="a", num_frames=None), "callbacks=[{_target_:stuck.Stuck}]"
    ) as process:
        for marker in ("training", "ending"):
            wait_for((tmp_path / marker).exists)
            process.send_signal(signal.SIGINT)
        assert process.wait(timeout=30) == 130
    assert checkpoint_of("a")["frames"] > 0


def test_in_python_an_interrupt_is_a_keyboard_interrupt_and_the_handler_is_put_back(fit, tmp_path):
    class Press(Callback):
        def on_rollout(self, run):
            if run.frames == 256:
                signal.raise_signal(signal.SIGINT)

    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        fit(log_dir=tmp_path / "a", callbacks=[Press()])
    assert checkpoint_of(tmp_path / "a")["frames"] == 256
    assert signal.getsignal(signal.SIGINT) is before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "pieces"),
    [
        (
            "raise",
            [
                "Environment 1 (seed 1",
                "frame 397",
                "tasks.py",
                "ValueError: the simulator is on fire",
            ],
        ),
        ("exit", ["Environment 1 (seed 1", "it called exit()"]),
        ("crash", ["Environments 0 to 1 (frame 396)", "killed by SIGKILL"]),
        ("hang", ["Environments 0 to 1 (frame 396)", "no answer within env_timeout=3 seconds"]),
    ],
)
def test_a_fault_in_a_worker_is_named_and_no_process_is_left(fault, pieces):
    settings = {
        "env": "tests.tasks:Faulty",
        "num_workers": 2,
        "env_timeout": 3,
        "normalize_obs": False,
    }
    with started(
        *arguments(log_dir="a", save_interval=128, **settings), f"env_kwargs.fault={fault}"
    ) as process:
        _, errors = process.communicate(timeout=90)
    assert process.returncode == 1
    assert all(piece in errors for piece in pieces), errors
    assert "briskrl/" not in errors
    assert (summary_of("a")["status"], checkpoint_of("a")["frames"]) == ("failed", 384)


@pytest.mark.slow
@pytest.mark.parametrize("at", [97, 98], ids=["mid-episode", "final"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan reward", "the reward is nan"),
        ("nan observation", "entry 0 of the observation is nan"),
        ("inf observation", "entry 0 of the observation is inf"),
        ("shape", r"observation has shape \(2,\), but its space says \(1,\)"),
    ],
)
def test_an_impossible_value_stops_the_run_before_the_weights(
    fit, tmp_path, backend, fault, message, at
):
    settings = {"env": tasks.Faulty, "env_kwargs": {"fault": fault, "at": at}, "backend": backend}
    settings |= {
        "save_interval": 128,
        "normalize_obs": False,
        "num_workers": 2 * (backend == "fused" and at == 97),
    }
    watch = Watch()
    with pytest.raises(
        UserError, match=rf"Environment 1 \(seed \d+, frame 3(85|89|93)\): {message}"
    ):
        fit(log_dir=tmp_path / "a", callbacks=[watch], **settings)
    state = checkpoint_of(tmp_path / "a")
    assert state["frames"] == 384
    assert all(
        weight.equal(state["agent"][name]) for name, weight in watch.run.agent.state_dict().items()
    )


def test_the_seed_in_the_message_is_the_failing_episodes(fit):
    class Telling(tasks.Counting):
        def reset(self, *, seed=None, options=None):
            self.seed, self.resets = seed, getattr(self, "resets", 0) + 1
            return super().reset(seed=seed)

        def pay(self, action):
            assert self.resets < 4, f"it was {self.seed}"
            return 1

    with pytest.raises(UserError, match=r"(?s)\(seed (\d+), frame.*it was \1\b"):
        fit(env=Telling, normalize_obs=False)


def test_restarts_are_bounded(fit, capsys):
    with pytest.raises(UserError, match="killed by SIGKILL"):
        fit(
            env=tasks.Faulty,
            env_kwargs={"fault": "crash"},
            num_workers=2,
            worker_restarts=2,
            num_frames=10**4,
        )
    assert capsys.readouterr().err.count("Restarting that worker") == 2
