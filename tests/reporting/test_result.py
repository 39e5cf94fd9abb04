from pathlib import Path

import pytest

from briskrl import Trainer, load_policy
from briskrl.reporting.result import has_fallen
from tests.helpers import Crash, CrashAt, Watch, have_same_weights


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
    assert has_fallen(summary, metric) == is_said


def scripted(in_the_run, on_new_episodes, calls):
    class Scripted(Trainer):
        @classmethod
        def evaluate(cls, run, seed):
            calls.append((seed, run.frames, run.agent.actor[0].weight.sum().item()))
            return {"eval/return": (on_new_episodes if seed else in_the_run)[run.frames]}

    return Scripted


def weight_of(path):
    return load_policy(path).agent.actor[0].weight.sum().item()


OWN = {"num_frames": 256, "eval_interval": 128, "log_dir": "a"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "new", "winner", "sentence"),
    [
        ("eval/return", 8, "best.pt", "best.pt, from 128 frames: eval/return 8 on 30 fresh"),
        ("eval/return", 2, "checkpoint.pt", "its last policy: eval/return 4 on 30 fresh"),
        ("-eval/return", 2, "best.pt", "best.pt, from 128 frames: eval/return 2 on 30 fresh"),
    ],
)
def test_the_folder_stands_for_the_winner_on_fresh_episodes(
    fit, capsys, metric, new, winner, sentence
):
    calls, peak = [], -10 if metric[0] == "-" else 10
    trainer = scripted({0: 1, 128: peak, 256: 3}, {128: new, 256: 4}, calls)
    run = fit(trainer, **OWN, best_metric=metric, html_report=True)
    assert (run["policy"], run["eval/return"], run["best"]) == (winner, 3, peak)
    for text in capsys.readouterr().out.splitlines()[-1], Path("a/report.html").read_text():
        assert f"The folder stands for {sentence}" in text
    played = {128: weight_of("a/best.pt"), 256: weight_of("a/checkpoint.pt")}
    assert [x[2] for x in calls[3:]] == [played[x[1]] for x in calls[3:]]
    assert len({x[0] for x in calls}) == 4 and calls[3][0] == calls[4][0]
    assert weight_of("a") == weight_of(f"a/{winner}") and played[128] != played[256]
    fit(mode="eval", load_path="a", callbacks=[watch := Watch()], eval_episodes=1)
    assert watch.run.agent.actor[0].weight.sum().item() == weight_of("a")
    assert "no verdict" not in capsys.readouterr().err
    assert fit(trainer, **OWN) == run


def test_it_costs_nothing_if_the_last_evaluation_is_the_best(fit, capsys):
    run = fit(scripted({0: 1, 128: 3, 256: 3}, {}, calls := []), **OWN)
    assert (run["policy"], len(calls)) == ("checkpoint.pt", 3)
    assert capsys.readouterr().out.endswith("stands for its last policy: eval/return 3.\n")


def test_a_verdict_lapses_on_a_resume_which_is_exact_all_the_same(fit, capsys):
    trainer = scripted({0: 1, 128: 10, 256: 3, 384: 2, 512: 11}, {128: 8, 256: 4}, [])
    assert fit(trainer, **OWN)["policy"] == "best.pt"
    with pytest.raises(Crash):
        fit(trainer, **OWN | {"num_frames": 512}, callbacks=[CrashAt(384)])
    assert weight_of("a") == weight_of("a/checkpoint.pt")
    assert "stands for its latest checkpoint, of 384 frames" in capsys.readouterr().err
    fit(trainer, **OWN | {"num_frames": 512}, callbacks=[])
    assert have_same_weights("a", fit()["dir"])


def test_a_failure_in_the_play_off_leaves_the_last_policy_and_a_repeat_finishes_it(fit):
    scores = {256: 4}
    trainer = scripted({0: 1, 128: 10, 256: 3}, scores, [])
    with pytest.raises(KeyError):
        fit(trainer, **OWN)
    assert have_same_weights("a", fit(num_frames=256)["dir"])
    scores[128] = 8
    assert fit(trainer, **OWN, resume_ignore=["code"])["policy"] == "best.pt"


def test_a_best_that_was_set_aside_is_scored_again_at_the_end(fit):
    trainer = scripted({0: 1, 128: 10, 256: 3}, {128: 8, 256: 4}, [])
    fit(trainer, **OWN | {"num_frames": 128})
    run = fit(trainer, **OWN, eval_episodes=7)
    assert (run["best"], run["policy"], run["policy/score"]) == (3, "best-128.pt", 8)
    assert weight_of("a") == weight_of("a/best-128.pt") != weight_of("a/best.pt")


def test_a_metric_of_training_gives_no_verdict(fit):
    assert "policy" not in fit(**OWN, best_metric="-train/return", log_interval=128)


@pytest.mark.slow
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
