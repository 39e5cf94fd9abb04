import os
import subprocess
import sys

import pytest
import wandb
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from briskrl import UserError, train
from briskrl.reporting.wandb_labels import check_wandb_labels
from briskrl.workspace import build
from tests import tasks
from tests.algorithms.conftest import small
from tests.helpers import ROOT, arguments, have_same_weights, rows, run_cli, run_forked
from tests.reporting.wandb_files import rows_in, values, wandb_runs


@pytest.mark.slow
def test_the_offline_run_holds_the_config_and_every_row(fit):
    settings = {"name": "mine", "group": "ours", "wandb": {"project": "a/b", "tags": ["x"]}}
    run = fit(use_wandb=True, log_interval=128, eval_interval=256, **settings)
    (logged,) = wandb_runs(run["dir"])
    assert rows_in(logged["history"]) == rows(run["dir"])
    record = logged["run"]
    assert (record.display_name, record.run_group, record.project) == ("mine", "ours", "a-b")
    assert list(record.tags) == ["x"]
    assert values(record.config.update)["schedule_learning_rate"] == "auto"
    assert any(
        metric.glob_name == "*" and metric.step_metric == "frames" for metric in logged["metrics"]
    )
    assert have_same_weights(run["dir"], fit()["dir"])


@pytest.mark.slow
def test_without_a_login_it_is_offline_and_never_prompts(tmp_path):
    environment = {
        k: v for k, v in os.environ.items() if k not in ("WANDB_MODE", "WANDB_API_KEY", "NETRC")
    }
    done = run_cli(
        *arguments(use_wandb=True, log_dir="a"), env=environment | {"HOME": str(tmp_path)}
    )
    assert done.returncode == 0
    assert "wandb" not in done.stderr.replace(str(tmp_path), "")
    assert len(wandb_runs(tmp_path / "a")) == 1


@pytest.mark.slow
def test_a_continued_run_keeps_its_id(fit, tmp_path):
    run_forked(*arguments(use_wandb=True, log_dir="a"))
    fit(use_wandb=True, log_dir=tmp_path / "a", num_frames=1024)
    first, second = wandb_runs(tmp_path / "a")
    assert first["run"].run_id == second["run"].run_id


def test_a_failure_of_wandb_never_stops_training(fit, monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError("the service is gone")

    monkeypatch.setattr(wandb.Run, "log", fail)
    run = fit(use_wandb=True, log_interval=128)
    assert (run["status"], len(rows(run["dir"]))) == ("finished", 4)
    assert capsys.readouterr().err.count("wandb failed") == 1
    assert wandb.run is None and wandb_runs(run["dir"])[0]["summary"]["status"] == "finished"


@pytest.mark.slow
def test_the_config_file_the_summary_and_on_request_the_best_checkpoint_are_kept(
    fit, tmp_path, monkeypatch
):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path))
    run = fit(
        use_wandb=True, eval_interval=256, wandb={"save_best": True}, log_dir=tmp_path / "[a]"
    )
    (logged,) = wandb_runs(run["dir"])
    assert "hydra/config.yaml" in logged["files"]
    assert logged["summary"]["best"] == max(row.get("eval/return", 0) for row in rows(run["dir"]))
    (artifact,) = logged["artifacts"]
    assert {entry.path for entry in artifact.manifest.contents} == {"best.pt", "config.yaml"}


@pytest.mark.slow
def test_the_sweep_example_gives_a_command_that_trains_under_the_agents_id(tmp_path):
    sweep = yaml.safe_load((ROOT / "examples/wandb_sweep.yaml").read_text())
    chosen = {
        key: {"value": each.get("value") or each.get("max") or each["values"][-1]}
        for key, each in sweep["parameters"].items()
    }
    words = create_sweep_command_args({"args": chosen})[sweep["command"][-1].strip("${}")]
    agent = os.environ | {"WANDB_SWEEP_ID": "s1", "WANDB_RUN_ID": "r1"}
    done = run_forked(*words, "log_dir=a", script=ROOT / sweep["program"], env=agent)
    assert done.returncode == 0, done.stderr
    (logged,) = wandb_runs(tmp_path / "a")
    assert (logged["run"].run_id, logged["run"].sweep_id) == ("r1", "s1")
    assert logged["history"][-1][sweep["metric"]["name"]] > 100


def test_the_workspace_plots_metrics_that_runs_report_against_frames(fit):
    curriculum = {"kind": "staged", "tasks": [1, 2]}
    run = fit(env=tasks.Level, curriculum=curriculum, eval_interval=512)
    run |= train(**small("dqn", num_frames=100, backend="torch"))
    sections = {section.name: section.panels for section in build("me", "mine").sections}
    assert list(sections) == ["Returns", "Losses", "Off-policy", "Speed", "Curriculum"]
    assert all(panels[0].x == "frames" and panels[0].y[0] in run for panels in sections.values())


def test_tensorboard_reads_every_row(fit):
    folder = fit(tensorboard=True, log_interval=128)["dir"]
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss/value")
    assert [event.step for event in events] == [128, 256, 384, 512]
    assert [each.value for each in events] == pytest.approx([r["loss/value"] for r in rows(folder)])


LABELS = {"use_wandb": True, "wandb_tags": ["x" * 64], "wandb_project": "p" * 128}


@pytest.mark.parametrize(
    ("settings", "variables"),
    [
        ({"wandb_tags": ["x" * 65]}, {}),
        ({"wandb_tags": [""]}, {}),
        ({"wandb_project": "p" * 129}, {}),
        ({}, {"WANDB_TAGS": "a," + "x" * 65}),
        ({}, {"WANDB_TAGS": "a,"}),
    ],
)
def test_labels_that_wandb_would_not_start_with_are_refused(settings, variables, monkeypatch):
    check_wandb_labels(LABELS)
    wandb.Settings(run_tags=LABELS["wandb_tags"], project=LABELS["wandb_project"])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    check_wandb_labels(LABELS | settings | {"use_wandb": False})
    with pytest.raises(UserError, match="characters"):
        check_wandb_labels(LABELS | settings)


@pytest.mark.slow
def test_wandb_is_imported_only_when_a_run_uses_it():
    modules = "briskrl.reporting.wandb_labels, briskrl.reporting.wandb_logger"
    code = f"import sys, {modules}; sys.exit('wandb' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False, timeout=90).returncode == 0
