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
    summary = {"status": "interrupted", "best": best, "x": last}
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


@pytest.mark.parametrize(
    ("change", "best"),
    [({"eval_episodes": 7}, 3), ({"eval_seeds": [4]}, 3), ({"eval_interval": 256}, 10)],
)
def test_scores_that_were_measured_otherwise_are_not_compared(fit, change, best):
    class Scripted(Trainer):
        @classmethod
        def evaluate(cls, run):
            return {"eval/return": {0: 1, 128: 10, 256: 3}[run.frames]}

    settings = {"eval_interval": 128, "eval_seeds": [1, 2], "eval_env_kwargs": {"g": 9.0}}
    settings["env"] = "Pendulum-v1"
    folder = fit(Scripted, num_frames=128, **settings)["dir"]
    old = (folder / "best.pt").read_bytes()
    assert fit(Scripted, num_frames=256, log_dir=folder, **settings | change)["best"] == best
    assert (folder / ("best.pt" if best == 10 else "best-128.pt")).read_bytes() == old


@pytest.mark.parametrize(("changed", "best"), [("heavy", 3), ("light", 10)])
def test_a_suite_s_score_depends_on_no_other_suite(fit, changed, best):
    class Scripted(Trainer):
        @classmethod
        def evaluate(cls, run):
            return {"eval/heavy/return": {0: 1, 128: 10, 256: 3}[run.frames]}

    suites = {"heavy": {"env_kwargs": {"g": 12.0}}, "light": {"env_kwargs": {"g": 8.0}}}
    settings = {"env": "Pendulum-v1", "eval_interval": 128, "best_metric": "eval/heavy/return"}
    folder = fit(Scripted, num_frames=128, eval_suites=suites, **settings)["dir"]
    suites |= {changed: {"env_kwargs": {"g": 9.0}}}
    resumed = fit(Scripted, num_frames=256, log_dir=folder, eval_suites=suites, **settings)
    assert resumed["best"] == best
