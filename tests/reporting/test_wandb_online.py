"""The real wandb client, against a stand-in for its server."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import pytest
import wandb
import yaml

from briskrl import Callback, train
from briskrl.reporting import wandb_client
from briskrl.reporting.wandb_logger import WandbLogger
from tests.helpers import QUICK, Crash, CrashAt, arguments, rows, run_forked, summary_of, wait_for
from tests.reporting.wandb_files import rows_in, wandb_runs
from tests.reporting.wandb_server import WandbServer

pytestmark = pytest.mark.slow
LOGGED = {"use_wandb": True, "log_interval": 128}
SAVING_BEST = {"eval_interval": 256, "eval_episodes": 1, "wandb": {"save_best": True}}


@pytest.fixture(autouse=True)
def server(_forked_workers, tmp_path):
    """A user who is logged in to it. wandb reads its variables anew after a teardown."""
    server = WandbServer()
    wandb.teardown()
    with patch.dict(os.environ):
        for name in list(os.environ):
            if (
                name.startswith(("WANDB_", "XDG_CACHE", "XDG_DATA"))
                or name.lower()[-6:] == "_proxy"
            ):
                del os.environ[name]
        os.environ.update(server.variables(), HOME=str(tmp_path))
        yield server
        server.refusal = None
        server.answering.set()
        wandb.teardown()
    server.close()


@pytest.fixture
def fit(fit):
    return partial(fit, **LOGGED)


def only_run(server):
    (run,) = server.runs.values()
    return run


def run_module(command):
    subprocess.run([sys.executable, "-m", *shlex.split(command)], check=True, timeout=90)


def sync(messages):
    """Run the commands that briskrl has printed."""
    for command in re.findall(r"To upload it: (.*)", messages):
        run_module(command)


class At(Callback):
    """Calls a function after the second of a run's four updates."""

    def __init__(self, function):
        self.function = function

    def on_update(self, run):
        if run.frames == 256:
            self.function()


class LogsToWandb(Callback):
    def on_update(self, run):
        wandb.log({"mine": run.frames})


def mine(run):
    return [row["mine"] for row in run.history if "mine" in row]


def ours(run):
    return [row for row in run.history if "mine" not in row]


def test_the_server_gets_the_config_every_row_the_summary_and_the_exit_code(fit, server, capsys):
    folder = fit(gamma=0.9)["dir"]
    run = only_run(server)
    assert (run.config["gamma"], run.exit_code, run.is_preempted) == (0.9, 0, False)
    assert run.history == rows(folder) and len(run.history) == 4
    assert run.summary.items() >= summary_of(folder).items()
    assert yaml.safe_load(run.files["hydra/config.yaml"])["gamma"] == 0.9
    assert f"dashboard at {server.url}/team/briskrl/runs/" in capsys.readouterr().err


def test_a_failed_run_says_so_and_its_resume_continues_the_history(fit, server, tmp_path):
    with pytest.raises(Crash):
        fit(log_dir=tmp_path / "a", callbacks=[CrashAt(384)])
    run = only_run(server)
    assert (run.exit_code, run.is_preempted, len(run.history)) == (1, False, 2)
    fit(log_dir=tmp_path / "a", callbacks=[], num_frames=768)
    assert only_run(server).history == rows(tmp_path / "a")
    assert (run.exit_code, run.summary["status"], run.summary["frames"]) == (0, "finished", 768)


def test_a_stopped_run_is_a_success(server, tmp_path):
    config = dict.fromkeys(["name", "group", "wandb_project", "wandb_entity", "wandb_save_best"])
    (tmp_path / "config.yaml").touch()
    logger = WandbLogger(tmp_path, "a", config | {"wandb_mode": "auto", "wandb_tags": []}, {})
    logger.close({"status": "stopped"})
    run = only_run(server)
    assert (run.summary["status"], run.exit_code, run.is_preempted) == ("stopped", 0, False)


@pytest.mark.parametrize("fault", ["closed", "silent", 503, 403, 401, "malformed key"])
def test_a_run_that_cannot_start_online_is_recorded_offline_under_its_id(
    fault, fit, server, monkeypatch, capsys
):
    if fault in ("closed", "silent", 503):
        monkeypatch.setattr(wandb_client, "_START_SECONDS", 0.3)
    if fault == "closed":
        server.close()
    elif fault == "silent":
        server.answering.clear()
    elif fault == "malformed key":
        os.environ["WANDB_API_KEY"] = "short"
    else:
        server.refusal = fault
    folder = fit()["dir"]
    (logged,) = wandb_runs(folder)
    assert logged["run"].run_id == (folder / ".briskrl").read_text()
    assert rows_in(logged["history"]) == rows(folder) and not wandb_runs(folder, "run")
    messages = capsys.readouterr().err
    assert "recorded offline" in messages and "wandb failed" not in messages
    assert ("refused the API key" in messages) == (fault in (401, "malformed key"))


