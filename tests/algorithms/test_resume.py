"""A run continues bit for bit, with its replay buffer."""

import json
import shutil
import signal
from functools import partial

import pytest

from briskrl import Callback, UserError, load_policy, train
from briskrl.app import buffer_files
from briskrl.app.snapshots import Snapshots
from briskrl.errors import Interrupted
from briskrl.storage.checkpoints import read_checkpoint
from briskrl.storage.chunks import ChunkFolder
from examples.bit_flipping import BitFlipping
from tests.algorithms.conftest import small
from tests.algorithms.tasks import Flash
from tests.helpers import (
    Crash,
    KillAt,
    checkpoint_of,
    have_same_weights,
    start_forked,
    timeless_rows,
    wait_for,
)
from tests.tasks import Counting

WRAPS = {"num_frames": 1200, "save_interval": 200, "log_interval": 200}


def chunks_in(folder):
    return sorted((folder / "replay_buffer").rglob("*.npz"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("dqn", {"num_envs": 3, "replay_buffer": {"priority": 0.6}, "normalize_reward": True}),
        ("dqn", {"env": BitFlipping, "replay_buffer": {"hindsight": True, "n_step": 1}}),
        ("dqn", {"env": Flash, "frame_stack": 3, "replay_buffer": {"updates_per_frame": 0.1}}),
        ("r2d1", {"recurrent": "lstm"}),
        ("sac", {"exploration": "colored", "schedule": {"learning_rate": "linear"}}),
        ("td3", {"backend": "torch", "replay_buffer": {"updates_per_frame": 0.07}}),
    ],
)
def test_a_crashed_run_continues_to_the_same_result(learn, tmp_path, algorithm, settings):
    whole = learn(algorithm, **WRAPS, **settings)["dir"]
    stopped = {"log_dir": tmp_path / "stopped", **WRAPS, **settings}
    with pytest.raises(Crash):
        learn(algorithm, **stopped, callbacks=[KillAt(900)])
    learn(algorithm, **stopped, callbacks=[])
    assert have_same_weights(whole, tmp_path / "stopped")
    assert timeless_rows(whole) == timeless_rows(tmp_path / "stopped")


@pytest.mark.slow
def test_an_environment_that_was_probed_beside_evaluations_plays_on(learn, fit):
    passes = {"env": Counting, "eval_interval": 10**6, "eval_episodes": 1, "log_interval": 200}
    for run in (partial(learn, "dqn"), partial(fit, num_envs=1, rollout_steps=100)):
        whole, short = (run(**passes, num_frames=frames)["dir"] for frames in (600, 200))
        run(**passes, num_frames=600, log_dir=short)
        assert timeless_rows(short)[-1]["train/return"] == 5
        assert have_same_weights(whole, short)


def test_a_run_is_extended_exactly_from_within_a_round_and_by_its_folder_alone(learn):
    whole, short = (learn("dqn", num_frames=frames, log_interval=frames) for frames in (800, 332))
    assert short["frames"] == 332
    train(log_dir=short["dir"], num_frames=800, use_wandb=False, html_report=False)
    assert have_same_weights(whole["dir"], short["dir"])


def test_a_signal_within_a_round_saves_the_snapshot_though_the_ring_has_moved_on(
    learn, tmp_path, monkeypatch
):
    monkeypatch.setattr(Snapshots, "is_due", True)

    class Interrupt(Callback):
        def on_rollout(self, run):
            if run.frames == 588:
                raise Interrupted(signal.SIGTERM)

    own = {"replay_buffer": {"size": 150}, "num_frames": 800}
    with pytest.raises(Interrupted):
        learn("dqn", **own, log_dir=tmp_path / "stopped", callbacks=[Interrupt()])
    assert checkpoint_of(tmp_path / "stopped")["frames"] == 400
    learn("dqn", **own, log_dir=tmp_path / "stopped", callbacks=[])
    assert have_same_weights(learn("dqn", **own)["dir"], tmp_path / "stopped")


