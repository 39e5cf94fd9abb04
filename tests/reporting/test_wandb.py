import os

import wandb

from tests.helpers import arguments, have_same_weights, rows, run_cli
from tests.reporting.wandb_files import values, wandb_runs


def test_the_offline_run_holds_the_config_and_every_row(fit):
    settings = {"name": "mine", "group": "ours", "wandb": {"project": "a/b", "tags": ["x"]}}
    run = fit(use_wandb=True, log_interval=128, eval_interval=256, **settings)
    (logged,) = wandb_runs(run["dir"])
    history = [{k: v for k, v in row.items() if k[0] != "_"} for row in logged["history"]]
    assert history == rows(run["dir"])
    record = logged["run"]
    assert (record.display_name, record.run_group, record.project) == ("mine", "ours", "a-b")
    assert list(record.tags) == ["x"]
    assert values(record.config.update)["schedule_learning_rate"] == "constant"
    assert any(
        metric.glob_name == "*" and metric.step_metric == "frames" for metric in logged["metrics"]
    )
    assert have_same_weights(run["dir"], fit()["dir"])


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


def test_a_continued_run_keeps_its_id(fit, tmp_path):
    run_cli(*arguments(use_wandb=True, log_dir="a"))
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
