"""`sweep=optuna`, on a task whose score is a known function of a key."""

import csv
import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optuna
import pytest
import yaml
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from briskrl import Trainer
from briskrl.app.configuration import configure
from briskrl.app.schema import ALGORITHMS
from briskrl.search import sampling
from briskrl.search.confirmation import Confirmation
from briskrl.search.space import Dimension, declared_space, parse, space_of
from briskrl.settings.composition import from_keywords
from tests.helpers import (
    arguments,
    have_same_weights,
    rows,
    run_forked,
    start_forked,
    summary_of,
    wait_for,
)
from tests.reporting.test_pages import Page
from tests.reporting.wandb_files import wandb_runs
from tests.tasks import Task


class Hill(Task):
    """Pays most at x = 0.7, whatever the agent does. It breaks above 1."""

    def __init__(self, x=0.0):
        assert x <= 1, "too steep"
        self.length, self.x = 1, x

    def pay(self, action):
        return 1 - abs(self.x - 0.7) + 0.01 * self.np_random.normal()


HILL = {"env": f"{__name__}:Hill", "eval_interval": "auto", "eval_episodes": 1, "log_dir": "s"}
HILL |= {"num_envs": 1, "rollout_steps": 4, "num_frames": 40, "ppo_epoch": 1, "backend": "torch"}
SLOPE = "env_kwargs.x=interval(0,1)"


def sweeper(**keys):
    return ["sweep=optuna", *(f"hydra.sweeper.{key}={value}" for key, value in keys.items())]


def trials(folder="s"):
    with open(f"{folder}/search.csv") as file:
        return list(csv.DictReader(file))


def checkpoints(folder="s"):
    return {x.parent: x.stat().st_mtime_ns for x in Path(folder).rglob("checkpoint.pt")}


def start_of(**settings):
    return configure(Trainer, from_keywords(settings))


@pytest.mark.slow
def test_the_winner_is_confirmed_on_new_seeds_and_the_search_can_be_extended(cli, fit):
    printed = cli(*sweeper(n_trials=5, confirm_seeds=3), SLOPE, **HILL, **{"env_kwargs.x": 0.1})
    assert "[5/5] trial 4" in printed and "Tuning helped" in printed
    first, *others = listed = trials()
    assert first["env_kwargs.x"] == "0.1" and [each["seeds"] for each in listed] == [*"01234"]
    scores = [row["eval/return"] for row in rows("s/trial-0-seed-0") if "eval/return" in row]
    assert len(scores) == 11 and float(first["score"]) == pytest.approx(np.mean(scores[-3:]))
    assert summary_of("s/trial-0-seed-0")["search/score"] == float(first["score"])

    confirmed = [each for each in listed if each["confirmed"]]
    assert confirmed[0] is first and len(confirmed) == 4
    assert float(first["confirmed_low"]) < 0.4 < float(first["confirmed_high"])
    winner = min(others, key=lambda each: abs(float(each["env_kwargs.x"]) - 0.7))
    best = yaml.safe_load(Path("s/best.yaml").read_text())
    assert best["env_kwargs"] == {"x": float(winner["env_kwargs.x"])} and "seed" not in best
    again = Trainer.train(config_file="s/best.yaml", seed=1_000_000, log_dir="again")
    assert have_same_weights(again["log_dir"], f"s/confirm/trial-{winner['trial']}-seed-1000000")
    assert all(word in Page(Path("s/search.html")).text for word in ("Tuning helped", "100%"))

    assert "set eval_env_kwargs.x" in printed
    Trainer.train(log_dir="s/confirm/trial-0-seed-1000000", num_frames=60, eval_episodes=2)
    before = checkpoints()
    cli(*sweeper(n_trials=6, confirm_seeds=3), SLOPE, **HILL, **{"env_kwargs.x": 0.1})
    assert checkpoints().items() > before.items() and len(trials()) == 6
    assert trials()[0]["confirmed"] == first["confirmed"]
    assert "env_kwargs.x: 0.1 before, 0.2 now" in cli(
        *sweeper(), SLOPE, **HILL, **{"env_kwargs.x": 0.2}
    )


