"""A run that is stopped and continued equals one that never stopped."""

import random
import time
from collections import deque

import numpy as np
import pytest
import torch

from briskrl import Callback, UserError, train
from briskrl.sampling.episodes import EpisodeTracker
from tests import tasks
from tests.helpers import (
    QUICK,
    Crash,
    KillAt,
    arguments,
    checkpoint_of,
    have_same_weights,
    rows,
    run_forked,
    start_forked,
    summary_of,
    timeless_rows,
    wait_for,
)

ENVS = {
    "CartPole-v1": {"recurrent": "lstm", "stagger_steps": 150, "rollout_steps": 16},
    "LunarLander-v3": {"optimizer": "rmsprop"},
    "Hopper-v5": {"schedule": {"learning_rate": "linear", "clip_param": "cosine"}},
    "MiniGrid-DoorKey-5x5-v0": {"encoder": "mlp", "max_episode_steps": 70},
}
RHYTHM = {"num_frames": 1024, "save_interval": 256, "log_interval": 300, "eval_interval": 500}
RHYTHM |= {"eval_episodes": 2, "eval_steps": 20}


def assert_same_run(first, second):
    assert have_same_weights(first, second)
    assert timeless_rows(first) == timeless_rows(second)


def crash_and_continue(fit, folder, crashes=(384, 896), callbacks=list, **settings):
    for frames in crashes:
        with pytest.raises(Crash):
            fit(log_dir=folder, callbacks=[*callbacks(), KillAt(frames)], **settings)
    return fit(log_dir=folder, callbacks=callbacks(), **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "backend", "num_workers"),
    [
        ("CartPole-v1", "fused", 2),
        ("CartPole-v1", "torch", 0),
        ("LunarLander-v3", "fused", 0),
        ("LunarLander-v3", "torch", 2),
        ("Hopper-v5", "fused", 2),
        ("Hopper-v5", "torch", 0),
        ("MiniGrid-DoorKey-5x5-v0", "fused", 0),
        ("MiniGrid-DoorKey-5x5-v0", "torch", 2),
    ],
)
def test_a_continued_run_is_the_same_bit_for_bit(fit, tmp_path, backend, num_workers, env, capsys):
    settings = {"env": env, "backend": backend, **RHYTHM, **ENVS[env]}
    crash_and_continue(fit, tmp_path / "a", (640,), num_workers=num_workers, **settings)
    assert "fresh" not in capsys.readouterr().err
    assert_same_run(tmp_path / "a", fit(**settings)["dir"])


@pytest.mark.slow
def test_real_kills_at_random_moments_change_nothing(fit, tmp_path):
    settings = {"num_frames": 30_000, "save_interval": 1000, "log_interval": 700, "num_workers": 1}
    settings |= {"eval_interval": 20_000, "eval_episodes": 2}
    generator, metrics = random.Random(0), tmp_path / "a/metrics.jsonl"
    for lines in (4, 12, 20):
        process = start_forked(*arguments(log_dir="a", **settings))
        try:
            wait_for(lambda n=lines: metrics.exists() and metrics.read_text().count("\n") > n)
            time.sleep(generator.uniform(0, 0.05))
        finally:
            process.kill()
        assert process.wait() == -9
        assert summary_of("a")["status"] == "interrupted"
    settings["num_workers"] = 0
    assert_same_run(fit(log_dir=tmp_path / "a", **settings)["dir"], fit(**settings)["dir"])


