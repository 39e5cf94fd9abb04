"""report.html, and the progress line."""

import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from briskrl import Callback, UserError
from briskrl.reporting import terminal
from briskrl.reporting.diagnostics import warnings_of
from briskrl.spaces.actions import ActionLayout
from tests import tasks

HOSTILE = "<script>alert(1)</script> [bold] $\\frac$ \x1b[31m"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = set(), "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data + "\n"


def test_an_evaluation_does_not_speak_of_frames(fit, capsys):
    trained = fit()["dir"]
    capsys.readouterr()
    folder = fit(mode="eval", load_path=trained, eval_episodes=1, html_report=True)["dir"]
    printed = capsys.readouterr().out
    assert printed.splitlines()[-1].startswith("evaluation finished, eval/return")
    assert "frames" not in printed
    assert "evaluation finished" in Page(folder / "report.html").text


@pytest.mark.slow
def test_the_report_is_self_contained_and_names_stay_text(fit):
    page = Page(fit(html_report=True, name=HOSTILE, eval_interval=256)["dir"] / "report.html")
    assert "script" not in page.tags and HOSTILE in page.text
    assert page.links and all(link.startswith("data:") for link in page.links)
    assert all(each in page.text for each in ("finished at 512", "learning", "gae_lambda"))
    assert not re.search("collapsed|too large|No episode", page.text)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"env": "Pendulum-v1", "log_std_init": -5}, "entropy has collapsed"),
        ({"learning_rate": 0.3, "num_frames": 128}, "KL divergence is too large"),
        ({"env": tasks.Strict, "gamma": 0, "learning_rate": 0}, "critic explains nothing"),
        ({"env": tasks.Task, "env_kwargs": {"length": 999}}, "No episode ever ended"),
    ],
)
def test_the_report_warns(fit, settings, warning):
    assert warning in Page(fit(html_report=True, **settings)["dir"] / "report.html").text


@pytest.mark.parametrize(("seconds", "is_named"), [(7.9, False), (8.1, True)])
def test_an_environment_with_most_of_the_time_is_the_bottleneck(seconds, is_named):
    summary = {"frames": 0, "time/env": seconds, "time/seconds": 10}
    warnings = warnings_of([], summary, ActionLayout(tasks.Task.action_space))
    assert ("bottleneck, with 81%" in " ".join(warnings)) == is_named


def test_a_failed_runs_report_gives_the_cause(fit, tmp_path):
    with pytest.raises(UserError):
        fit(env=tasks.Faulty, env_kwargs={"fault": "raise"}, html_report=True)
    assert "the simulator is on fire" in Page(tmp_path / "run0/report.html").text


def test_the_progress_line_dates_an_old_evaluation(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LINES", -1)
    logger = terminal.TerminalLogger(0, None)
    logger.write({"frames": 1000, "eval/return": 9, "eval/episodes": 1})
    logger.write({"frames": 2000, "train/return": 50})
    logger.close({"frames": 2000, "status": "interrupted", "eval/return": 9})
    assert capsys.readouterr().out.splitlines() == [
        "1,000 frames | eval 9",
        "2,000 frames | return 50 | eval 9 (at 1,000 frames)",
        "interrupted at 2,000 frames, eval/return 9 (at 1,000 frames)",
    ]


def test_a_control_character_in_a_metrics_name_leaves_the_picture_valid(fit):
    class Logs(Callback):
        def on_update(self, run):
            run.log("\x1b[31m\x00\ud800<bonus>", 1)

    page = (fit(html_report=True, callbacks=[Logs()])["dir"] / "report.html").read_text()
    picture = ElementTree.fromstring(base64.b64decode(re.search('base64,([^"]+)', page)[1]))
    assert r"\x1b[31m\x00\ud800<bonus>" in picture.itertext()
