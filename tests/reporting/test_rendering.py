import os

import imageio_ffmpeg
import numpy as np
import pytest

from briskrl import UserError
from tests import tasks
from tests.helpers import have_same_weights
from tests.reporting.wandb_files import wandb_runs


@pytest.fixture(autouse=True)
def _headless(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)


def brightness(video):
    _, *frames = imageio_ffmpeg.read_frames(video)
    return [np.frombuffer(frame, np.uint8).mean() for frame in frames]


@pytest.mark.slow
def test_without_a_display_episodes_become_videos_and_training_is_unchanged(fit, capsys):
    settings = {"env": tasks.Film, "eval_interval": 512, "eval_deterministic": False}
    run = fit(render=True, render_eval=True, use_wandb=True, eval_suites={"other": {}}, **settings)
    videos = sorted((run["dir"] / "videos").iterdir())
    names = [video.stem.partition("-seed")[0] for video in videos]
    assert names == ["eval-0", "eval-512", "eval-other-0", "eval-other-512", "train-128"]
    for video in videos:
        assert brightness(video) == pytest.approx([0, 40, 80, 120, 160, 200], abs=3)
    assert "differently" not in capsys.readouterr().err
    assert (
        sum(
            any(key.startswith("video/") for key in row)
            for row in wandb_runs(run["dir"])[0]["history"]
        )
        == 5
    )
    assert have_same_weights(run["dir"], fit(**settings)["dir"])


def test_the_asynchronous_samplers_episodes_are_drawn_as_they_were_played(fit, capsys):
    settings = {"sampler": "async", "num_workers": 2, "rollout_steps": 2, "num_frames": 128}
    run = fit(env=tasks.Film, render=True, **settings)
    (video,) = (run["dir"] / "videos").iterdir()
    assert brightness(video) == pytest.approx([0, 40, 80, 120, 160, 200], abs=3)
    assert "differently" not in capsys.readouterr().err


def test_eval_mode_records_a_real_environment(fit):
    run = fit(mode="eval", load_path=fit()["dir"], render=True, eval_seeds=[7])
    assert len(brightness(run["dir"] / "videos/eval-0-seed7.mp4")) == run["eval/length"] + 1


def test_with_a_display_the_episode_is_drawn_in_a_window_by_another_process(
    fit, tmp_path, monkeypatch
):
    monkeypatch.setenv("DISPLAY", ":99")
    run = fit(env=tasks.Film, env_kwargs={"log": "drawn"})
    shown = fit(mode="eval", load_path=run["dir"], render=True, render_episodes=2)
    processes = (tmp_path / "drawn").read_text().split()
    assert len(processes) == 10 and str(os.getpid()) not in processes
    assert not (shown["dir"] / "videos").exists()


def test_an_environment_that_cannot_draw_does_not_stop_the_run(fit, capsys):
    assert fit(env=tasks.Task, render=True)["status"] == "finished"
    assert capsys.readouterr().err.count("rendering failed") == 1


def test_it_is_refused_where_episodes_cannot_be_played_again(fit):
    with pytest.raises(UserError, match="seed_episodes=true"):
        fit(render=True, seed_episodes=False)
