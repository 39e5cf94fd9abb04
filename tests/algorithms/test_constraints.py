import ast
import inspect
import math

import gymnasium
import pytest
import torch

import briskrl
from briskrl import Callback, PPOAlgorithm, Trainer, UserError, load_policy, train
from briskrl.algorithms import constrained
from briskrl.algorithms.constrained import Constraint
from briskrl.app.limits import Limits
from briskrl.app.progress import Progress
from briskrl.storage.checkpoints import read_checkpoint
from tests.algorithms.costly import Offers, Throttles
from tests.helpers import QUICK, Crash, CrashAt, checkpoint_of, have_same_weights, rows

OFFERS = {"env": Offers, "constraints": {"cost": 5}}
QUIET = {"use_wandb": False, "html_report": False, "num_workers": 0}


@pytest.fixture
def fit(tmp_path):
    return lambda name="a", **given: train(**QUICK | given, log_dir=tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "best"),
    [(OFFERS, 4.375), ({"env": Throttles, "constraints": {"heat": 2.5, "wear": 0.9}}, 8)],
)
def test_it_comes_within_a_tenth_of_the_constrained_optimum(settings, best):
    summary = train(**settings, **QUIET, seed=1, eval_episodes=100, eval_interval=20_000)
    played = train(mode="eval", load_path=summary["log_dir"], eval_episodes=2000, **QUIET)
    assert summary["backend"] == "fused" and summary["meets_limits"]
    assert played["eval/return"] >= 0.9 * best
    for key, limit in settings["constraints"].items():
        assert played[f"eval/sum/{key}"] <= 1.02 * limit and summary[f"multiplier/{key}"] > 0


def test_the_units_of_a_cost_do_not_matter(fit, tmp_path):
    for unit in (1, 2.0**-70, 2.0**70):
        fit(str(unit), env=Offers, env_kwargs={"cost_unit": unit}, constraints={"cost": 5 * unit})
        ours, theirs = (checkpoint_of(tmp_path / str(each))["agent"] for each in (1, unit))
        torch.testing.assert_close(ours, theirs)


def test_a_limit_that_is_far_away_leaves_the_advantages_alone(fit):
    class Compare(Callback):
        checked = 0

        def on_targets(self, run, rollouts):
            torch.testing.assert_close(rollouts.advantages, rollouts.returns - rollouts.values[:-1])
            Compare.checked += 1

    assert fit(env=Offers, constraints={"cost": 50}, callbacks=[Compare])["multiplier/cost"] == 0
    assert Compare.checked == 4


@pytest.mark.parametrize("recurrent", [False, "lstm"])
def test_the_cost_critic_reads_what_the_agents_critic_does(fit, recurrent):
    """Given that critic's weights, it must find the same values, at a time limit too."""

    class Compare(Callback):
        finals = 0

        def on_targets(self, run, rollouts):
            features, finals = run.learner._all_features(rollouts)
            values = (run.agent.critic(each).squeeze(-1).detach() for each in (features, finals))
            torch.testing.assert_close(next(values), rollouts.values)
            expected = rollouts.final_values.flatten()[rollouts.final_rows]
            torch.testing.assert_close(next(values), expected)
            Compare.finals += len(finals)

    settings = {"recurrent": recurrent, "stagger_steps": 20, "callbacks": [Compare]}
    fit(**OFFERS, **settings, env_kwargs={"ending": "truncated"})
    assert Compare.finals > 20