@pytest.mark.slow
def test_seeds_are_averaged_over_and_it_says_if_tuning_did_not_help(cli):
    words = *sweeper(n_trials=2, confirm_seeds=2), "seed=3,4", "env_kwargs.x=0.3,0.5"
    assert "Tuning did not help" in cli(*words, **HILL, best_metric="-eval/return")
    first, second = trials()
    assert (first["seeds"], second["seeds"]) == ("3 4", "3 4")
    scores = [summary_of(f"s/trial-0-seed-{seed}")["search/score"] for seed in (3, 4)]
    assert float(first["score"]) == pytest.approx(np.mean(scores))
    assert not yaml.safe_load(Path("s/best.yaml").read_text()).get("env_kwargs")


@pytest.mark.slow
def test_a_failed_trial_ends_no_search_unless_all_fail(cli):
    words = *sweeper(n_trials=2, confirm_seeds=0), "env_kwargs.x=interval(2,3)"
    printed = cli(*words, **HILL | {"env_kwargs.x": 5})
    assert "Every trial failed" in printed and printed.endswith("status 1")
    printed = cli(*words, **HILL)
    assert "status" not in printed and "whether tuning helped is not known" in printed
    assert [(x["status"], "too steep" in x["error"]) for x in trials()][1] == ("failed", True)


@pytest.mark.slow
def test_a_pruned_trial_is_paused_and_can_be_continued(cli, monkeypatch):
    proposals = iter([0.5, 0.6, 0.7, 0.8, -1.0, 0.65])
    monkeypatch.setattr(
        sampling, "propose", lambda *x: [{"env_kwargs.x": next(proposals)} for _ in range(x[-1])]
    )
    cli(*sweeper(n_trials=7, confirm_seeds=0, prune=True), SLOPE, **HILL)
    assert [each["status"] for each in trials()] == ["finished"] * 5 + ["paused", "finished"]
    paused = summary_of("s/trial-5-seed-5")
    assert (paused["status"], paused["frames"]) == ("stopped", 20)
    before = checkpoints()
    cli(*sweeper(n_trials=7, confirm_seeds=0, prune=True), SLOPE, **HILL)
    assert checkpoints() == before
    cli(*sweeper(n_trials=7, confirm_seeds=0), SLOPE, **HILL)
    assert trials()[5]["status"] == "finished"
    alone = Trainer.train(config_file="s/trial-5-seed-5/config.yaml", log_dir="alone")
    assert have_same_weights(alone["log_dir"], "s/trial-5-seed-5")


@pytest.mark.slow
def test_after_a_kill_the_same_command_ends_as_if_there_was_none(cli):
    own = {key: value for key, value in HILL.items() if key != "log_dir"}
    counts = sweeper(n_trials=3, confirm_seeds=0)
    words = *arguments(**own), *counts, SLOPE, "hydra.sweeper.storage=sqlite:///a.db"
    with start_forked(*words) as process:
        wait_for(lambda: list(Path().glob("multirun/*/trial-1-*/config.yaml")))
        os.kill(process.pid, signal.SIGKILL)
    assert run_forked(*words).returncode == 0
    (folder,) = Path("multirun").iterdir()
    cli(*counts, SLOPE, **HILL)
    kept = "trial", "env_kwargs.x", "score"
    assert [[x[k] for k in kept] for x in trials(folder)] == [
        [x[k] for k in kept] for x in trials()
    ]
    stored = optuna.load_study(study_name=None, storage="sqlite:///a.db").trials
    assert [each.value for each in stored] == [float(each["score"]) for each in trials()]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_it_runs_on_hydras_launchers_as_one_wandb_group(launcher, tmp_path):
    words = *sweeper(n_trials=2, n_jobs=2, confirm_seeds=0), f"hydra/launcher={launcher}"
    done = run_forked(*words, *arguments(**HILL, use_wandb=True), f"hydra.sweeper.params.{SLOPE}")
    assert done.returncode == 0, done.stderr
    for trial in trials():
        (logged,) = wandb_runs(Path("s", trial["folders"]))
        assert logged["summary"]["search/score"] == float(trial["score"])
        names = logged["run"].run_group, logged["run"].display_name
        assert names == (f"{tmp_path.name}/s", trial["folders"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["learning_rat=interval(0,1)"], "Did you mean learning_rate"),
        (["env=CartPole-v1,Acrobot-v1"], "cannot vary env"),
        (["learning_rate=tag(log,interval(0,1))"], "Cannot search"),
        (["seed=interval(0,9)"], "seeds once"),
        (["hydra.sweeper.n_trials=0"], "at least 1"),
        (["hydra.sweeper.confirm_seeds=[1]"], "must be new"),
        (["eval_interval=null"], "but eval_interval=null"),
    ],
)
def test_a_search_that_could_not_be_right_is_refused_before_it_trains(cli, words, cause):
    assert cause in cli("sweep=optuna", *words, **HILL) and not checkpoints()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm_declares_keys_that_it_takes(algorithm):
    start = start_of(algorithm=algorithm)
    space = space_of(declared_space(start, ()), start)
    assert "learning_rate" in space
    for key, dimension in space.items():
        assert dimension.holds(dimension.own), key
        for value in dimension.examples:
            assert (
                start_of(algorithm=algorithm, **{key: value}).config[key.replace(".", "_")] == value
            )


