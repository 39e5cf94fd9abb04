"""A resume keeps everything, or the run has said what it would lose."""

import errno
import fcntl
import os
import signal
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, namedtuple
from pathlib import Path

import pytest
import torch

from briskrl import Callback, Trainer, UserError
from briskrl.errors import Interrupted
from briskrl.settings.resume_command import join
from briskrl.storage import lock
from briskrl.storage.checkpoints import pack, unpack
from tests import tasks
from tests.helpers import Crash, KillAt, Watch, have_same_weights, rows, summary_of, timeless_rows


class At(Callback):
    def __init__(self, frames, act):
        self.frames, self.act = frames, act

    def on_update(self, run):
        if run.frames == self.frames:
            self.act(run)


def test_containers_come_back_as_their_own_types(capsys):
    state = {"a": Counter("aab"), "b": defaultdict(list, x=[1]), "c": OrderedDict(z=1, y=2)}
    back = unpack(pack(state))
    assert back == state and list(map(type, back.values())) == list(map(type, state.values()))
    assert back["b"]["new"] == [] and not capsys.readouterr().err
    pack({"point": namedtuple("Point", "x")(1)})
    assert "state['point'], a Point, back as a plain tuple" in capsys.readouterr().err


def test_what_cannot_be_saved_is_named_once_at_the_first_checkpoint(fit, capsys):
    def change(run):
        run.envs.set_attr("folder", Path())
        run.envs.env_method("set_curriculum", 2)

    with pytest.raises(Crash):
        fit(env=tasks.Level, save_interval=128, callbacks=[At(128, change), KillAt(384)])
    (line,) = [each for each in capsys.readouterr().err.splitlines() if "would lose" in each]
    assert all(name in line for name in ("as folder", "'set_curriculum'"))


def test_a_plain_run_has_nothing_to_lose(fit, capsys):
    fit(env=tasks.Seasons, eval_interval=256)
    assert "would lose" not in capsys.readouterr().err


@pytest.mark.slow
def test_evaluations_environments_keep_their_values_and_their_state(fit):
    raise_level = At(128, lambda run: run.eval_envs.set_attr("level", torch.tensor(3)))
    for env in (tasks.Level, tasks.Seasons):
        settings = {
            "env": env,
            "eval_interval": 128,
            "eval_episodes": 3,
            "callbacks": [raise_level],
        }
        whole, halves = fit(**settings)["dir"], fit(**settings, num_frames=256)["dir"]
        fit(**settings, log_dir=halves)
        lengths = [[(x["eval/return"], x["eval/length"]) for x in rows(f)] for f in (whole, halves)]
        assert lengths[0] == lengths[1]


class Sized(tasks.Seasons):
    def __init__(self, size=0):
        self.episodes = size

    def info(self):
        return {"success": self.episodes % 2}


def test_the_state_of_every_tasks_environment_is_kept(fit):
    curriculum = {"kind": "adaptive", "tasks": [{"env_kwargs": {"size": n}} for n in range(12)]}
    settings = {"env": Sized, "curriculum": curriculum, "num_envs": 2}
    whole, halves = fit(**settings)["dir"], fit(**settings, num_frames=256)["dir"]
    fit(**settings, log_dir=halves)
    assert have_same_weights(whole, halves)


def test_a_restarted_worker_keeps_what_set_attr_gave(fit):
    def kill(run):
        run.envs.set_attr("level", 7)
        os.kill(run.envs.workers[0].process.pid, signal.SIGKILL)

    watch = Watch()
    fit(env=tasks.Level, num_workers=2, worker_restarts=1, callbacks=[At(128, kill), watch])
    assert {episode.return_ for episode in watch.episodes[-20:]} == {28}


def test_a_steering_edit_holds_from_its_own_frame_after_a_resume(fit, tmp_path):
    edit = At(768, lambda run: (run.log_dir / "steer.yaml").write_text("learning_rate: 0.01"))
    settings = {"num_frames": 1280, "save_interval": 512, "log_interval": 128}
    whole = fit(**settings, callbacks=[edit])["dir"]
    with pytest.raises(Crash):
        fit(**settings, callbacks=[edit, KillAt(1024)], log_dir=tmp_path / "a")
    fit(**settings, callbacks=[], log_dir=tmp_path / "a")
    assert timeless_rows(tmp_path / "a") == timeless_rows(whole)


def signal_at(frames, *numbers):
    return At(frames, lambda run: [os.kill(os.getpid(), number) for number in numbers])


