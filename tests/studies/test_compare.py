"""`compare`, `load_runs` and the list of runs."""

import csv
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from briskrl import Callback, load_runs, runs
from briskrl.studies.groups import group_results
from briskrl.studies.normalizing import read_ranges
from briskrl.studies.results import find_results
from briskrl.studies.tables import latex_text
from tests.reporting.test_pages import HOSTILE, Page


def table(name="compare"):
    with open(f"runs/{name}.csv") as file:
        return list(csv.DictReader(file))


def groups(by="settings"):
    return group_results(find_results([Path("runs")]), "eval/return", by)


def labels(by="settings"):
    return [(each.task, each.label) for each in groups(by)]


@pytest.fixture
def study(write_run):
    """On `Big`, scores are a thousand times those on `Small`. `dqn` wins 7 of 9 pairs on each."""
    for env, unit in (("Big", 1000), ("Small", 1)):
        for algorithm, values in (("dqn", (3, 5, 7)), ("ppo", (1, 2, 6))):
            for seed, value in enumerate(values):
                own = {"env": env, "algorithm": algorithm, "seed": seed, "num_frames": unit}
                write_run(f"{env}{algorithm}{seed}", value * unit, **own)


def test_runs_are_grouped_and_summarised_and_the_odd_ones_named(write_run, run_compare):
    for seed, value in enumerate([0, 10, 20, 90]):
        write_run(f"a{seed}", value, seed=seed, **{"@kind": "plain"})
    write_run("_", 500, seed=0, **{"@kind": "plain"})
    write_run("a4", 1000, "interrupted", seed=4, **{"@kind": "plain"})
    write_run("b", 7, "interrupted", seed=0, **{"@kind": HOSTILE})
    printed, page = run_compare("runs", "--format", "svg"), Page(Path("runs/compare.html"))
    first, second = table()
    assert (first["settings"], first["runs"], first["counted"]) == ("'@kind=plain", "6", "4")
    assert [float(first[key]) for key in ("mean", "IQM", "frames", "seconds")] == [30, 15, 100, 2]
    assert 0 <= float(first["mean low"]) < 30 < float(first["mean high"]) <= 90
    assert (second["mean"], second["mean low"], second["finished"]) == ("7.0", "", "0")
    for text in (printed, page.text):
        assert "_ is left out: a later run has its seed" in text
        assert "a4 is unfinished at 100 frames. It does not count" in text
        assert "<script>alert(1)</script> [bold]" in text and "\x1b" not in text
    assert "script" not in page.tags and not Path("runs/aggregate.csv").exists()
    assert Path("runs/compare.png").read_bytes().startswith(b"\x89PNG")
    assert ElementTree.parse("runs/compare.svg").getroot().tag.endswith("svg")


def test_a_failed_or_stopped_seed_counts_by_its_last_score_at_its_true_frames(write_run):
    write_run("a", 100, seed=0)
    write_run("b", 20, "failed", frames=10, seed=1)
    write_run("c", 60, "stopped", frames=50, seed=2)
    (group,) = groups()
    frames, mean, *_ = group.band()
    assert frames.tolist() == [0, 10, 50, 100]
    assert mean == pytest.approx([0, (10 + 20 + 12) / 3, (50 + 20 + 60) / 3, 60])


def test_the_machine_and_the_logging_make_no_method(write_run):
    write_run("a", 1, seed=0, num_workers=0, device="cpu", wandb={"tags": ["x"]})
    write_run("b", 1, seed=1, num_workers=2, num_threads=1, backend="torch", eval_interval=5)
    assert labels() == [("CartPole-v1", "all runs")]


def test_a_grid_over_the_machine_does(cli):
    cli("-m", num_threads="1,2", eval_interval=512, eval_episodes=1, log_dir="runs")
    assert [label for _, label in labels()] == ["num_threads=1", "num_threads=2"]


def test_tasks_are_never_averaged_raw(write_run):
    for number, kwargs in enumerate([{"size": 5, "walls": 1}, {"size": 9, "walls": 1}]):
        write_run(f"{number}", 1, env="Maze", env_kwargs=kwargs, name="mine", seed=number)
    write_run("2", 1, env="Pole", name="mine", seed=2)
    tasks = ["Maze size=5", "Maze size=9", "Pole"]
    assert labels("name") == [(task, "mine") for task in tasks]
    assert labels("folder") == [(task, "runs") for task in tasks]


def test_a_curriculum_is_a_method_for_its_last_task(write_run):
    write_run("a", 1, env="Hard")
    write_run("b", 1, env="Easy", curriculum={"kind": "staged", "tasks": [{}, {"env": "Hard"}]})
    assert [task for task, _ in labels()] == ["Hard", "Hard"]


def test_what_is_tuned_for_each_task_is_no_part_of_a_methods_name(write_run):
    for env, gammas in (("A", (0.9, 0.95)), ("B", (0.99, 0.8))):
        for algorithm, gamma in zip(("dqn", "ppo"), gammas, strict=True):
            for size in (1, 2):
                own = {"env": env, "algorithm": algorithm, "gamma": gamma, "frame_stack": size}
                write_run(f"{env}{algorithm}{size}", 1, **own, num_frames=ord(env))
    names = [f"algorithm={x} frame_stack={n}" for x in ("dqn", "ppo") for n in (1, 2)]
    assert labels() == [(task, name) for task in "AB" for name in names]