def test_a_key_that_the_user_has_set_is_not_searched(fit):
    def searched(**settings):
        return {each.key_or_group for each in declared_space(start_of(**settings), ["gae_lambda"])}

    assert searched(experiment="pendulum") == {"learning_rate", "gamma", "entropy_coef"}
    Path("mine.yaml").write_text("learning_rate: 3e-4\n")
    assert searched(config_file="mine.yaml", gamma=0.99) == {"entropy_coef"}
    earlier = fit(gamma=0.5)["dir"] / "config.yaml"
    assert searched(config_file=earlier) == {"learning_rate", "entropy_coef"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("gamma=interval(0,1)", FloatDistribution(0, 1)),
        ("gamma=tag(log,interval(0.1,1))", FloatDistribution(0.1, 1, log=True)),
        ("gamma=range(0.5,1,0.1)", FloatDistribution(0.5, 0.9, step=0.1)),
        ("ppo_epoch=range(2,11)", IntDistribution(2, 10)),
        ("ppo_epoch=range(10,1,-4)", IntDistribution(2, 10, step=4)),
        ("ppo_epoch=tag(log,interval(1,32))", IntDistribution(1, 32, log=True)),
        ("activation=choice(relu,tanh)", CategoricalDistribution(["relu", "tanh"])),
        ("hidden_size=8,[8,4]", CategoricalDistribution([8, "[8,4]"])),
    ],
)
def test_hydras_ranges(line, expected):
    (dimension,) = space_of(parse([line]), start_of()).values()
    assert dimension.distribution == expected


def scored(number, params, *scores):
    """Stand in for a trial that has run."""
    ended = SimpleNamespace(has_ended=True, status="finished")
    runs = [SimpleNamespace(score=each, result=ended) for each in scores]
    facts = {"number": number, "params": params, "runs": runs, "seeds": scores, "score": scores[0]}
    return SimpleNamespace(**facts, status="finished", values=lambda _: params)


def test_proposals_close_in_on_the_best_and_the_key_that_matters_is_found():
    space = {key: Dimension(key, FloatDistribution(0, 1), None) for key in ("idle", "x")}
    done = []
    for number in range(32):
        (params,) = sampling.propose(done, space, seed=0, count=1)
        done.append(scored(number, params, -abs(params["x"] - 0.7)))
    assert np.median([each.score for each in done[-10:]]) > -0.15  # at random it is -0.25
    assert sampling.importances(done, space)["x"] > 0.7


def test_among_equal_candidates_tuning_is_seldom_said_to_help():
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(400):
        candidates = [scored(number, {}, *rng.normal(size=5)) for number in range(4)]
        verdicts.append(Confirmation(candidates).verdict(1).startswith("Tuning helped"))
    assert 0 < np.mean(verdicts) < 0.04


def test_a_damaged_record_is_named(cli):
    Path("s").mkdir()
    Path("s/search.json").write_text(json.dumps([1]))
    assert "search.json is damaged" in cli("sweep=optuna", **HILL)