@pytest.mark.slow
def test_sigkill_and_the_same_command_give_the_same_weights(learn, tmp_path):
    settings = {"num_frames": 12_000, "save_interval": 200}
    (tmp_path / "run.yaml").write_text(json.dumps(small("dqn", **settings)))
    folder = tmp_path / "killed"
    with start_forked("config_file=run.yaml", f"log_dir={folder}") as process:
        wait_for(lambda: any(folder.glob("checkpoint-????.pt")))
        process.kill()
    assert 0 < checkpoint_of(folder)["frames"] < 12_000
    train(config_file="run.yaml", log_dir=folder, save_interval=None)
    assert have_same_weights(learn("dqn", num_frames=12_000)["dir"], folder)


def test_saving_writes_what_is_new_and_keeps_about_two_buffers(learn, monkeypatch):
    written, write = [], ChunkFolder.write

    def counting(self, chunk):
        written.append(len(chunk.content or b""))
        write(self, chunk)

    monkeypatch.setattr(ChunkFolder, "write", counting)
    wide = {"frame_stack": 100, "replay_buffer": {"size": 1000, "updates_per_frame": 0.01}}
    passes = {"eval_interval": 1000, "eval_episodes": 1}
    folder = learn("dqn", **wide, **passes, num_frames=4000, save_interval=800)["dir"]
    slot, slots = 1611, checkpoint_of(folder)["replay_buffer"]["heads"][0]
    assert slots * slot < sum(written) < 1.1 * slots * slot
    assert 1000 * slot < sum(each.stat().st_size for each in chunks_in(folder)) < 2100 * slot
    assert "replay_buffer" not in read_checkpoint(folder / "best.pt")


def test_a_checkpoint_comes_early_if_much_is_unwritten(learn, monkeypatch):
    monkeypatch.setattr(buffer_files, "_MOST_UNWRITTEN", 1000)
    folder = learn("dqn", num_frames=600)["dir"]
    assert (folder / "checkpoint-400.pt").exists()


@pytest.mark.slow
def test_a_damaged_chunk_is_named(learn, tmp_path, capsys):
    own = {"save_interval": 200, "replay_buffer": {"size": 5000}}
    whole, folder = (learn("dqn", **own, num_frames=frames)["dir"] for frames in (800, 600))
    oldest, *_, newest = checkpoint_of(folder)["replay_buffer"]["chunks"]
    shutil.copytree(folder, other := tmp_path / "other")

    (path := folder / "replay_buffer/rank0" / newest).write_bytes(path.read_bytes()[:-1] + b"x")
    learn("dqn", **own, num_frames=800, log_dir=folder)
    assert f"{newest} is damaged: falling back to checkpoint-400.pt" in capsys.readouterr().err
    assert have_same_weights(whole, folder)

    (other / "replay_buffer/rank0" / oldest).unlink()
    before = (other / "checkpoint.pt").read_bytes()
    assert learn("dqn", **own, num_frames=600, log_dir=other)["status"] == "finished"
    load_policy(other)
    with pytest.raises(UserError, match=rf"{oldest} cannot be read.*resume_ignore"):
        learn("dqn", **own, num_frames=800, log_dir=other)
    assert (other / "checkpoint.pt").read_bytes() == before
    summary = learn("dqn", **own, num_frames=800, log_dir=other, resume_ignore=["replay_buffer"])
    assert summary["replay_buffer/size"] == 600  # of 800, the first checkpoint's are gone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("dqn", {"num_envs": 2, "replay_buffer": {"priority": 0.6}}),
        ("dqn", {"env": BitFlipping, "replay_buffer": {"hindsight": True, "n_step": 1}}),
        ("dqn", {"env": Flash, "frame_stack": 3}),
        ("r2d1", {}),
    ],
)
def test_a_run_goes_on_without_some_chunks_and_then_resumes_exactly(learn, algorithm, settings):
    folder = learn(algorithm, **settings, num_frames=600)["dir"]
    names = checkpoint_of(folder)["replay_buffer"]["chunks"]
    for name in names[len(names) // 2], names[-1]:
        (folder / "replay_buffer/rank0" / name).unlink()
    shutil.copytree(folder, "other")
    own = settings | {"resume_ignore": ["replay_buffer"]}
    learn(algorithm, **own, num_frames=1000, log_dir="other")
    learn(algorithm, **own, num_frames=800, log_dir=folder)
    learn(algorithm, **settings, num_frames=1000, log_dir=folder)
    assert have_same_weights(folder, "other")