def test_going_offline_spares_the_users_run_and_a_sync_continues_the_history(
    fit, server, tmp_path, capsys
):
    with wandb.init(id="theirs", project="p"):
        fit(log_dir=tmp_path / "a")
        server.refusal = 403
        fit(log_dir=tmp_path / "a", num_frames=768)
        server.refusal = None
        wandb.log({"mine": 1})
    assert mine(server.runs.pop("theirs")) == [1]
    assert len(only_run(server).history) == 4
    sync(capsys.readouterr().err)
    assert only_run(server).history == rows(tmp_path / "a")


def test_training_goes_on_through_an_outage_and_the_server_catches_up(fit, server):
    class Mend(Callback):
        def on_end(self, run, summary):  # never reached, if training waited for the server
            server.answering.set()

    folder = fit(callbacks=[At(server.answering.clear), Mend()])["dir"]
    assert only_run(server).history == rows(folder)


def test_an_outage_that_outlasts_the_run_loses_nothing(fit, server, monkeypatch, capsys):
    def cut_off():
        wait_for(lambda: only_run(server).lines)
        server.refusal = 503

    monkeypatch.setattr(wandb_client, "_FINISH_SECONDS", 0.3)
    monkeypatch.setattr(wandb.Api, "_HTTP_TIMEOUT", 1)
    os.environ["WANDB__FILE_STREAM_TRANSMIT_INTERVAL"] = "1"
    run = fit(callbacks=[At(cut_off)], **SAVING_BEST)
    arrived = only_run(server).history
    assert run["status"] == "finished" and len(arrived) < len(rows(run["dir"]))
    assert rows_in(wandb_runs(run["dir"], "run")[0]["history"]) == rows(run["dir"])
    server.refusal = None
    sync(capsys.readouterr().err)
    assert only_run(server).history == arrived + rows(run["dir"])  # a sync sends the whole part
    assert server.artifacts[0]["is_committed"]


def test_a_callback_logs_to_the_run_of_each_call(fit, server):
    folders = [fit(callbacks=[LogsToWandb()], seed=seed)["dir"] for seed in (1, 2)]
    for run, folder in zip(server.runs.values(), folders, strict=True):
        assert (mine(run), ours(run)) == ([128, 256, 384, 512], rows(folder))
    assert wandb.run is None


def test_a_callback_may_log_with_wandb_disabled(fit, server):
    run = fit(callbacks=[LogsToWandb()], wandb={"mode": "disabled"})
    assert run["status"] == "finished" and not server.runs and wandb.run is None


def test_outside_a_sweep_the_users_run_is_left_alone(fit, server):
    with wandb.init(id="theirs", project="p") as theirs:
        folders = [fit(seed=seed)["dir"] for seed in (1, 2)]
        fit(callbacks=[LogsToWandb()], wandb={"mode": "disabled"})
        assert wandb.run is theirs
    run = server.runs.pop("theirs")
    assert (len(mine(run)), ours(run)) == (4, []) and "gamma" not in run.config
    assert [run.history for run in server.runs.values()] == [rows(each) for each in folders]


def test_a_sweep_agents_function_logs_to_the_agents_run(server, monkeypatch):
    def trial():
        run = wandb.init(tags=["theirs"])
        for seed in (1, 2):
            settings = {"seed": seed, "log_dir": f"{run.id}/{seed}", "wandb": {"tags": ["ours"]}}
            train(**QUICK | LOGGED, gamma=run.config.gamma, **settings, callbacks=[LogsToWandb()])
        wandb.log({"mine": "after"})

    monkeypatch.setattr("wandb.agents.pyagent.Agent.HEARTBEAT_SLEEP_SECONDS", 0.05)
    trials = {"first": 0.5, "second": 0.75}
    for name, gamma in trials.items():
        server.commands.append({"type": "run", "run_id": name, "args": {"gamma": {"value": gamma}}})
    wandb.agent("team/p/sweep", trial, count=2)
    assert server.runs.keys() == trials.keys()
    for name, run in server.runs.items():
        assert ours(run) == rows(f"{name}/1") + rows(f"{name}/2")
        assert mine(run) == [128, 256, 384, 512] * 2 + ["after"]
        assert (run.config["gamma"], run.config["num_envs"]) == (trials[name], 4)
        assert (run.fields["sweep"], run.fields["tags"]) == ("sweep", ["theirs", "ours"])
        assert (run.exit_code, run.summary["status"]) == (0, "finished")