@pytest.mark.slow
def test_callbacks_and_environments_get_their_state_back(fit, tmp_path, num_workers):
    class Tally(Callback):
        def __init__(self):
            self.state = {"recent": deque(maxlen=3), "total": np.float64(0), "seen": set()}

        def on_episode(self, run, episode):
            self.state["recent"].append(episode.length)
            self.state["total"] += episode.return_ * random.random() * np.random.rand()
            self.state["seen"].add(episode.length)
            run.log(
                "tally", self.state["total"] + sum(self.state["recent"]) + len(self.state["seen"])
            )

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    settings = {"env": tasks.Seasons, "num_workers": num_workers, **RHYTHM, "eval_interval": None}
    crash_and_continue(fit, tmp_path / "a", callbacks=lambda: [Tally()], **settings)
    assert_same_run(tmp_path / "a", fit(callbacks=[Tally()], **settings)["dir"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": tasks.GlobalNoise}, "4 of 4 environments start a fresh episode"),
        ({"env": tasks.Task, "env_kwargs": {"length": 1000}}, "or is over 40 steps long"),
        ({"seed_episodes": False}, "every environment starts a fresh one"),
        ({"vec_env": "dummy"}, "every environment starts a fresh one"),
    ],
)
def test_episodes_that_cannot_be_replayed_start_afresh_with_one_line(
    fit, tmp_path, capsys, monkeypatch, settings, message
):
    monkeypatch.setattr(EpisodeTracker, "LONGEST", 40)
    run = crash_and_continue(fit, tmp_path / "a", (384,), **settings, **RHYTHM)
    assert capsys.readouterr().err.count(message) == 1
    assert run["frames"] == 1024


@pytest.mark.slow
def test_a_falling_rate_goes_on_from_where_it_stopped(fit, tmp_path):
    settings = {
        "num_frames": 10_240,
        "learning_rate": 1e-3,
        "schedule": {"learning_rate": "linear"},
    }
    crash_and_continue(
        fit, tmp_path / "a", (5504,), save_interval=5120, log_interval=128, **settings
    )
    found = rows(tmp_path / "a")
    assert [row["frames"] for row in found] == list(range(128, 10_241, 128))
    assert [row["schedule/learning_rate"] for row in found] == pytest.approx(
        1e-3 * (1 - np.arange(80) / 80)
    )
    assert np.diff([row["time/seconds"] for row in found]).min() > 0


def test_a_larger_budget_makes_no_jump_in_a_schedule(fit, tmp_path):
    settings = {"schedule": {"learning_rate": "linear"}, "log_interval": 128, "save_interval": 128}
    with pytest.raises(Crash):
        fit(
            log_dir=tmp_path / "a",
            num_frames=1280,
            learning_rate=1,
            callbacks=[KillAt(768)],
            **settings,
        )
    fit(log_dir=tmp_path / "a", num_frames=2048, learning_rate=1, callbacks=[], **settings)
    rates = [row["schedule/learning_rate"] for row in rows(tmp_path / "a")]
    assert rates == pytest.approx([1, 0.9, 0.8, 0.7, *np.arange(12, 0, -1) * 0.05])


def test_schedules_of_each_form(fit):
    schedule = {"entropy_coef": [[128, 1], [384, 0]], "clip_param": "cosine"}
    found = rows(fit(schedule=schedule, entropy_coef=0.1, log_interval=128)["dir"])
    assert [row["schedule/entropy_coef"] for row in found] == pytest.approx([0.1, 0.1, 0.05, 0])
    assert [row["schedule/clip_param"] for row in found] == pytest.approx(
        [0.2, 0.1707, 0.1, 0.0293], abs=1e-4
    )


def test_a_finished_run_does_nothing_and_a_larger_budget_extends_it(fit, tmp_path, capsys):
    folder = tmp_path / "a"
    first = fit(log_dir=folder, log_interval=256)
    files = {path: path.read_bytes() for path in folder.glob("[!.]*")}
    assert fit(log_dir=folder, log_interval=256) == first
    assert "A larger num_frames extends it" in capsys.readouterr().err
    assert files == {path: path.read_bytes() for path in folder.glob("[!.]*")}
    fit(log_dir=folder, num_frames=1024, log_interval=256)
    assert_same_run(folder, fit(num_frames=1024, log_interval=256)["dir"])


def test_a_run_that_reached_its_target_stays_finished(fit, tmp_path):
    settings = {"env": tasks.Task, "best_metric": "train/return", "log_interval": 128}
    for _ in range(2):
        assert fit(log_dir=tmp_path / "a", stop_at=5, **settings)["frames"] == 128
    assert fit(log_dir=tmp_path / "a", stop_at=6, **settings)["frames"] == 512