@pytest.mark.slow
def test_the_tape_workers_and_a_resume_change_nothing(fit, tmp_path):
    fit("whole", **OFFERS)
    fit("plain", **OFFERS, backend="torch")
    with pytest.raises(Crash):
        fit("cut", **OFFERS, num_workers=2, callbacks=[CrashAt(256)])
    fit("cut", **OFFERS, callbacks=[])
    assert have_same_weights(tmp_path / "whole", tmp_path / "cut")
    ours, theirs = (checkpoint_of(tmp_path / each) for each in ("whole", "plain"))
    torch.testing.assert_close(ours["agent"], theirs["agent"], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(ours["ppo"]["critics"], theirs["ppo"]["critics"], atol=1e-4, rtol=0)
    assert ours["ppo"]["critics"]["0.4.bias"].abs() > 0  # it has learnt


def test_an_unconstrained_policy_can_be_fine_tuned_and_hands_its_limits_on(fit, tmp_path):
    fit("free", env=Offers)
    assert "multiplier/cost" in fit("bound", load_path=tmp_path / "free", constraints={"cost": 5})
    assert "multiplier/cost" in fit("again", load_path=tmp_path / "bound")
    assert "multiplier/cost" not in fit("freed", load_path=tmp_path / "bound", constraints=None)
    assert load_policy(tmp_path / "again").predict([0.5])[0] in (0, 1)


def test_the_best_is_the_best_that_meets_the_limits():
    progress = Progress(None, "eval/return", 9.0, limits=Limits({"sum/cost": 5}))
    passes = [(9, 8), (1, 7), (9, 7.5), (2, 5), (99, 5.1), (1, 0), (3, 4)]
    found = [progress.track_best({"eval/return": x, "eval/sum/cost": y}) for x, y in passes]
    assert found == [True, True, False, True, False, False, True] and not progress.stopped
    assert progress.track_best({"eval/return": 9}) and progress.stopped


class Scripted(Trainer):
    """Its evaluations at 0, 128, 256 and 384 frames give these returns and costs."""

    script = ((1, 0), (3, 4), (2, 1), (9, 6))

    @classmethod
    def evaluate(cls, run):
        total, cost = cls.script[run.frames // 128]
        return {"eval/return": total, "eval/sum/cost": cost, "eval/episodes": 1}


def test_the_folder_stands_for_that_policy_also_after_a_resume(tmp_path):
    settings = QUICK | OFFERS | {"log_dir": tmp_path / "a", "eval_interval": 128}
    Scripted.train(**settings | {"num_frames": 256})
    summary = Scripted.train(**settings | {"num_frames": 384})
    assert (summary["policy"], summary["policy/score"]) == ("best.pt", 3)
    assert read_checkpoint(tmp_path / "a/best.pt")["frames"] == 128 and summary["meets_limits"]


@pytest.mark.parametrize("eval_interval", [256, None])
def test_a_run_that_never_meets_its_limits_says_so(tmp_path, capsys, eval_interval):
    settings = QUICK | {"env": Offers, "constraints": {"cost": -1}, "log_dir": tmp_path / "a"}
    settings |= {"eval_interval": eval_interval, "html_report": True}
    summary = train(**settings)
    assert not summary["meets_limits"] and "over its limit of -1" in summary["broken_limits"]
    assert "It does not meet its limits" in capsys.readouterr().out
    assert "does not meet its limits" in (tmp_path / "a/report.html").read_text()
    assert {"train/sum/cost", "multiplier/cost"} <= rows(tmp_path / "a")[-1].keys()
    assert train(**settings)["broken_limits"] == summary["broken_limits"]
    if eval_interval:
        assert Trainer.main(settings) == -math.inf


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"eval_steps": 5, "stop_at": -1}, "cut at eval_steps"),
        ({"env_kwargs": {"ending": None}, "eval_interval": None}, "no episode has ended with"),
        ({"constraints": {"cots": 99}, "num_frames": 128}, "no episode has ended with a sum/cots"),
    ],
)
def test_a_cost_that_is_not_known_meets_no_limit(fit, settings, cause):
    given = {"env": Offers, "constraints": {"cost": 99}, "eval_interval": 256} | settings
    summary = fit(**given)
    assert cause in summary["broken_limits"] and summary["frames"] == given.get("num_frames", 512)


def test_an_unfinished_episode_counts_with_its_cost_so_far(fit, tmp_path, capsys):
    fit(**OFFERS, env_kwargs={"base_cost": 10})
    played = train(mode="eval", load_path=tmp_path / "a", eval_steps=3, log_dir="b", **QUIET)
    assert 30 <= played["eval/sum/cost"] <= 33 and "over its limit of 5" in capsys.readouterr().out
    assert (tmp_path / "b/episodes.csv").read_text().splitlines()[0].endswith(",sum/cost")


def test_a_minus_makes_a_lower_limit(fit):
    settings = {"env_kwargs": {"reward_unit": -1}, "learning_rate": 3e-3, "num_frames": 8000}
    summary = fit(env=Offers, constraints={"-cost": -15}, **settings)
    assert summary["train/sum/cost"] > 12 and summary["multiplier/-cost"] > 0


def test_the_multiplier_falls_again_after_a_long_breach():
    constraint = Constraint("cost", 1.0)
    for costs, updates in (([100.0], 5000), ([0.0], 1000)):
        for _ in range(updates):
            constraint.control(costs)
        assert constraint.multiplier < 1100
    assert constraint.multiplier == 0


class WithoutCallbacks(PPOAlgorithm):
    def callbacks(self):
        return []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"constraints": {"cots": 5}}, "Did you mean cost"),
        ({"algorithm": WithoutCallbacks}, "PPO's own callbacks"),
        ({"sampler": "async", "num_workers": 1}, "this is async"),
        ({"env_kwargs": {"cost_unit": math.nan}}, r"Environment 0: info\['cost'\] is nan"),
        ({"env": "pettingzoo:classic/tictactoe-v3"}, "no game"),
        ({"constraints": {"cost": math.nan}}, "must be a mapping"),
    ],
)
def test_what_cannot_work_is_refused(fit, settings, message):
    with pytest.raises(UserError, match=message):
        fit(**OFFERS | settings)


def test_another_algorithm_refuses_constraints():
    with pytest.raises(UserError, match="constraints does not apply to algorithm=dqn"):
        train(algorithm="dqn", **OFFERS)


def test_a_vector_environment_may_give_the_costs(fit):
    summary = fit(**OFFERS | {"env": lambda: gymnasium.vector.SyncVectorEnv([Offers] * 4)})
    assert summary["multiplier/cost"] > 0


def test_it_imports_only_public_names():
    public = {*briskrl.__all__, "PPO", "PPOLearner", "Config"}  # of the top-level modules
    imports = [x for x in ast.parse(inspect.getsource(constrained)).body if hasattr(x, "module")]
    names = {y.name for x in imports if x.module.startswith("briskrl") for y in x.names}
    assert names and names <= public