def core():
    return wandb.setup().assert_service()._proc._process


def end_core():
    """Send SIGTERM once it has read every row, and wait until it has hung up."""

    def has_hung_up():
        with suppress(*wandb_client.CORE_IS_GONE):
            return not wandb.run.status()
        return True

    wandb.run.status()
    core().terminate()
    wait_for(has_hung_up)


class Preempt(At):
    """Slurm signals every process of a job, also wandb-core, which has a group of its own."""

    def __init__(self, reaches_core):
        super().__init__(self.preempt)
        self.reaches_core = reaches_core

    def preempt(self):
        if self.reaches_core:
            end_core()
        os.killpg(0, signal.SIGTERM)


@pytest.mark.parametrize(
    ("mode", "reaches_core"), [("online", False), ("online", True), ("offline", True)]
)
def test_an_interrupted_run_is_marked_as_preempted(mode, reaches_core, server, tmp_path):
    callbacks = f"[{{_target_: {__name__}.Preempt, reaches_core: {reaches_core}}}]"
    words = arguments(**LOGGED, log_dir="a", callbacks=callbacks)
    done = run_forked(*words, f"wandb.mode={mode}", process_group=0)
    assert done.returncode == 128 + signal.SIGTERM
    assert "Traceback" not in done.stderr and "wandb failed" not in done.stderr
    if mode == "offline":
        run_module("wandb sync a/wandb")
    run = only_run(server)
    assert (run.is_preempted, run.exit_code, run.summary["status"]) == (True, 1, "interrupted")
    assert run.history == rows(tmp_path / "a") and len(run.history) == 2


@pytest.mark.parametrize("callbacks", [[], [LogsToWandb()]], ids=["alone", "with wandb.log"])
def test_logging_goes_on_when_only_wandb_core_is_ended(callbacks, fit, server, capsys):
    def end_core_in_a_slow_upload():
        server.answering.clear()
        end_core()
        threading.Timer(0.5, server.answering.set).start()

    folder = fit(callbacks=[At(end_core_in_a_slow_upload), *callbacks])["dir"]
    run = only_run(server)
    assert (ours(run), run.exit_code, run.is_preempted) == (rows(folder), 0, False)
    assert len(mine(run)) == 4 * len(callbacks)
    assert "wandb failed" not in capsys.readouterr().err and wandb.run is None


def test_a_run_starts_though_wandb_core_has_died_since_the_last(fit, server):
    fit()
    core().kill()
    core().wait()
    folder = fit()["dir"]
    assert list(server.runs.values())[1].history == rows(folder)


def test_wandbs_variables_label_the_run_unless_the_config_does(fit, server):
    os.environ |= {"WANDB_NAME": "n", "WANDB_RUN_GROUP": "g", "WANDB_TAGS": "a,b"}
    os.environ |= {"WANDB_NOTES": "why", "WANDB_JOB_TYPE": "j", "WANDB_PROJECT": "p"}
    fit()
    fit(name="N", group="G", wandb={"tags": ["c", "a"], "project": "P"})
    keys = ("displayName", "groupName", "tags", "notes", "jobType", "project")
    assert [[run.fields[key] for key in keys] for run in server.runs.values()] == [
        ["n", "g", ["a", "b"], "why", "j", "p"],
        ["N", "G", ["c", "a", "b"], "why", "j", "P"],
    ]


def test_wandbs_variables_set_its_time_limits(fit):
    os.environ |= {"WANDB_INIT_TIMEOUT": "77", "WANDB_FINISH_TIMEOUT": "88"}
    seen = []
    fit(callbacks=[At(lambda: seen.append(wandb.run.settings))])
    assert (seen[0].init_timeout, seen[0].finish_timeout) == (77, 88)


def test_the_best_checkpoint_is_uploaded_however_many_metrics_there_are(fit, server):
    class Many(Callback):
        def on_update(self, run):
            for number in range(150):
                run.log(f"many/{number}", number)

    run = fit(callbacks=[Many()], **SAVING_BEST)
    (artifact,) = server.artifacts
    assert artifact["is_committed"] and len(run) > 150
    assert artifact["files"]["best.pt"] == (run["dir"] / "best.pt").read_bytes()
    assert yaml.safe_load(artifact["metadata"])["best"] == run["best"]