@pytest.mark.slow
def test_methods_are_compared_across_tasks(study, write_run, run_compare):
    Path("ranges.csv").write_text("task,low,high\nBig,0,10000\nSmall,0,10\nOther,1,2\n")
    write_run("partial", 3, env="Big", algorithm="sac", num_frames=1000)
    words = "--normalize", "ranges.csv", "--baseline", "ppo", "--format", "pdf,tex"
    assert "algorithm=sac is not compared across tasks" in run_compare("runs", *words)
    dqn, ppo = table("aggregate")
    assert (dqn["method"], ppo["method"]) == ("algorithm=dqn", "algorithm=ppo")
    assert [float(x["iqm"]) for x in (dqn, ppo)] == pytest.approx([0.5, 0.275])
    assert [float(x["improvement"]) for x in (dqn, ppo)] == pytest.approx([7 / 9, 0.5])
    assert float(dqn["iqm_low"]) < 0.5 < float(dqn["iqm_high"])
    for name in ("compare", "aggregate", "profiles"):
        content = Path(f"runs/{name}.pdf").read_bytes()
        assert content.startswith(b"%PDF") and b"/Type3" not in content
    assert r"Small & $\mathbf{5.000}$" in Path("runs/compare.tex").read_text()
    assert "dqn & $0.500$" in Path("runs/aggregate.tex").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "expected"), [("eval/return", 7 / 9), ("-eval/return", 2 / 9)])
def test_without_options_it_finds_a_scale_and_a_baseline(study, run_compare, metric, expected):
    assert "The baseline is algorithm=ppo" in run_compare("runs", f"--metric={metric}")
    assert float(table("aggregate")[0]["improvement"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffTask, Low, High\r\n Big , 0, 1e4\r\n\r\nSmall,\u22120,10,\r\n".encode(),
        "high;task;low;note\n10000;Big;0;é\n10;Small;0;\n".encode("cp1252"),
        'task\tlow\thigh\n"Big"\t0\t10000\nSmall\t0\t10'.encode("utf-16"),
    ],
)
def test_ranges_are_read_as_spreadsheets_save_them(content):
    Path("ranges.csv").write_bytes(content)
    assert read_ranges(Path("ranges.csv"), ["Big", "Small size=3"]) == {
        "Big": (0, 10_000),
        "Small size=3": (0, 10),
    }


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("task,low,high\nBig,0,1\nSmal,0,1", "no line for Small. Did you mean Smal"),
        ("Big,0,1\nSmall,0,1", "names the columns"),
        ("task,low,high\nBig,1,0\nSmall,0,1", "Swap them"),
        ("task,low,high\nBig,1,1\nSmall,0,1", "must differ"),
        ("task,low,high\nBig,0,1,000\nSmall,0,1", "more cells"),
        ("task;low;high\nBig;0;1,000\nSmall;0;1", "with no comma"),
        ("task,low,high\nBig,0,1\nBig,0,2\nSmall,0,1", "another range"),
    ],
)
def test_ranges_that_are_unclear_are_refused(study, run_compare, lines, cause):
    Path("ranges.csv").write_text(lines)
    with pytest.raises(SystemExit, match=cause):
        run_compare("runs", "--normalize", "ranges.csv")


def test_a_comparison_names_what_is_missing(run_compare, write_run):
    with pytest.raises(SystemExit, match="no training run in"):
        run_compare(".")
    write_run("a", 1)
    with pytest.raises(SystemExit, match="Did you mean eval/return"):
        run_compare("runs", "--metric", "eval/retrun")
    with pytest.raises(SystemExit, match="must name one method"):
        run_compare("runs", "--baseline", "sac")


@pytest.mark.slow
def test_the_papers_table_marks_failed_and_unfinished_runs_and_unequal_budgets(
    write_run, run_compare
):
    write_run("a", 1, algorithm="ppo", num_frames=100)
    write_run("b", 2, "failed", algorithm="dqn", num_frames=100)
    write_run("c", 3, "interrupted", algorithm="bc", num_frames=900)
    run_compare("runs", "--format", "tex")
    text = Path("runs/compare.tex").read_text()
    assert r"$1.000$ & $\mathbf{2.000}$$^\dagger$ & $3.000$$^\ddagger$" in text
    assert "% On CartPole-v1, runs have different num_frames: 100, 900" in text


def test_text_stays_text_in_latex():
    assert latex_text("[a_b] 5% & $x^2$ \\input{~} --\n") == (
        r"{[}a\_b{]} 5\% \& \$x\textasciicircum{}2\$ \textbackslash{}input\{\textasciitilde{}\}"
        r" -{}-\textbackslash{}n"
    )


def test_runs_come_as_a_data_frame_and_as_a_list(fit, write_run, monkeypatch, capsys):
    class Lists(Callback):
        def on_update(self, run):
            self.seen = load_runs(run.log_dir)["status"].tolist()

    assert load_runs(".").empty
    write_run("old", 7, "interrupted", env=HOSTILE, gamma=0.5)
    summary = fit(log_dir="runs/new", seed=3, callbacks=[lists := Lists()])
    assert lists.seen == ["running"]
    old, new = load_runs("runs").to_dict("records")
    assert (old["status"], old["score"], old["gamma"], old["frames"]) == (
        "interrupted",
        7,
        0.5,
        100,
    )
    assert (new["task"], new["status"], new["seed"]) == ("CartPole-v1", "finished", 3)
    assert (new["score"], new["loss/value"]) == (summary["train/return"], summary["loss/value"])
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["runs"])
    runs.main()
    *_, first, second = capsys.readouterr().out.splitlines()
    assert "interrupted" in first and "7.000" in first and "\x1b" not in first
    assert all(word in second for word in ("CartPole-v1", "finished", "runs/new"))
