"""A run keeps its own settings, until the user gives others."""

from pathlib import Path

import pytest
import yaml

from briskrl import UserError, train
from briskrl.app.schema import OPTIONS
from tests.helpers import Crash, KillAt, Watch, checkpoint_of, rows

OWN = {
    "env": "Pendulum-v1",
    "num_frames": 2048,
    "save_interval": 128,
    "keep_checkpoints": 100,
    "eval_interval": 1024,
    "eval_episodes": 1,
    "eval_steps": 5,
    "eval_env_kwargs": {"g": 3.0},
    "name": "mine",
}


def stored_in(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def test_log_dir_alone_continues_the_run_as_it_was(fit):
    Path("once.py").write_text(
        "import pathlib\nclass Once:\n    def on_update(self, run):\n"
        "        if run.frames == 1152 and not pathlib.Path('failed').exists():\n"
        "            pathlib.Path('failed').touch()\n            raise OSError\n"
        "        run.log('called', 1)\n"
    )
    with pytest.raises(OSError):
        fit(log_dir="a", callbacks=[{"_target_": "once.Once"}], **OWN)
    before = stored_in("a")
    assert train(log_dir="a")["frames"] == 2048
    changed = {key for key, value in stored_in("a").items() if before[key] != value}
    assert changed == {"device", "num_workers", "num_threads"}
    assert len(list(Path("a").glob("checkpoint*.pt"))) == 16
    assert not Path("a/wandb").exists() and rows("a")[-1]["called"] == 1


def test_only_the_keys_of_a_call_and_of_a_machine_are_not_inherited():
    assert {key for key, each in OPTIONS.items() if each.per_call} == {
        *("mode", "config_file", "log_dir", "resume_ignore", "trust_code", "render"),
        "export_format",
        *("device", "num_workers", "pin_workers", "env_threads", "cluster", "num_threads"),
    }


def test_a_value_that_is_given_stays_though_the_call_never_saves(fit):
    fit(log_dir="a")
    with pytest.raises(Crash):
        fit(log_dir="a", num_frames=1024, keep_checkpoints=7, callbacks=[KillAt(640)])
    assert train(log_dir="a", callbacks=[])["frames"] == 1024
    assert stored_in("a")["keep_checkpoints"] == 7


def test_a_run_that_was_killed_before_its_first_checkpoint_keeps_them_too(fit):
    with pytest.raises(Crash):
        fit(log_dir="a", gamma=0.5, callbacks=[KillAt(256)])
    Path("a/summary.json").unlink()
    assert train(log_dir="a", callbacks=[])["frames"] == 512
    assert (stored_in("a")["gamma"], stored_in("a")["use_wandb"]) == (0.5, False)


def test_a_mapping_is_merged_and_an_empty_one_clears_it(fit):
    suites = {"light": {"env_kwargs": {"g": 1.0}}}
    fit(log_dir="a", **OWN | {"num_frames": 128}, eval_suites=suites)
    train(log_dir="a", num_frames=256, eval_suites={"heavy": {"env_kwargs": {"g": 20.0}}})
    assert list(stored_in("a")["eval_suites"]) == ["light", "heavy"]
    train(log_dir="a", num_frames=384, eval_suites={})
    assert stored_in("a")["eval_suites"] == {}


def test_a_free_key_of_a_preset_does_not_replace_the_runs_own():
    own = {"experiment": "cartpole", "log_dir": "a", "num_workers": 0, "num_threads": 1}
    frames = train(**own, num_frames=1, use_wandb=False, eval_interval=None, stop_at=None)["frames"]
    assert train(**own)["frames"] == frames


def test_a_python_object_must_be_given_again(fit):
    fit(log_dir="a", callbacks=[Watch()])
    with pytest.raises(UserError, match=r"Watch object>.*Pass callbacks again.*callbacks=\[\]"):
        fit(log_dir="a", num_frames=1024)
    assert fit(log_dir="a", num_frames=1024, callbacks=[])["frames"] == 1024


def test_another_source_is_refused_and_the_runs_own_folder_is_none(fit):
    first, second = (fit(seed=seed)["dir"] for seed in (1, 2))
    fit(log_dir="a", load_path=first)
    with pytest.raises(UserError, match=r"load_path: \S+run0 in the run, \S+run1 now"):
        fit(log_dir="a", load_path=second, num_frames=1024)
    assert fit(log_dir="a", load_path="a", num_frames=1024)["frames"] == 1024
    assert stored_in("a")["load_path"] == checkpoint_of("a")["settings"]["load_path"] == str(first)


def test_the_schedule_of_a_finished_run_spans_a_new_budget(fit, capsys):
    schedule = {"learning_rate": "linear", "clip_param": "linear"}
    fit(log_dir="a", schedule=schedule, learning_rate=0.001, log_interval=128)
    fit(log_dir="a", num_frames=1024)
    assert "go on from: learning_rate 0.0005, clip_param 0.1." in capsys.readouterr().err
    rates = [1000 * row["schedule/learning_rate"] for row in rows("a")]
    assert rates == pytest.approx([1, 0.75, 0.5, 0.25, 0.5, 0.375, 0.25, 0.125])
