"""Hydra's launchers, for real."""

import os
import signal
import subprocess

import pytest
import yaml

from briskrl import Callback
from briskrl.cores import usable_cores
from tests.helpers import (
    arguments,
    have_same_weights,
    rows,
    run_forked,
    start_forked,
    summary_of,
    wait_for,
)
from tests.reporting.wandb_files import wandb_runs


class Census(Callback):
    def on_update(self, run):
        run.log("cores", usable_cores())
        run.log("process", os.getpid())


CENSUS = f"[{{_target_:{__name__}.Census}}]"


@pytest.mark.slow
def test_parallel_jobs_share_the_cores_and_equal_runs_made_alone(fit, tmp_path):
    words = arguments(seed="0,1,2,-1", use_wandb=True, log_dir="sweep", callbacks=CENSUS)
    done = run_forked("sweep=joblib", "hydra.launcher.n_jobs=2", *words)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "must be at least 0" in (tmp_path / "sweep/seed=-1/error.txt").read_text()
    records = []
    for seed in range(3):
        folder = tmp_path / f"sweep/seed={seed}"
        assert have_same_weights(folder, fit(seed=seed)["dir"])
        assert summary_of(folder)["cores"] == max(1, usable_cores() // 2)
        records += [each["run"] for each in wandb_runs(folder)]
    assert [each.display_name for each in records] == ["seed=0", "seed=1", "seed=2"]
    assert {each.run_group for each in records} == {f"{tmp_path.name}/sweep"}
    assert len({each.run_id for each in records}) == 3


@pytest.mark.slow
def test_a_job_that_submitit_requeues_continues_its_run(fit, tmp_path):
    settings = {"num_frames": 40_000, "log_interval": 1000}
    words = arguments(callbacks=CENSUS, **settings)
    process = start_forked("sweep=submitit_local", "hydra.sweep.dir=sweep", *words)
    try:
        metrics = tmp_path / "sweep/0/metrics.jsonl"
        wait_for(lambda: metrics.exists() and "\n" in metrics.read_text())
        os.kill(int(rows(metrics.parent)[0]["process"]), signal.SIGUSR2)
        assert process.wait(120) == 0
    finally:
        process.kill()
    first, *_, last = rows(metrics.parent)
    assert first["process"] != last["process"]
    assert have_same_weights(metrics.parent, fit(**settings)["dir"])


def test_the_slurm_preset_composes():
    done = run_forked("sweep=slurm", "--cfg", "hydra", "--package", "hydra.launcher")
    launcher = yaml.safe_load(done.stdout)
    assert launcher["_target_"].endswith("SlurmLauncher") and launcher["max_num_timeout"] > 0


@pytest.mark.slow
def test_ctrl_c_saves_every_running_job_of_a_parallel_sweep_and_starts_no_other(tmp_path):
    words = arguments(seed="0,1,2", num_frames=None, log_interval=1000, hidden_size=8)
    process = start_forked(
        "sweep=joblib",
        "hydra.launcher.n_jobs=2",
        *words,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )
    try:
        wait_for(lambda: sum(bool(each.read_text()) for each in tmp_path.rglob("*.jsonl")) == 2)
        os.killpg(process.pid, signal.SIGINT)
        printed = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 130 and "Traceback" not in printed
    folders = [path.parent for path in tmp_path.rglob("checkpoint.pt")]
    assert [summary_of(folder)["status"] for folder in folders] == ["interrupted"] * 2
    assert f"hydra.sweep.dir={folders[0].parent.relative_to(tmp_path)}" in printed
