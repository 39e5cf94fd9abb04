import pytest

from briskrl import Trainer
from briskrl.reporting.setback import setback_in


@pytest.mark.parametrize(
    ("metric", "best", "last", "is_said"),
    [
        ("x", 500, 451, False),
        ("x", 500, 449, True),
        ("x", -100, -109, False),
        ("x", -100, -111, True),
        ("-x", 10, 10.9, False),
        ("-x", 10, 11.1, True),
        ("never reported", 500, 0, False),
    ],
)
def test_a_setback_is_a_tenth_of_the_best(metric, best, last, is_said):
    summary = {"status": "finished", "best": best, "x": last}
    assert bool(setback_in(summary, metric)) == is_said


@pytest.mark.parametrize("last", [3, 9.5])
def test_the_last_line_and_the_report_point_at_the_best_policy(fit, capsys, last):
    class Scripted(Trainer):
        @classmethod
        def evaluate(cls, run):
            return {"eval/return": {0: 1, 128: 10, 256: last}[run.frames]}

    run = fit(Scripted, num_frames=256, eval_interval=128, html_report=True, backend="torch")
    sentence = "The last eval/return is 3, but the best was 10: best.pt has that policy."
    for text in (
        capsys.readouterr().out.splitlines()[-1],
        (run["dir"] / "report.html").read_text(),
    ):
        assert (sentence in text) == ("best.pt" in text) == (last == 3)