def test_a_change_that_would_alter_the_run_is_refused_by_name(fit, tmp_path):
    def make(scratch):
        return tasks.Task()

    settings = {"env": make, "log_dir": tmp_path / "a", "env_kwargs": {"scratch": "/job/1"}}
    fit(**settings)
    before = (tmp_path / "a/config.yaml").read_text()
    settings |= {"num_frames": 1024, "env_kwargs": {"scratch": "/job/2"}}
    with pytest.raises(UserError) as caught:
        fit(gamma=0.9, **settings)
    for piece in ("gamma: 0.99 in the run, 0.9 now", "env_kwargs.scratch: /job/1", "load_path="):
        assert piece in str(caught.value)
    assert (tmp_path / "a/config.yaml").read_text() == before
    assert summary_of(tmp_path / "a")["status"] == "finished"
    free = {"num_workers": 2, "log_interval": 7, "eval_interval": 256, "backend": "torch"}
    assert fit(resume_ignore=["env_kwargs.scratch"], **free, **settings)["frames"] == 1024


@pytest.mark.slow
def test_a_key_that_is_not_given_keeps_the_runs_own_value(fit, capsys):
    own = {
        "env": "tests.tasks:NameIt",
        "gamma": 0.5,
        "schedule": {"clip_param": [[0, 1], [999, 0]]},
    }
    short = {"rollout_steps": 8, "num_envs": 16}
    folder = fit(**own, **short, recurrent=True, log_interval=128)["dir"]
    fit(**short, log_dir=folder, num_frames=1024)
    assert (
        "keeps its own env=tests.tasks:NameIt, recurrent=gru, gamma=0.5" in capsys.readouterr().err
    )
    assert have_same_weights(folder, fit(**own, **short, recurrent=True, num_frames=1024)["dir"])
    assert checkpoint_of(folder)["settings"]["log_interval"] == 128
    with pytest.raises(UserError, match=r"gamma: 0\.5 in the run, 0\.99 now"):
        fit(**short, log_dir=folder, num_frames=2048, gamma=0.99)


@pytest.mark.parametrize("order", [("fused", "torch"), ("torch", "fused")])
def test_a_run_moves_between_back_ends_with_its_optimiser(fit, tmp_path, order):
    for frames, backend in zip((256, 512), order, strict=True):
        fit(log_dir=tmp_path / "a", num_frames=frames, backend=backend)
    found, expected = (checkpoint_of(each) for each in (tmp_path / "a", fit()["dir"]))
    torch.testing.assert_close(found["agent"], expected["agent"], rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(
        found["optimizer"]["state"], expected["optimizer"]["state"], rtol=1e-3, atol=1e-6
    )


def test_a_checkpoint_in_log_dir_wins_over_load_path(fit, tmp_path):
    source = fit(hidden_size=8)["dir"]
    fit(load_path=source, log_dir=tmp_path / "a")
    source.rename(tmp_path / "moved")
    assert fit(load_path=source, log_dir=tmp_path / "a", num_frames=1024)["frames"] == 1024


def test_two_processes_cannot_write_to_one_folder(fit, tmp_path):
    class Second(Callback):
        def on_start(self, run):
            self.done = run_forked(*arguments(log_dir=run.log_dir, callbacks="[]"))

    second = Second()
    assert fit(callbacks=[second])["status"] == "finished"
    assert second.done.returncode == 1
    assert "Another process is using" in second.done.stderr


@pytest.mark.parametrize("name", ["config.yaml", "checkpoint.pt", "metrics.jsonl"])
def test_someone_elses_files_are_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("precious")
    with pytest.raises(UserError, match=name):
        train(**QUICK, log_dir=tmp_path)
    assert (tmp_path / name).read_text() == "precious"
    assert [path.name for path in tmp_path.glob("[!.]*")] == [name]


@pytest.mark.slow
def test_starting_over_is_never_silent_nor_over_a_result(fit, tmp_path, capsys):
    crash_and_continue(fit, tmp_path / "a", (256,), eval_interval=256)
    assert "left no checkpoint: starting from frame 0" in capsys.readouterr().err
    (tmp_path / "a/checkpoint.pt").unlink()
    with pytest.raises(UserError, match="whose checkpoints are gone"):
        fit(log_dir=tmp_path / "a")
