import csv

import pytest

from briskrl import Callback, Trainer, UserError
from briskrl.storage.checkpoints import read_checkpoint
from tests import tasks
from tests.helpers import Watch, checkpoint_of, have_same_weights, rows, timeless_rows


class Passes(Callback):
    def __init__(self):
        self.passes = []

    def on_evaluation(self, run):
        self.passes.append(run.eval_episodes[""])


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPole-v1", tasks.GlobalNoise])
def test_evaluation_leaves_training_untouched(fit, backend, env):
    settings = {"env": env, "backend": backend, "log_interval": 256, "eval_deterministic": False}
    on, off = fit(eval_interval=128, **settings), fit(eval_interval=None, **settings)
    assert have_same_weights(on["dir"], off["dir"])
    trained = [row for row in timeless_rows(on["dir"]) if "loss/value" in row]
    trained = [{k: v for k, v in row.items() if not k.startswith("eval/")} for row in trained]
    assert trained == timeless_rows(off["dir"])


@pytest.mark.slow
def test_evaluation_is_not_biased_towards_short_episodes(fit, num_workers):
    settings = {"num_envs": 32, "num_frames": 1, "num_workers": num_workers}
    run = fit(env=tasks.ShortOrLong, eval_interval=10**6, eval_episodes=300, **settings)
    assert run["eval/episodes"] == 300
    assert run["eval/return"] == pytest.approx(50.5, abs=9)  # three standard errors


def test_an_endless_episode_is_stopped_and_counted_as_unfinished(fit):
    run = fit(env=tasks.Task, env_kwargs={"length": 10**9}, eval_interval=512, eval_steps=30)
    assert (run["eval/unfinished"], run["eval/episodes"], run["eval/length"]) == (10, 10, 30)
    assert "train/return" not in run


@pytest.mark.slow
def test_every_pass_plays_the_same_seeds_and_training_none_of_them(fit):
    passes, watch = Passes(), Watch()
    fit(eval_interval=256, callbacks=[passes, watch])
    seeds = [[episode.seed for episode in each] for each in passes.passes]
    assert len(seeds) == 3
    assert seeds[0] == seeds[1] == seeds[2]
    assert len(set(seeds[0])) == 10
    trained = [episode.seed for episode in watch.episodes]
    assert len(set(trained)) == len(trained)
    assert max(seeds[0]) < min(trained)


def test_eval_mode_lists_the_episodes_and_plays_a_seed_again(fit, tmp_path):
    run = fit(eval_interval=512, eval_deterministic=False)

    def evaluate(name, **settings):
        settings |= {"load_path": run["dir"], "log_dir": tmp_path / name, "use_wandb": False}
        summary = Trainer.train(mode="eval", eval_deterministic=False, **settings)
        with (tmp_path / name / "episodes.csv").open() as file:
            return summary, list(csv.DictReader(file))

    summary, episodes = evaluate("all")
    assert summary["eval/return"] == run["eval/return"]
    assert evaluate("one", eval_seeds=[int(episodes[7]["seed"])])[1] == [episodes[7]]


def test_eval_mode_never_writes_over_the_run(fit):
    run = fit()
    before = rows(run["dir"])
    fit(mode="eval", load_path=run["dir"], log_dir=run["dir"])
    assert rows(run["dir"]) == before
    assert "eval/return" in rows(run["dir"] / "eval")[0]


def test_eval_env_kwargs_apply_to_evaluation_alone(fit):
    run = fit(env=tasks.Task, eval_env_kwargs={"length": 9}, eval_interval=512)
    assert (run["train/length"], run["eval/length"]) == (5, 9)


def test_evaluation_with_other_spaces_is_refused(fit):
    def make(evaluating):
        return tasks.Masked(choices=3 if evaluating else 4)

    with pytest.raises(UserError, match="One network cannot serve both"):
        fit(env=make, eval_interval=512)


@pytest.mark.parametrize(("metric", "best_at"), [("eval/score", 256), ("-eval/score", 384)])
def test_the_best_checkpoint_follows_its_metric(fit, metric, best_at):
    class Scored(Trainer):
        @classmethod
        def evaluate(cls, run):
            return {"eval/score": {256: 9, 384: -9}.get(run.frames, 0)}

    run = fit(Scored, eval_interval=128, best_metric=metric)
    assert read_checkpoint(run["dir"] / "best.pt")["frames"] == best_at


def test_training_stops_at_the_target(fit):
    run = fit(num_frames=None, eval_interval=512, stop_at=100, learning_rate=3e-3)
    returns = [row["eval/return"] for row in rows(run["dir"]) if "eval/return" in row]
    assert max(returns[:-1]) < 100 <= returns[-1]
    assert (run["status"], checkpoint_of(run["dir"])["frames"]) == ("finished", run["frames"])
    assert "train/return" in run
