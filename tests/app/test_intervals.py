"""How often a run reports, evaluates and writes its page, and what `run.stop()` leaves."""

import pytest

from briskrl import Callback, Trainer
from briskrl.reporting import report
from tests.helpers import Crash, CrashAt, have_same_weights, rows, summary_of, timeless_rows
from tests.tasks import Task

AUTO = {"env": Task, "eval_interval": "auto", "num_envs": 1, "rollout_steps": 10, "ppo_epoch": 1}
AUTO |= {"num_frames": 2000, "eval_episodes": 2}


def evaluated_at(folder):
    return [row["frames"] for row in rows(folder) if "eval/return" in row]


def test_a_run_has_a_hundred_rows_and_ten_evaluations_also_when_it_is_extended(fit):
    folder = fit(**AUTO)["dir"]
    assert len(rows(folder)) == 101 and evaluated_at(folder) == list(range(0, 2001, 200))
    fit(**AUTO | {"num_frames": 4000, "log_dir": folder})
    assert len(rows(folder)) == 151 and evaluated_at(folder)[11:] == list(range(2400, 4001, 400))


def test_costly_evaluations_take_a_fifth_of_the_frames_also_across_a_resume(fit):
    costly = AUTO | {"env_kwargs": {"length": 60}}
    whole = fit(**costly)["dir"]
    assert evaluated_at(whole) == [0, 600, 1200, 2000]
    with pytest.raises(Crash):
        fit(**costly, callbacks=[CrashAt(700)], log_dir="cut")
    fit(**costly, callbacks=[], log_dir="cut")
    assert timeless_rows("cut") == timeless_rows(whole)


def test_however_costly_they_come_at_the_algorithms_longest_interval(fit, monkeypatch):
    monkeypatch.setattr("briskrl.Algorithm.longest_eval_interval", 900)
    assert evaluated_at(fit(**AUTO, env_kwargs={"length": 500})["dir"]) == [0, 900, 1800, 2000]


def test_an_interval_that_is_given_is_kept_to(fit):
    folder = fit(**AUTO | {"eval_interval": 500}, env_kwargs={"length": 500}, log_interval=1000)[
        "dir"
    ]
    assert [row["frames"] for row in rows(folder)] == [0, 500, 1000, 1500, 2000]


def test_a_hook_gets_a_number_for_auto(fit):
    class Reporting(Trainer):
        @classmethod
        def report(cls, log_interval, eval_interval):
            seen.add((log_interval, eval_interval))

    seen = set()
    fit(Reporting, **AUTO)
    assert seen == {(20, 200)}


def test_the_page_is_written_during_a_run(fit, monkeypatch):
    class Reads(Callback):
        def on_update(self, run):
            if (page := run.log_dir / "report.html").exists():
                pages.append(page.read_text())

    pages = []
    monkeypatch.setattr(report, "SECONDS_BETWEEN_PAGES", 0)
    folder = fit(html_report=True, callbacks=[Reads()])["dir"]
    assert "running at 128 frames" in pages[0]
    assert "finished at 512 frames" in (folder / "report.html").read_text()


class StopsAt(CrashAt):
    def on_update(self, run):
        if run.frames == self.frames:
            run.stop()


def test_a_stopped_run_goes_on_as_if_it_had_not_stopped(fit):
    settings = {"schedule": {"learning_rate": "linear"}, "eval_interval": 512, "eval_episodes": 1}
    first = fit(**settings, callbacks=[StopsAt(256)])
    assert first["status"] == summary_of(first["dir"])["status"] == "stopped"
    second = fit(**settings, callbacks=[StopsAt(256)], log_dir=first["dir"])
    assert (second["status"], second["frames"]) == ("finished", 512)
    assert have_same_weights(first["dir"], fit(**settings)["dir"])


def test_a_run_that_stops_at_its_goal_or_its_end_is_finished(fit):
    assert fit(callbacks=[StopsAt(512)])["status"] == "finished"
    for _ in range(2):
        summary = fit(**AUTO, stop_at=1, log_dir="goal")
        assert (summary["status"], summary["frames"]) == ("finished", 0)


@pytest.mark.parametrize(("stop_at", "count"), [(None, 10), (99, 1)])
def test_a_training_metric_that_decides_something_is_of_many_episodes(fit, stop_at, count):
    settings = AUTO | {"eval_interval": None, "best_metric": "train/return", "stop_at": stop_at}
    assert len(rows(fit(**settings)["dir"])) == count