def test_a_signal_in_the_last_update_still_stops_whatever_comes_next(fit, tmp_path):
    with pytest.raises(Interrupted):
        fit(callbacks=[signal_at(512, signal.SIGTERM)], log_dir=tmp_path / "a")
    assert summary_of(tmp_path / "a")["status"] == "finished"


def test_a_second_interrupt_raises_and_leaves_the_process_alive(fit, monkeypatch):
    monkeypatch.setattr("hydra.core.hydra_config.HydraConfig.initialized", lambda: False)
    monkeypatch.setattr(os, "_exit", pytest.fail)
    with pytest.raises(KeyboardInterrupt):
        fit(callbacks=[signal_at(256, signal.SIGINT, signal.SIGINT)])


BUFFERED = {"failure_buffer": {"size": 99}, "success_return": 99, "html_report": True}


def test_a_signal_writes_the_buffer_and_the_report(fit, tmp_path):
    with pytest.raises(Interrupted):
        fit(**BUFFERED, callbacks=[signal_at(256, signal.SIGTERM)], log_dir=tmp_path / "a")
    short = fit(**BUFFERED, num_frames=256)["dir"] / "failure_buffer.jsonl"
    assert (tmp_path / "a/failure_buffer.jsonl").read_text() == short.read_text() != ""
    assert (tmp_path / "a/report.html").exists()


def test_a_run_that_died_after_its_last_checkpoint_is_completed(fit, tmp_path):
    class Dies(Trainer):
        @classmethod
        def save_checkpoint(cls, run):
            super().save_checkpoint()
            raise Crash

    with pytest.raises(Crash):
        fit(Dies, **BUFFERED | {"html_report": False}, log_dir=tmp_path / "a")
    run = fit(**BUFFERED, log_dir=tmp_path / "a")
    assert (run["status"], run["frames"]) == ("finished", 512)
    assert (tmp_path / "a/failure_buffer.jsonl").read_text()
    assert "finished at 512" in (tmp_path / "a/report.html").read_text()


def test_under_submitit_sigterm_saves_and_the_signal_after_it_requeues(fit, monkeypatch, tmp_path):
    requeued = []
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    before = signal.signal(signal.SIGUSR2, lambda *_: requeued.append(True))
    callbacks = [signal_at(128, signal.SIGTERM), signal_at(384, signal.SIGUSR2)]
    try:
        with pytest.raises(Interrupted):
            fit(callbacks=callbacks, log_dir=tmp_path / "a")
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert requeued and (tmp_path / "a/checkpoint-128.pt").exists()


def test_a_file_that_is_open_elsewhere_is_replaced_once_it_is_free(fit, monkeypatch):
    replace, refusals = Path.replace, [PermissionError()] * 3

    def as_on_windows(self, target):
        if refusals:
            raise refusals.pop()
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    assert fit()["status"] == "finished" and not refusals


def test_a_command_is_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert (
        join([r"C:\py\python.exe", r"log_dir=C:\my runs"])
        == r'C:\py\python.exe "log_dir=C:\my runs"'
    )


def test_a_lock_that_is_held_for_an_instant_refuses_nobody(tmp_path):
    with open(tmp_path / ".lock", "w") as glance:
        fcntl.flock(glance, fcntl.LOCK_EX)
        assert lock.is_locked(tmp_path)
        threading.Timer(0.01, fcntl.flock, (glance, fcntl.LOCK_UN)).start()
        lock.lock_folder(tmp_path).release()
    assert not lock.is_locked(tmp_path)


@pytest.mark.slow
def test_without_flock_a_live_lock_holds_and_a_dead_nodes_runs_out(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no flock")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    held = lock.lock_folder(tmp_path)
    with pytest.raises(UserError, match="Another process"):
        lock.lock_folder(tmp_path)
    assert lock.is_locked(tmp_path)
    marker = (tmp_path / ".lease").read_text()
    held.release()
    assert not lock.is_locked(tmp_path)
    (tmp_path / ".lease").write_text(marker.replace(os.uname().nodename, "another-node"))
    held = lock.lock_folder(tmp_path)
    assert held.is_locked
    held.release()


def test_state_that_a_state_dict_leaves_out_is_named(fit, capsys):
    class Incomplete(tasks.Seasons):
        def load_state_dict(self, state):
            pass

    fit(env=Incomplete, eval_interval=512)
    assert "keeps between episodes" in capsys.readouterr().err


def test_a_simulator_that_resets_a_signals_handler_does_not_keep_it(fit):
    class Rude(tasks.Task):
        def __init__(self):
            self.length = 5
            signal.signal(signal.SIGINT, signal.default_int_handler)

    with pytest.raises(Interrupted):
        fit(env=Rude, callbacks=[signal_at(256, signal.SIGINT)])
